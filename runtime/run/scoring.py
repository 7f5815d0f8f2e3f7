"""What `grpo.load_reward` needs outside a run: the judges' engines, and plain lists as a step would hold them."""

from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from runtime.cluster.loader import LoadedExample
from runtime.cluster.memory import Workload
from runtime.cluster.placement import compute_dtype
from runtime.data import Example
from runtime.data.images import Picture, decode_image, load_picture, make_processable, parse_image, upright_rgb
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


def load_captioned_images(
    images: list[Any], captions: list[str], queries: list[Any], max_pixels: int, needs_queries: bool
) -> Iterator[tuple[LoadedExample, Completion]]:
    """Each caption, after its image with its queries. Both may be given as a row of a training file gives them."""
    if not len(images) == len(captions) == len(queries):
        raise UserError(f"Got {len(images)} images, {len(captions)} captions and {len(queries)} lists of queries")
    pictures: dict[Hashable, Picture] = {}  # a judge reads an image once, however many captions it has
    for i, (image, caption, own) in enumerate(zip(images, captions, queries, strict=True)):
        if not isinstance(caption, str):
            raise UserError(f"captions[{i}] must be text, not {type(caption).__name__}")
        try:
            picture = _picture(image, max_pixels, pictures)
        except UserError as error:
            raise UserError(f"images[{i}]: {error}") from error
        try:
            own = row_queries({"queries": _plain(list(own) if isinstance(own, tuple) else own)})
            parsed = tuple(each if isinstance(each, Query) else parse_query(each) for each in own)
            if needs_queries and not parsed:
                raise UserError("there are none, and completeness needs at least one")
        except UserError as error:
            raise UserError(f"queries[{i}]: {error}") from error
        item = LoadedExample(i, i, Example(str(i), picture.path or Path(), parsed), picture)
        yield item, Completion(picture, [], [], caption.strip(), [], False)


def _picture(image: Any, max_pixels: int, known: dict[Hashable, Picture]) -> Picture:
    if isinstance(image, list | tuple | np.ndarray) and len(image) == 1:
        image = image[0]
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        image = upright_rgb(image.copy())
        return known.setdefault((image.size, image.tobytes()), Picture(make_processable(image, max_pixels)))
    source = image if isinstance(image, Path) else parse_image(_plain(image))
    if source not in known:
        if isinstance(source, bytes):
            known[source] = Picture(make_processable(decode_image(source, "it"), max_pixels))
        else:
            known[source] = load_picture(Path(source), max_pixels)
    return known[source]


def _plain(value: Any) -> Any:
    """With lists in place of NumPy's arrays, which pandas and verl give."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
