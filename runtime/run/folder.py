"""A run folder: its lock, its logs, and when it saves, validates and exports."""

import importlib.util
import shutil
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtime.cluster import Cluster
from runtime.cluster.launch import Warned, has_work_to_save, was_warned
from runtime.cluster.policy import Policy
from runtime.errors import UserError, refuse_unless_forced
from runtime.files import append_lines, read_json, recover_log, remove_leftovers
from runtime.folders import claimed
from runtime.manifest import MANIFEST, Manifest
from runtime.migrations import sampler_holds
from runtime.progress import waiting
from runtime.run.alarms import together
from runtime.run.checkpoints import checkpoint_step, last_checkpoint, list_checkpoints, load_checkpoint, save_checkpoint
from runtime.run.exports import check_place, export_adapter, export_model, try_export
from runtime.run.figures import before_and_after, brief
from runtime.run.record import Record
from runtime.run.report import write_training_report
from runtime.run.sampler_start import SavedStart
from runtime.settings import RunSettings

ROLLOUT_STEPS = 256  # the most steps that rollouts.jsonl holds, besides the first
_LOGGED_GROUPS = 6  # of each step and each validation
_LOGS = ("metrics.jsonl", "rollouts.jsonl", "validation.jsonl")
_OUTPUTS = (*_LOGS, "contributions.jsonl", "checkpoints", "final/model*.safetensors", "report.html")


class Run:
    """Use it as a context manager. All ranks call each method, and rank 0 alone writes."""

    record: Record  # from `read_data` on

    def __init__(self, settings: RunSettings, cluster: Cluster) -> None:
        self.settings, self.cluster, self.folder = settings, cluster, settings.out
        self.checkpoint: Path | None = None
        self.step = 0  # the last one that a checkpoint holds
        self.last_figures: dict[str, Any] = {}  # of the step that the run resumes from
        self._closing = ExitStack()
        self._trackers: list[Any] = []
        self._validated = -1  # the step of the last validation
        self._exported = 0  # and of the last export

    def __enter__(self) -> "Run":
        for name in self.settings.trackers:
            if not importlib.util.find_spec(name):
                raise UserError(f"--trackers {name} needs that package: pip install {name}")
        if self.cluster.is_main:
            self._closing.enter_context(claimed(self.folder, "config.json", _OUTPUTS))
            for part in ("", "checkpoints", "exports"):
                remove_leftovers(self.folder / part)
        self.checkpoint = self.cluster.on_main(lambda: last_checkpoint(self.folder))
        self.step = checkpoint_step(self.checkpoint)
        return self

    def __exit__(self, *_: object) -> None:
        has_work_to_save.clear()
        self._closing.close()

    def read_data(self, prompts: dict[str, str], models: Collection[str], judges: object = None) -> Record:
        """Refuse to go on with other data, to an earlier step, or without the custom `judges` that the run had."""
        custom = " and ".join(type(each).__name__ for each in vars(judges).values() if each) if judges else ""
        self.record = self.cluster.on_main(lambda: Record(self.settings, prompts, models, custom))
        if self.record.last_step < self.step:
            raise UserError(f"{self.folder} is already at step {self.step}; raise --steps, or use another --out")
        return self.record

    def images(self) -> set[Path]:
        return {example.image for examples in self._examples().values() for example in examples}

    def check_export(self, policy: Policy) -> None:
        """Find now whatever would keep the trained model from being written."""
        with together(self.cluster):
            if self.record.last_step > self.step:
                try_export(self.folder, policy)
            if self.cluster.is_main:
                self._check_places()
                self._check_room(policy)

    def _check_places(self) -> None:
        is_stored = not self.record.is_new and not (self.folder / MANIFEST).exists()
        to_repeat = [path for path in self.folder.glob("exports/step-*") if path.name > f"step-{self.step:06}"]
        for folder in (self.folder / "final", self.folder / "adapter", *to_repeat):
            check_place(folder, is_stored)
        if self._keeps_best():
            check_place(self.folder / "best", is_stored and (self.folder / "best" / "best.json").exists())

    def _check_room(self, policy: Policy) -> None:
        s, last_step = self.settings, self.record.last_step
        model = 4 * policy.model.num_parameters()
        checkpoint = 12 * sum(each.numel() for each in policy.trained_parameters().values())
        held, to_come = len(list_checkpoints(self.folder)), -((self.step - last_step) // s.save_every)
        needed = checkpoint * max(0, min(to_come, s.keep_checkpoints - held))
        needed += model * ((last_step - self.step) // s.export_every if s.export_every else 0)
        needed += model * (self._keeps_best() and not (self.folder / "best").exists())
        # The old one is deleted only when its successor is whole.
        needed += max(model, checkpoint * (to_come > 0 and held + to_come > s.keep_checkpoints))
        if needed > (free := shutil.disk_usage(self.folder).free):
            sizes = f"{needed / 1e9:.1f} GB more for its checkpoints and models, and its disk has {free / 1e9:.1f} free"
            refuse_unless_forced(f"{self.folder} needs {sizes}. Make room, or lower --keep-checkpoints.", s.force)

    def begin(self) -> None:
        """Record the experiment, and drop the log lines of steps that will be repeated."""
        has_work_to_save.set()
        self.last_figures, self._validated = self.cluster.on_main(self._begin)

    def _begin(self) -> tuple[dict[str, Any], int]:
        from accelerate.tracking import TensorBoardTracker, WandBTracker

        manifest = Manifest(self.folder / MANIFEST)
        manifest.record({})  # only a stored run has none
        if self.record.is_new:  # the untrained model of a try that failed, perhaps with other settings
            manifest.remove(self.folder / "best")
        self.record.write()
        repeated, config = self.step + 1 if self.checkpoint else 0, self.record.config
        steps = recover_log(self.folder / "metrics.jsonl", lambda line: line["step"] < repeated)
        recover_log(self.folder / "rollouts.jsonl", lambda line: line["step"] < repeated and self._shows(line["step"]))
        validations = recover_log(self.folder / "validation.jsonl", lambda line: line["step"] < repeated)
        if "tensorboard" in self.settings.trackers:
            self._trackers.append(TensorBoardTracker("tensorboard", str(self.folder), purge_step=repeated))
        if "wandb" in self.settings.trackers:
            options = {"id": config["id"], "name": self.folder.name, "resume": "allow", "config": config["settings"]}
            self._trackers.append(WandBTracker("cccaption", dir=str(self.folder), **options))
        for tracker in self._trackers:
            tracker.start()
            self._closing.callback(tracker.finish)
        return steps[-1] if steps else {}, validations[-1]["step"] if validations else -1

    @waiting("Reading the checkpoint")
    def restore(self, policy: Policy, optimizer: torch.optim.Optimizer, contributions: np.ndarray) -> bool:
        """Load the last checkpoint into these, if there is one. Returns whether it gave the `contributions`."""
        if not self.checkpoint:
            return False
        self.cluster.print(f"Resuming from {self.checkpoint}")
        saved = load_checkpoint(self.checkpoint, policy, optimizer)["contributions"].numpy()
        if not sampler_holds(read_json(self.checkpoint / "state.json"), saved, self.record.config):
            self.cluster.print("Its weights and optimizer are kept. Its sampler can't be used, and starts again.")
            return False
        contributions[:] = saved
        return True

    def saved_start(self, measured_by: list[Any]) -> SavedStart:
        return SavedStart(self.folder, self.record.config, self.record.dataset, measured_by)

    def stop_if_warned(self) -> None:
        if signals := self.cluster.gather(was_warned()):
            raise Warned(signals[0])

    def validation_is_due(self, step: int) -> bool:
        """Also at the step of the checkpoint, if the run stopped before that step's validation was done."""
        return step > self._validated and (step == self.record.last_step or step % self.settings.val_every == 0)

    def save_if_due(
        self, step: int, policy: Policy, optimizer: torch.optim.Optimizer, contributions: np.ndarray
    ) -> None:
        """It is due at intervals, at the end, and after a signal, which then stops the run."""
        s, last_step = self.settings, self.record.last_step
        if s.export_every and step % s.export_every == 0 and step > max(self.step, self._exported):
            export_model(self.folder / "exports" / f"step-{step:06}", policy)
            self._exported = step
        signals = self.cluster.gather(was_warned()) if step < last_step else []
        if step > self.step and (step % s.save_every == 0 or step == last_step or signals):
            extras = {"contributions": torch.from_numpy(contributions)}
            save_checkpoint(self.folder, step, policy, optimizer, extras, s.keep_checkpoints)
            self.step = step
            if step < last_step:
                self.cluster.on_main(lambda: write_training_report(self.folder, self._examples()))
        if signals:
            raise Warned(signals[0])

    def finish(self, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
        if not optimizer.state:
            raise UserError(
                "Every update was skipped, for want of groups or of a finite gradient, so no model is written"
            )
        with waiting("Writing the model and the report"):
            if policy.lora_config:
                export_adapter(self.folder / "adapter", policy)
            export_model(self.folder / "final", policy)
            self.cluster.on_main(lambda: write_training_report(self.folder, self._examples()))
        self.cluster.on_main(self.record.finish)
        self.cluster.print(self.cluster.on_main(lambda: before_and_after(self.folder, self._keeps_best())))
        if best := self._best():
            self.cluster.print(
                f"Best held-out reward: {best['reward']:.3f} at step {best['step']}, in {self.folder / 'best'}"
            )
        self.cluster.print(f"Model: {self.folder / 'final'}\nReport: {self.folder / 'report.html'}")

    def log_step(self, step: int, epoch: int, figures: dict[str, Any], groups: list[Any]) -> None:
        self._log("metrics", {"step": step, "epoch": epoch, **figures})
        if self.cluster.is_main and self._shows(step):
            append_lines(self.folder / "rollouts.jsonl", [{"step": step, **each} for each in groups[:_LOGGED_GROUPS]])
        self.cluster.print(f"step {step}/{self.record.last_step}: {brief(figures)}")

    def log_validation(
        self, step: int, figures: dict[str, Any], groups: list[Any], greedy: list[Any], policy: Policy
    ) -> None:
        """Also export `policy` to best/, if it has the highest held-out reward so far."""
        if self._keeps_best() and figures["reward"] > self._best().get("reward", -np.inf):
            export_model(self.folder / "best", policy, best={"step": step, "reward": figures["reward"]})
        shown = {"groups": groups[:_LOGGED_GROUPS], "greedy_groups": greedy[:_LOGGED_GROUPS]}
        self._log("validation", {"step": step, **figures, **shown})
        where = "" if self.settings.val_data else ", on the training photos"
        self.cluster.print(f"validation at step {step}{where}: {brief(figures)}")

    def _keeps_best(self) -> bool:
        return bool(self.settings.val_data and self.record.held_out)

    def _best(self) -> dict[str, Any]:
        path = self.folder / "best" / "best.json"
        return self.cluster.on_main(lambda: read_json(path) if path.exists() else {})

    def _examples(self) -> dict[str, list[Any]]:
        """By the log that speaks of them."""
        held_out = self.record.held_out
        return {"rollouts": self.record.dataset.examples, "validation": held_out.examples if held_out else []}

    def _log(self, name: str, line: dict[str, Any]) -> None:
        """Append to `name`.jsonl, and send the line's numbers to the trackers."""
        if self.cluster.is_main:
            append_lines(self.folder / f"{name}.jsonl", [line])
            flat = line | {f"seconds/{phase}": each for phase, each in line.get("seconds", {}).items()}
            numbers = {f"{name}/{key}": each for key, each in flat.items() if isinstance(each, int | float)}
            for tracker in self._trackers:
                tracker.log(numbers, step=line["step"])

    def _shows(self, step: int) -> bool:
        # A power of two, so that raising --steps only thins out what is there.
        return step == 1 or step % 2 ** ((self.record.last_step - 1) // ROLLOUT_STEPS).bit_length() == 0
