"""One forward pass for many sequences that share a beginning.

Sequences about one image are merged into a prefix tree and laid out depth first in a row:

    [image, prompt, caption 1, ..., caption G]      [instructions, caption, question 1, question 2, ...]

A token attends to its ancestors alone and has the position it would have in its own sequence. The result equals a
plain forward for each sequence, but whatever they share is computed once.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runtime.data.images import Picture
from runtime.engine.features import image_inputs
from runtime.engine.models import ModelSpec
from runtime.engine.segments import find_segments

LOGITS_PER_CHUNK = 2**26  # 256 MiB in fp32

_T = TypeVar("_T")
Readout = Callable[[Tensor, Tensor], Tensor]  # logits [T, V] and the tokens [T] they predict, to [T]


@dataclass(frozen=True)
class Continuation:
    """`tokens` are to be scored as what follows `context`."""

    picture: Picture | None
    context: list[int]
    tokens: list[int]


@dataclass
class Row:
    picture: Picture | None
    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)  # each token's index in its own sequence
    members: list[int] = field(default_factory=list)  # the continuations held, by index
    readers: list[int] = field(default_factory=list)  # for each scored token, the place that predicts it
    targets: list[int] = field(default_factory=list)  # the scored tokens


@dataclass
class Batch:
    """Rows that go through the model together. Results are flat: one value for each token of each member in turn."""

    rows: list[Row]
    captions: list[Any] = field(default_factory=list)  # the members themselves, in a batch for the plain forward pass

    @property
    def members(self) -> list[int]:
        return [member for row in self.rows for member in row.members]


def pack(continuations: Sequence[Continuation], budget: int) -> list[Batch]:
    """Batches of at most `budget` tokens, padding included. A longer sequence gets a batch to itself."""
    rows = make_rows(dict(enumerate(continuations)), budget)
    return [Batch(each) for each in side_by_side(rows, lambda row: len(row.ids), budget)]


def fill_passes(rows: list[Row], budget: int, image_tokens: Callable[[Row], int]) -> list[Batch]:
    """Passes of at most `budget` tokens, of which at most a quarter are images', unless one row has more.

    An image's token takes several times a caption's memory. The largest pass comes first on every rank, because each
    pass lasts as long as the slowest rank's.
    """
    passes: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: -len(row.ids)):
        for others in passes:
            joined = [*others, row]
            if sum(len(each.ids) for each in joined) <= budget and sum(map(image_tokens, joined)) <= budget // 4:
                others.append(row)
                break
        else:
            passes.append([row])
    passes.sort(key=lambda rows: -sum(len(row.ids) for row in rows))
    return [Batch(rows) for rows in passes]


def side_by_side(
    items: Iterable[_T], size: Callable[[_T], int], budget: int, kind: Callable[[_T], Hashable] = lambda _: None
) -> list[list[_T]]:
    """Batches of items of one `kind` that fit `budget` when all are padded to the `size` of the largest."""
    by_kind = defaultdict[Hashable, list[list[_T]]](list)
    for item in items:
        batches = by_kind[kind(item)]
        if batches and (len(batches[-1]) + 1) * max(map(size, [*batches[-1], item])) <= budget:
            batches[-1].append(item)
        else:
            batches.append([item])
    return [batch for batches in by_kind.values() for batch in batches]


def make_rows(continuations: dict[int, Continuation], budget: int) -> list[Row]:
    """One row for each image, or several if that would be longer than `budget`."""
    by_image = defaultdict[Picture | None, dict[int, Continuation]](dict)
    for index, continuation in continuations.items():
        by_image[continuation.picture][index] = continuation
    return [row for image, own in by_image.items() for row in _rows(image, own, budget)]


def _rows(image: Picture | None, continuations: dict[int, Continuation], budget: int) -> list[Row]:
    sequences = {index: each.context + each.tokens[:-1] for index, each in continuations.items()}
    rows = [Row(image)]
    previous: list[int] = []
    places: list[int] = []  # where each token of the previous sequence lies in the row
    # In sorted order, a sequence shares its longest prefix with the one before it.
    for index in sorted(sequences, key=sequences.__getitem__):
        sequence, row = sequences[index], rows[-1]
        shared = common_prefix_length([previous, sequence])
        if row.ids and shared < len(sequence) and len(row.ids) + len(sequence) - shared > budget:
            row, shared = Row(image), 0
            rows.append(row)
        places = places[:shared] + list(range(len(row.ids), len(row.ids) + len(sequence) - shared))
        row.ids += sequence[shared:]
        row.depths += range(shared, len(sequence))
        row.members.append(index)
        row.readers += places[len(continuations[index].context) - 1 :]
        row.targets += continuations[index].tokens
        previous = sequence
    return rows


def pad_with_zeros(rows: list[list[Any]], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Lists of unequal lengths as one `[rows, T]` tensor, filled up on the right with zeros."""
    padded = torch.zeros(len(rows), max(map(len, rows), default=0), dtype=dtype)
    for i, row in enumerate(rows):
        padded[i, : len(row)] = torch.tensor(row, dtype=dtype)
    return padded.to(device)


def common_prefix_length(sequences: list[list[int]]) -> int:
    first, last = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def packed_forward(
    spec: ModelSpec, model: Any, batch: Batch, readout: Readout, reuse_features: bool, by_segments: bool = False
) -> Tensor:
    """Apply `readout` to the logits of every scored token, a chunk at a time so that they never all exist at once.

    The trainer attends `by_segments`. A judge's rows are short and branch every few tokens, so it uses a dense mask.
    """
    layout = _end_to_end if by_segments else padded_inputs
    inputs = layout(spec, model, batch) | image_inputs(spec, model, [row.picture for row in batch.rows], reuse_features)
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    rows = hidden[0].split([len(row.ids) for row in batch.rows]) if by_segments else hidden
    hidden = torch.cat([states[row.readers] for states, row in zip(rows, batch.rows, strict=True)])
    targets = torch.tensor([token for row in batch.rows for token in row.targets], dtype=torch.long).to(hidden.device)

    def read(hidden: Tensor, targets: Tensor) -> Tensor:
        return readout(next_logits(spec, model, hidden), targets)

    size = LOGITS_PER_CHUNK // spec.text_config.vocab_size
    if len(targets) <= size:
        return read(hidden, targets)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(read, *chunk, use_reentrant=False) for chunk in chunks])


def next_logits(spec: ModelSpec, model: Any, hidden: Tensor) -> Tensor:
    """`[T, V]` logits from the last layer's `[T, H]` output.

    A model may scale or cap its logits, each in its own way. So its own forward runs, with its layers left out.
    """
    head = copy.copy(model)
    head._modules = model._modules | {model.base_model_prefix: _NoLayers(model.base_model)}
    return without_placeholders(spec, type(model).forward(head, inputs_embeds=hidden[None]).logits.float())[0]


def without_placeholders(spec: ModelSpec, logits: Tensor) -> Tensor:
    """Rule the image placeholders out, in place, so that sampling and training see one distribution."""
    return logits.index_fill_(-1, torch.tensor(spec.banned_ids, dtype=torch.long).to(logits.device), -torch.inf)


class _NoLayers:
    """Stands in for a base model, and gives its input back as its output."""

    def __init__(self, base: Any) -> None:
        self._base, self.decoder = base, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __call__(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return _Output(last_hidden_state=inputs_embeds)


@dataclass
class _Output:
    last_hidden_state: Tensor

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        """Whatever else a model passes on from its layers, such as a cache, is absent."""


def _end_to_end(spec: ModelSpec, model: Any, batch: Batch) -> dict[str, Any]:
    """The tokens of all rows as one, with no padding."""
    positions = torch.cat([_positions(spec, model, row).view(-1, 1, len(row.ids)) for row in batch.rows], dim=2)
    return {
        "input_ids": torch.tensor([[token for row in batch.rows for token in row.ids]]).to(model.device),
        "position_ids": positions.expand(spec.family.position_axes, -1, -1).squeeze(0).to(model.device),
        # This keeps transformers from building a mask, and makes any attention that ignores `segments` fail.
        "attention_mask": torch.empty(1, 1, 0, 0, dtype=torch.bool, device=model.device),
        "segments": find_segments([depth for row in batch.rows for depth in row.depths], model.device),
    }


def padded_inputs(spec: ModelSpec, model: Any, batch: Batch) -> dict[str, Any]:
    """The rows side by side, with a mask."""
    width = max(len(row.ids) for row in batch.rows)
    ids = torch.full((len(batch.rows), width), spec.stop_ids[0])
    positions = torch.zeros(spec.family.position_axes, len(batch.rows), width, dtype=torch.long)
    for i, row in enumerate(batch.rows):
        ids[i, : len(row.ids)] = torch.tensor(row.ids)
        positions[:, i, : len(row.ids)] = _positions(spec, model, row)
    ends = torch.tensor([_subtree_ends(row.depths, width) for row in batch.rows]).to(model.device)
    place = torch.arange(width, device=model.device)
    return {
        "input_ids": ids.to(model.device),
        "position_ids": positions.squeeze(0).to(model.device),
        # Token i attends to token j when i lies in j's subtree.
        "attention_mask": (place[:, None] >= place) & (place[:, None] < ends[:, None, None, :]),
    }


def _subtree_ends(depths: list[int], width: int) -> list[int]:
    """For each token, the place just after its last descendant. Padding has no descendants."""
    ends = [len(depths)] * len(depths) + list(range(len(depths) + 1, width + 1))
    ancestors: list[int] = []
    for place, depth in enumerate(depths):
        while len(ancestors) > depth:
            ends[ancestors.pop()] = place
        ancestors.append(place)
    return ends


def _positions(spec: ModelSpec, model: Any, row: Row) -> Tensor:
    depths = torch.tensor(row.depths)
    if row.picture is None:
        return depths
    head = spec.family.positions(model, spec.image_inputs(row.picture))
    text = head.max() + 1 + torch.arange(len(depths))
    return torch.cat([head, text.expand(len(head), -1)], dim=1)[:, depths]
