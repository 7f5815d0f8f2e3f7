"""Checkpoints and exported models. Both hold whole tensors, so they load on any number of ranks."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from runtime.cluster import lora
from runtime.cluster.policy import Policy, whole
from runtime.engine.models import ModelSpec
from runtime.errors import UserError
from runtime.files import read_json, remove_folder, replacing, writing
from runtime.migrations import REVISION

CHECKPOINT_FORMAT = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's


def list_checkpoints(run_folder: Path) -> list[Path]:
    """The complete checkpoints, oldest first."""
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
            _collect(tensors.items(), keep=False)
        return
    with replacing(run_folder / "checkpoints" / f"step-{step:06}") as folder:
        folder.mkdir()
        for name, tensors in files.items():  # a file at a time, to bound the host's memory
            save_file(_collect(tensors.items(), keep=True), folder / f"{name}.safetensors")
        updates = {name: int(state["step"]) for name, state in states.items()}
        state = {"format": CHECKPOINT_FORMAT, "revision": REVISION, "step": step, "updates": updates}
        (folder / "state.json").write_text(json.dumps(state))
    for old in list_checkpoints(run_folder)[:-keep]:
        with writing(old):
            remove_folder(old)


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


def export_model(folder: Path, policy: Policy, **records: Any) -> None:
    """Write the model in fp32 with its processor, for `from_pretrained` and vLLM. `records` become JSON files."""
    weights = _exact_weights(policy)
    if policy.cluster.is_main:
        with replacing(folder) as scratch:
            _write_model(scratch, policy, weights)
            for name, record in records.items():
                (scratch / f"{name}.json").write_text(json.dumps(record))


def try_export(run_folder: Path, policy: Policy) -> None:
    """Export the model and throw it away, so that whatever would stop the real export shows before training."""
    weights = _exact_weights(policy)
    if policy.cluster.is_main:
        with writing(run_folder), tempfile.TemporaryDirectory(".partial", ".", run_folder) as scratch:
            try:
                _write_model(Path(scratch), policy, weights)
            except (ValueError, RuntimeError, TypeError) as error:
                raise UserError(f"{policy.spec.name} could be trained but not saved again: {error}") from error


def _exact_weights(policy: Policy) -> dict[str, Tensor]:
    """On the first rank. Under LoRA the trainer may hold the base rounded to bf16, so then it is read again."""
    is_main = policy.cluster.is_main
    if policy.stored == torch.float32:
        return _collect(policy.weights(), is_main)
    adapters = _collect(policy.trained_parameters().items(), is_main)
    weights = policy.spec.load(torch.float32).state_dict() if is_main else {}
    for layer in {name.partition(".lora_")[0] for name in adapters}:
        a, b = (adapters[f"{layer}.lora_{part}.default.weight"] for part in "AB")
        weights[f"{layer}.weight"] = lora.merged(layer, weights[f"{layer}.weight"], a, b, torch.float32)
    return weights


def _write_model(folder: Path, policy: Policy, weights: dict[str, Tensor]) -> None:
    model, generation = policy.model, policy.model.generation_config
    if getattr(policy.spec.config, "tie_word_embeddings", False):
        del weights["lm_head.weight"]
    # transformers loads generation settings that it won't save, such as a temperature without sampling.
    model.generation_config = type(generation)()
    try:
        model.save_pretrained(folder, state_dict=weights)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    policy.spec.processor.save_pretrained(folder)
    _keep_older_files(policy.spec, folder)


def export_adapter(folder: Path, policy: Policy) -> None:
    """Write the adapters alone, for `peft.PeftModel.from_pretrained`."""
    named = policy.trained_parameters().items()
    weights = _collect(
        ((f"base_model.model.{n.replace('.default.', '.')}", p) for n, p in named), policy.cluster.is_main
    )
    if policy.cluster.is_main and policy.lora_config:
        with replacing(folder) as scratch:
            policy.lora_config.save_pretrained(str(scratch))
            save_file(weights, scratch / "adapter_model.safetensors", {"format": "pt"})


def _keep_older_files(spec: ModelSpec, folder: Path) -> None:
    """transformers 4 can't read the config and the tokenizer that 5 writes. If the base model's are 4's, use those."""
    from transformers.utils import cached_file

    base = Path(cached_file(spec.name, "config.json", revision=spec.revision, local_files_only=True)).parent
    if str(read_json(base / "config.json").get("transformers_version")).startswith("4."):
        for path in base.iterdir():
            is_text = path.suffix in (".json", ".jinja", ".txt", ".model")
            if is_text and ".index." not in path.name and "processor" not in path.name:  # ours has the pixel limit
                shutil.copyfile(path, folder / path.name)
    config = read_json(folder / "config.json")  # it names the precision of the base's files, or of a frozen base
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part.update({key: "float32" for key in ("dtype", "torch_dtype") if key in part})
    if not getattr(spec.config, "tie_word_embeddings", False):  # whatever the base's own config says
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _collect(tensors: Iterable[tuple[str, Tensor]], keep: bool) -> dict[str, Tensor]:
    """Every rank takes part in each gather, but only one needs to `keep` the result."""
    gathered = ((name, whole(tensor.detach())) for name, tensor in tensors)
    return {name: tensor.cpu().contiguous() for name, tensor in gathered if keep}


def _like(tensor: Tensor, parameter: Any) -> Tensor:
    """A copy of a whole tensor, placed and sharded as `parameter` is."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    tensor = tensor.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor):
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
    return tensor
