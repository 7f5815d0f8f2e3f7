"""One stage of training: some epochs over the images, with the captions of one source."""

import gc
from pathlib import Path
from typing import Any

import torch

from grpo import fsdp_plugin
from runtime.cluster import Cluster
from runtime.cluster.loader import Schedule
from runtime.cluster.policy import Policy
from runtime.data.images import load_picture
from runtime.engine.models import ModelSpec, Prompt
from studies.length.corpus import Corpus
from studies.length.generation import PROMPT
from studies.length.settings import Settings
from studies.supervised import Pairs, finetune, tidy_if_finished


def train_stage(
    s: Settings,
    cluster: Cluster,
    start: Path,
    corpus: Corpus,
    source: str,
    out: Path,
    seed: int,
    epochs: int = 1,
    **frozen: Any,
) -> None:
    """From the model in `start` to `out`/final, unless that is there. Every source meets the images in one order.

    `frozen` are `Policy`'s ways to freeze a part.
    """
    if cluster.on_main(lambda: tidy_if_finished(out)):
        return
    cluster.print(f"Training {out}")
    spec, schedule = ModelSpec(str(start)), Schedule(len(corpus.images), s.batch_size, seed)

    def batch(step: int) -> Pairs:
        return [
            (Prompt(PROMPT, load_picture(corpus.images[i], spec.max_pixels)), corpus.captions[source][i])
            for i in schedule.batch(step)[cluster.rank :: cluster.size]
        ]

    dtype = torch.bfloat16 if cluster.device.type == "cuda" else torch.float32
    policy = Policy(spec, cluster, dtype, fsdp_plugin(cluster, dtype, s.activation_checkpointing), **frozen)
    finetune(policy, batch, epochs * schedule.steps_per_epoch, s.lr, out, s.save_every, s.micro_batch_tokens)
    del policy  # the next stage, or a judge, needs the memory
    cluster.accelerator.free_memory()
    gc.collect()  # only now that accelerate has let go of the model
    torch.cuda.empty_cache()
