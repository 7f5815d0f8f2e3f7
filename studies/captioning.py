"""Sample a model's captions of held-out images, with the same seeds for every model."""

from collections.abc import Iterator

import torch

from grpo import Settings
from rewards import Group
from runtime.cluster import Cluster
from runtime.cluster.loader import Loader
from runtime.cluster.placement import compute_dtype
from runtime.data import Example
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.seeds import derive_seed


def sample_groups(
    s: Settings, model: str, examples: list[Example], cluster: Cluster, loader: Loader, n: int, temperature: float
) -> Iterator[Group]:
    """`n` captions of each image, in the run's precision, to face all its queries."""
    spec = ModelSpec(model, s.max_pixels)
    weights = spec.load(torch.float32).to(cluster.device)
    engine = TransformersEngine(spec, s.judge_context, weights, dtype=compute_dtype(s.precision))
    for items in loader.sweep(examples, [engine], label="Captioning"):
        seeds = [derive_seed("test", item.index) for item in items]
        prompts = [Prompt(s.prompt, item.picture) for item in items]
        captions = engine.generate(prompts, seeds, n, s.max_new_tokens, temperature)
        for item, group, seed in zip(items, captions, seeds, strict=True):
            yield Group(item, group, list(range(len(item.example.queries))), seed)
