"""A checkpoint or an adapter holds only the trained weights, so it runs as the whole model that they make."""

import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from runtime.chat.weights import checkpoint_base
from runtime.cluster import Cluster
from runtime.cluster.policy import Policy
from runtime.data.images import MAX_IMAGE_PIXELS
from runtime.engine.models import ModelSpec
from runtime.errors import UserError
from runtime.identity import checkpoint_run
from runtime.migrations import OLD_SETTINGS
from runtime.progress import waiting
from runtime.run.checkpoints import checkpoint_step
from runtime.run.exports import export_model


class _Alone(Cluster):
    """One rank on the CPU. A real one would claim a GPU, and pass its process group's variables on to vLLM."""

    def __init__(self) -> None:
        self.rank, self.size, self.is_main, self.device = 0, 1, True, torch.device("cpu")


@contextmanager
def exported(checkpoint: str, scratch: Path) -> Iterator[str]:
    """The folder of the whole model. It lies in `scratch`, which goes afterwards."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # or SIGTERM leaves gigabytes behind
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        folder = scratch / Path(checkpoint).resolve().name
        with waiting(f"Exporting {checkpoint}"):
            export_model(folder, _trained_policy(checkpoint))
        yield str(folder)


def _trained_policy(checkpoint: str) -> Policy:
    if not checkpoint_run(checkpoint):
        return Policy(ModelSpec(checkpoint, MAX_IMAGE_PIXELS), _Alone())  # whoever runs it sets a limit
    checkpoint_step(Path(checkpoint))  # refuses an unknown format
    (base, commit), s = checkpoint_base(checkpoint), OLD_SETTINGS | checkpoint_run(checkpoint)["settings"]
    try:
        weights = load_file(Path(checkpoint, "weights.safetensors"))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{checkpoint}: this checkpoint is damaged ({error}); use another") from error
    spec = ModelSpec(base, s["max_pixels"], revision=commit)
    policy = Policy(spec, _Alone(), freeze_vision=s["freeze_vision"], lora_rank=s["lora_rank"])
    trained = policy.trained_parameters()
    if {name: each.shape for name, each in weights.items()} != {name: each.shape for name, each in trained.items()}:
        raise UserError(f"{checkpoint}: these aren't the weights of {base} that its run's config.json says it trained")
    for name, parameter in trained.items():
        parameter.data = weights[name]
    return policy
