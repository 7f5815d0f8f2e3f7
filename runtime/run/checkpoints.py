"""Checkpoints. They hold whole tensors, so they load on any number of ranks."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from runtime.cluster.policy import Policy, gathered
from runtime.errors import UserError
from runtime.files import read_json, replacing, writing
from runtime.migrations import REVISION

CHECKPOINT_FORMAT = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's


def list_checkpoints(run_folder: Path) -> list[Path]:
    """Oldest first. One appears only when it is whole."""
    found = (path for path in (run_folder / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def last_checkpoint(run_folder: Path) -> Path | None:
    return next(reversed(list_checkpoints(run_folder)), None)


def checkpoint_step(folder: Path | None) -> int:
    if folder is None:
        return 0
    state = read_json(folder / "state.json")
    if state.get("format") != CHECKPOINT_FORMAT:
        raise UserError(f"{folder}: checkpoint format {state.get('format')} is unknown here; upgrade CCCaption")
    return state["step"]


def save_checkpoint(
    run_folder: Path, step: int, policy: Policy, optimizer: torch.optim.Optimizer, extras: dict[str, Tensor], keep: int
) -> None:
    """Frozen weights aren't saved. Older checkpoints are pruned only once this one is whole."""
    parameters = policy.trained_parameters()
    states = {name: optimizer.state[each] for name, each in parameters.items() if optimizer.state.get(each)}
    files: dict[str, dict[str, Any]] = {"weights": parameters, "extras": extras}
    files |= {moment: {name: state[moment] for name, state in states.items()} for moment in _MOMENTS}
    if not policy.cluster.is_main:
        for tensors in files.values():
            collect(tensors.items(), keep=False)
        return
    with replacing(run_folder / "checkpoints" / f"step-{step:06}") as folder:
        folder.mkdir()
        for name, tensors in files.items():  # a file at a time, to bound the host's memory
            save_file(collect(tensors.items(), keep=True), folder / f"{name}.safetensors")
        updates = {name: int(state["step"]) for name, state in states.items()}
        state = {"format": CHECKPOINT_FORMAT, "revision": REVISION, "step": step, "updates": updates}
        (folder / "state.json").write_text(json.dumps(state))
    for old in list_checkpoints(run_folder)[:-keep]:
        with writing(old):
            for name in ("state.json", *(f"{each}.safetensors" for each in files)):
                (old / name).unlink(missing_ok=True)
            if not any(old.iterdir()):  # the user's own files stay
                old.rmdir()


@torch.no_grad()
def load_checkpoint(folder: Path, policy: Policy, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Restore the weights and the optimizer, and return the extras."""
    updates = read_json(folder / "state.json")["updates"]
    try:
        files = {name: safe_open(folder / f"{name}.safetensors", "pt") for name in ("weights", *_MOMENTS)}
        for name, parameter in policy.trained_parameters().items():
            parameter.copy_(_like(files["weights"].get_tensor(name), parameter))
            if name in updates:
                state = {moment: _like(files[moment].get_tensor(name), parameter) for moment in _MOMENTS}
                optimizer.state[parameter] = state | {"step": torch.tensor(float(updates[name])).to(parameter.device)}
        return {name: tensor.clone() for name, tensor in load_file(folder / "extras.safetensors").items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder}: this checkpoint is damaged ({error}); delete it to use the one before") from error


def collect(tensors: Iterable[tuple[str, Tensor]], keep: bool) -> dict[str, Tensor]:
    """Every rank takes part in each gather, but only one needs to `keep` the result."""
    tensors = ((name, gathered(tensor.detach())) for name, tensor in tensors)
    return {name: tensor.cpu().contiguous() for name, tensor in tensors if keep}


def _like(tensor: Tensor, parameter: Any) -> Tensor:
    """A copy of a whole tensor, placed and sharded as `parameter` is."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    tensor = tensor.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor):
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
    return tensor
