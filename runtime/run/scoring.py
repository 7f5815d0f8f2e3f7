"""What `grpo.load_reward` needs outside a run: the judges' engines, and plain lists as a step would hold them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from runtime.cluster.footprint import Workload
from runtime.cluster.loader import LoadedExample
from runtime.cluster.placement import compute_dtype
from runtime.data import Example
from runtime.data.images import Picture, load_picture, make_processable, upright_rgb
from runtime.data.queries import Query, parse_query, row_queries
from runtime.engine import Completion, Engine
from runtime.engine.models import ModelSpec
from runtime.engine.transformers_engine import TransformersEngine
from runtime.errors import UserError


def judge_engines(s: Workload, judges: dict[str, str]) -> dict[str, Engine]:
    """An engine for each role, on the current device. Never vLLM, which would claim the other trainer's memory."""
    on_gpu = torch.cuda.is_available()
    dtype = compute_dtype(s.precision)
    by_name: dict[str, Engine] = {}
    for role, name in judges.items():
        spec = ModelSpec(name, s.max_pixels, packing=s.packing)
        if role == "correctness" and not spec.sees:
            raise UserError(f"--correctness-judge {name} can't see images; name a vision-language model")
        if name not in by_name:
            by_name[name] = TransformersEngine(spec, s.judge_context, spec.load(dtype).to("cuda" if on_gpu else "cpu"))
    return {role: by_name[name] for role, name in judges.items()}


def as_loaded(
    images: list[Any], captions: list[str], queries: list[Any], max_pixels: int
) -> Iterator[tuple[LoadedExample, Completion]]:
    """Each caption, after its image with its queries."""
    if not len(images) == len(captions) == len(queries):
        raise UserError(f"Got {len(images)} images, {len(captions)} captions and {len(queries)} lists of queries")
    pictures: dict[Any, Picture] = {}  # a judge reads an image once, however many captions it has
    for i, (image, caption, own) in enumerate(zip(images, captions, queries, strict=True)):
        if not isinstance(caption, str):
            raise UserError(f"captions[{i}] must be text, not {type(caption).__name__}")
        if isinstance(image, Image.Image):
            image = upright_rgb(image)
            picture = pictures.setdefault((image.size, image.tobytes()), Picture(make_processable(image, max_pixels)))
        else:
            picture = pictures[image] = pictures.get(image) or load_picture(Path(image), max_pixels)
        try:
            own = own if isinstance(own, list | tuple) else row_queries({"queries": own})
            parsed = tuple(each if isinstance(each, Query) else parse_query(each) for each in own)
        except UserError as error:
            raise UserError(f"queries[{i}]: {error}") from error
        item = LoadedExample(i, i, Example(str(i), picture.path or Path(), parsed), picture)
        yield item, Completion(picture, [], [], caption.strip(), [], False)
