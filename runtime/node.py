"""Put a run's models on the machine: check that they fit, then load the policy, the reference and the engines."""

import importlib.util
import os
from dataclasses import dataclass

import torch

from runtime.cluster import Cluster
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.memory import GIB, plan_memory
from runtime.models import ModelSpec, Prompt
from runtime.policy import Policy
from runtime.settings import RunSettings
from runtime.transformers_engine import TransformersEngine
from runtime.vllm_engine import VllmEngine

_LARGE_MODELS_GIB = 36  # below this, the paper's three engines leave no room to train


@dataclass(frozen=True)
class Models:
    policy: Policy
    reference: Policy | None
    engines: dict[str, Engine]  # by role: "policy", and each judge's


def engine_name(settings: RunSettings) -> str:
    return settings.engine or ("vllm" if torch.cuda.is_available() else "transformers")


def check_machine(settings: RunSettings, large_models: list[str]) -> None:
    """Refuse what can't run here, before anything is downloaded."""
    gpus = torch.cuda.device_count()
    if large_models and not (gpus and _card_bytes() >= _LARGE_MODELS_GIB * GIB):
        here = f"a card of {_card_bytes() / GIB:.0f} GiB" if gpus else "no GPU"
        raise UserError(
            f"The paper's models ({', '.join(large_models)}) need GPUs of 40 GB or more, and this machine has {here}. "
            "Use --preset small, which runs on a CPU."
        )
    if 0 < gpus < (settings.processes or 0):
        raise UserError(f"--processes {settings.processes} is more than the {gpus} visible GPUs")
    if engine_name(settings) == "vllm" and not importlib.util.find_spec("vllm"):
        raise UserError("vLLM isn't installed: pip install '.[vllm]', or use --engine transformers")


def load_models(
    settings: RunSettings,
    cluster: Cluster,
    policy: ModelSpec,
    judges: dict[str, tuple[ModelSpec, int]],
    *,
    prompt: str,
    max_new_tokens: int,
    precision: str | None,
    freeze_vision: bool,
    with_reference: bool,
) -> Models:
    """`judges` maps each role to its model and context length."""
    on_gpu = cluster.device.type == "cuda"
    dtype = torch.bfloat16 if precision == "bf16" or (precision is None and on_gpu) else torch.float32
    # A picture that isn't square may take a few more tokens than the largest square one.
    longest_prompt = len(policy.encode([Prompt(prompt, policy.largest_picture())])[0]) * 9 // 8 + 16
    roles = {"policy": (policy, longest_prompt + max_new_tokens)} | judges
    plan = None
    if on_gpu:
        plan = plan_memory(
            roles,
            card_bytes=_card_bytes(),
            ranks=cluster.size,
            dtype=dtype,
            reference=with_reference,
            micro_batch_tokens=settings.micro_batch_tokens,
            activation_checkpointing=settings.activation_checkpointing,
        )
        cluster.print(plan)

    checkpointing = settings.activation_checkpointing
    trained = Policy(policy, cluster, dtype, freeze_vision=freeze_vision, activation_checkpointing=checkpointing)
    reference = Policy(policy, cluster, dtype, trainable=False) if with_reference else None
    engines: dict[str, Engine] = {}
    for role, (spec, context) in roles.items():
        if engine_name(settings) == "vllm":
            engines[role] = VllmEngine(spec, context, dtype, plan and plan.engines[role], settings.cuda_graphs)
        elif role == "policy" and not trained.sharded:
            engines[role] = TransformersEngine(spec, context, trained.model, trained.reuse_features)
        else:
            engines[role] = TransformersEngine(spec, context, spec.load(dtype).to(cluster.device))
    return Models(trained, reference, engines)


def _card_bytes() -> int:
    return torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", 0))).total_memory
