"""A policy as a model that other programs load, and the checks that it can be written once it is trained."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from runtime.cluster import lora
from runtime.cluster.policy import Policy
from runtime.engine.models import ModelSpec
from runtime.errors import UserError
from runtime.files import file_digest, read_json, writing
from runtime.manifest import MANIFEST, Manifest
from runtime.run.checkpoints import collect

_FILES = """config.json generation_config.json model.safetensors model-*-of-*.safetensors model.safetensors.index.json
    processor_config.json tokenizer.json tokenizer_config.json chat_template.jinja best.json adapter_config.json
    adapter_model.safetensors"""


def check_place(folder: Path, is_stored: bool) -> None:
    """Refuse a folder in which an export would replace the user's files. One that `is_stored` has no manifest."""
    if folder.is_file():
        raise UserError(f"{folder} is a file, and the run writes a folder there; move it")
    manifest = Manifest(folder.parent / MANIFEST)
    files = [path for pattern in _FILES.split() for path in folder.glob(pattern)]
    if is_stored:
        manifest.record({path: file_digest(path) for path in files})
    manifest.refuse_foreign(files)


def export_model(folder: Path, policy: Policy, **records: Any) -> None:
    """Write the model in fp32 with its processor, for `from_pretrained` and vLLM. `records` become JSON files."""
    weights = _exact_weights(policy)
    if policy.cluster.is_main:
        last = f"{next(iter(records), 'config')}.json"
        with Manifest(folder.parent / MANIFEST).filling(folder, last) as scratch:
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
        return collect(policy.gather_weights(), is_main)
    adapters = collect(policy.trained_parameters().items(), is_main)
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
    weights = collect(
        ((f"base_model.model.{n.replace('.default.', '.')}", p) for n, p in named), policy.cluster.is_main
    )
    if policy.cluster.is_main and policy.lora_config:
        with Manifest(folder.parent / MANIFEST).filling(folder, "adapter_config.json") as scratch:
            policy.lora_config.save_pretrained(str(scratch))
            save_file(weights, scratch / "adapter_model.safetensors", {"format": "pt"})


def _keep_older_files(spec: ModelSpec, folder: Path) -> None:
    """transformers 4 can't read the config and the tokenizer that 5 writes. If the base model's are 4's, use those."""
    from transformers.utils import cached_file

    base = Path(cached_file(spec.base, "config.json", revision=spec.base_revision, local_files_only=True)).parent
    if str(read_json(base / "config.json").get("transformers_version")).startswith("4.") and not spec.adapters:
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
