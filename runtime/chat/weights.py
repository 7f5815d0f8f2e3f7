"""What is known of a model's weights before they load: their precision, and the base that a checkpoint's lie on."""

import os
from pathlib import Path
from typing import Any

from runtime.chat.endpoint import split_endpoint
from runtime.errors import UserError
from runtime.gpus import visible_gpus
from runtime.identity import adapter_chain, checkpoint_run, model_identity


def needs_export(name: str) -> bool:
    """A checkpoint or an adapter is only what was trained, and not a whole model."""
    return bool(checkpoint_run(name) or adapter_chain(name)[2])


def precision_for(name: str) -> str | None:
    """bf16 for 16-bit weights on a GPU, and otherwise fp32: rounding a run's would undo most of what they learned."""
    if split_endpoint(name):
        return None
    if not visible_gpus() or needs_export(name):
        return "fp32"
    config = model_config(name)
    stored = config.dtype or config.get_text_config().dtype
    return "bf16" if str(stored).endswith("float16") else "fp32"


def model_config(name: str) -> Any:
    """The configuration of a local model, or of a checkpoint's base."""
    from runtime.engine.models import read_config  # loads torch

    return read_config(*checkpoint_base(name)) if checkpoint_run(name) else read_config(name)


def thinks_by_default(name: str) -> bool:
    """Earlier releases left such a model's thinking on, so its replies from then answer other prompts than today's."""
    from runtime.engine.models import ModelSpec  # loads torch

    return ModelSpec(name).thinks_by_default()


def checkpoint_base(checkpoint: str) -> tuple[str, str | None]:
    return run_base(Path(checkpoint).resolve().parent.parent, checkpoint_run(checkpoint))


def starting_model(run: Path, config: dict[str, Any]) -> str:
    """A name for the model that a run began with: the hub's, unless that has moved on from the run's commit."""
    from huggingface_hub import snapshot_download

    from runtime.engine.models import hub_commit  # loads torch

    name, commit = run_base(run.resolve(), config)
    if commit is None or commit == hub_commit(name):
        return name
    return snapshot_download(
        name, revision=commit, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]
    )


def run_base(run: Path, config: dict[str, Any]) -> tuple[str, str | None]:
    """The model that a run began with, and its commit on the hub."""
    name, out = config["settings"]["policy"], Path(config["settings"]["out"]).parts
    # A relative path starts where the run was started, which its --out shows unless the run has moved.
    start = Path(*run.parts[: -len(out)]) if run.parts[-len(out) :] == out else Path()
    places = [each for each in (str(start / name), name) if os.path.isdir(each)]
    began_with = config["experiment"].get("models", {}).get("policy")  # the first release recorded none
    if began_with == name or not (began_with or places):  # a hub name
        places = [name]
    for place in places:
        if began_with in (None, model_identity(place)):
            return place, config["experiment"].get("commits", {}).get(name)
    raise UserError(
        f"This needs the model that {run} began with, but {name} {'has changed' if places else 'is gone'}. "
        f"Restore it, or give its new folder as settings.policy in {run / 'config.json'}"
    )
