"""From a command line to `caption`, `compare` or a metric."""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metrics.commands.captioning import CaptionSettings, caption
from metrics.commands.comparing import CompareSettings, compare
from metrics.commands.evaluation import evaluate
from metrics.commands.settings import require_gpu_for_papers_models, training_preset
from metrics.metric import Metric
from metrics.results.runs import read_config, run_of
from runtime.chat import ChatSettings
from runtime.chat.weights import starting_model
from runtime.errors import UserError
from runtime.settings import flag, parse_flags


def run_command(metrics: Sequence[Metric]) -> None:
    by_name = {metric.name: metric for metric in metrics}
    commands: dict[str, Any] = {"caption": CaptionSettings} | {each.name: each.settings for each in metrics}
    commands["compare"] = CompareSettings
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in commands:
        lines = [f"  {name:15}{settings.__doc__}" for name, settings in commands.items()]
        usage = "\n".join([f"usage: {Path(sys.argv[0]).name} COMMAND [--help]", *lines])
        if command not in ("-h", "--help"):
            raise UserError(f"Name a command first.\n{usage}")
        print(usage)
        sys.exit()

    sys.argv[:2] = [f"{sys.argv[0]} {command}"]
    s = parse_flags(lambda preset, _: _defaults(commands[command], preset), commands[command].__doc__)
    if command == "caption":
        s = _as_trained(s)
        require_gpu_for_papers_models(s, s.model)
        caption(s)
    elif command == "compare":
        compare(s, metrics)
    else:
        evaluate(by_name[command], s)


def _as_trained(s: CaptionSettings) -> CaptionSettings:
    """With --like, or for a model in a run folder, read the flags again, over that run's prompt and pixel limit."""
    if not (run := s.like or run_of(s.model)):
        return s
    config = read_config(run)
    trained = {name: config["settings"][name] for name in ("prompt", "max_pixels")}
    if s.like and not any(word.partition("=")[0] == "--model" for word in sys.argv):
        trained["model"] = starting_model(run, config)
    defaults = dataclasses.replace(_defaults(CaptionSettings, s.preset), **trained)
    s = parse_flags(lambda *_: defaults, "")
    if taken := [
        f"{flag(name)} {shlex.quote(str(each))}" for name, each in trained.items() if getattr(s, name) == each
    ]:
        print(f"As in the run in {run}: {' '.join(taken)}", flush=True)
    return s


def _defaults(settings: Any, preset: str | None) -> Any:
    if settings is CompareSettings:
        return settings()
    preset = "small" if preset == "small" else "paper"
    values = settings.SMALL.copy() if preset == "small" else {}
    if preset == "small" and issubclass(settings, ChatSettings):
        values = {"engine": "transformers", "max_pixels": 512**2} | values
    for name in settings.FROM_TRAINING:
        values[name] = getattr(training_preset(preset), "policy" if name == "model" else name)
    return settings(preset=preset, **values)
