"""A model under training: its forward passes and its whole weights, however it is sharded."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from PIL import Image
from torch import Tensor, nn

from runtime.cluster import lora
from runtime.cluster.ranks import Cluster
from runtime.data.images import Picture
from runtime.engine import packing
from runtime.engine.models import ModelSpec, Prompt, computing_in, vision_weights
from runtime.engine.packing import Batch, Continuation, Readout, Row, packed_forward
from runtime.engine.plain import model_inputs
from runtime.errors import UserError


class _Root(nn.Module):
    """FSDP gathers the embeddings and the output head only during its root's forward, so every pass runs in there."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute().clone()  # FSDP shuns views


class Policy:
    """fp32 master weights that compute in `dtype`. One that isn't `trainable` serves as the reference.

    `train_only` names a module of the base model, and freezes the rest. With a `lora_rank`, only adapters are trained.
    Once sharded, all ranks must call the same methods in the same order.
    """

    def __init__(
        self,
        spec: ModelSpec,
        cluster: Cluster,
        dtype: torch.dtype = torch.float32,
        fsdp: FullyShardedDataParallelPlugin | None = None,
        *,
        trainable: bool = True,
        freeze_vision: bool = False,
        train_only: str | None = None,
        lora_rank: int = 0,
        seed: int = 0,
    ) -> None:
        if getattr(spec.config, "quantization_config", None):
            raise UserError(f"{spec.name} is quantised, and quantised models can't be trained; use the original")
        if spec.config.is_encoder_decoder:
            raise UserError(f"{spec.name} is an encoder-decoder, and only models with a decoder alone can be trained")
        self.spec, self.cluster, self.dtype = spec, cluster, dtype
        self.sharded = fsdp is not None
        if cluster.size > 1 and not self.sharded:
            raise ValueError("Several ranks share their gradients only through FSDP, so give them `grpo.fsdp_plugin`")
        self.stored = dtype if self.sharded and (lora_rank or not trainable) else torch.float32
        self.model: Any = spec.load(self.stored).requires_grad_(trainable)
        if train_only:
            getattr(self.model.requires_grad_(False).base_model, train_only).requires_grad_(True)
        if freeze_vision:
            for name in vision_weights(self.model):
                self.model.get_parameter(name).requires_grad_(False)
        self.lora_config = lora.add_adapters(self.model, lora_rank, seed, spec.revision) if lora_rank else None
        # A sharded tower has to run on all ranks equally often, which rules out reusing its results.
        self.reuse_features = (freeze_vision or not trainable) and not self.sharded
        self._adapters_off = False
        self._root: Any = _Root(self.model).eval()
        if fsdp:
            cluster.shard(self._root, fsdp)
        else:
            self._root.to(cluster.device)
        self._blank = Picture(Image.new("RGB", (32, 32), "white"))

    def without_adapters(self) -> "Policy":
        """The model as it was loaded, on the very same weights."""
        base = copy.copy(self)
        base._adapters_off, base.reuse_features = True, not self.sharded
        return base

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        named = self.model.named_parameters()
        return {name.replace("_checkpoint_wrapped_module.", ""): each for name, each in named if each.requires_grad}

    def micro_batches(
        self, continuations: Sequence[Continuation], budget: int, rows: Sequence[int] | None = None
    ) -> list[Batch]:
        """Pack them, or those in `rows`. Fillers, which have no members, give all ranks the same number of passes."""
        chosen = {row: continuations[row] for row in (range(len(continuations)) if rows is None else rows)}
        if self.spec.packs:
            batches = packing.fill_passes(packing.make_rows(chosen, budget), budget, self._image_tokens)
        else:  # one image to a pass
            sizes = {row: len(each.context + each.tokens) for row, each in chosen.items()}
            passes = packing.side_by_side(chosen, sizes.__getitem__, budget, lambda row: chosen[row].picture)
            batches = [Batch([Row(None, members=own)], [chosen[row] for row in own]) for own in passes]
        missing = max(self.cluster.gather([len(batches)])) - len(batches)
        if missing:
            (ids,) = self.spec.encode([Prompt("", self._blank)])
            filler = Batch([Row(self._blank, ids, list(range(len(ids))))], [Continuation(self._blank, ids, [])])
            batches += [filler] * missing
        return batches

    def _image_tokens(self, row: Row) -> int:
        return self.spec.image_inputs(row.picture)["input_ids"].shape[1] if row.picture else 0

    def logits(self, input_ids: Tensor, attention_mask: Tensor, image: Picture | None) -> Tensor:
        """transformers' own forward, with its own positions and causal mask, for rows that are all about `image`."""

        def forward() -> Tensor:
            inputs = model_inputs(self.spec, self.model, [(image, ids) for ids in input_ids.tolist()])
            inputs |= {"attention_mask": attention_mask}
            return packing.without_placeholders(self.spec, self.model(**inputs, use_cache=False).logits)

        return self._run(forward)

    @torch.no_grad()
    def check_forward(self) -> None:
        """Refuse a model whose own forward pass can't give a caption's log-probs."""
        (prompt,), logprobs = self.spec.encode([Prompt("", self._blank)]), []
        for ending in self.spec.encode_text(["Yes, it is plain white.", "0123456789" * 3]):
            ids = torch.tensor([prompt + ending[:4]]).to(self.cluster.device)
            try:
                logits = self.logits(ids, torch.ones_like(ids), self._blank)
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                raise UserError(f"{self.spec.name} can't be trained, as its forward pass fails: {error}") from error
            logprobs.append(logits[0, len(prompt) - 1].float().log_softmax(-1))
        if not logprobs[0].allclose(logprobs[1], atol=1e-3 if self.dtype == torch.float32 else 0.3, equal_nan=True):
            raise UserError(f"{self.spec.name} can't be trained, as its forward pass lets a token see later ones")

    def packed(self, batch: Batch, readout: Readout) -> Tensor:
        """`readout(logits, tokens)` for each token of each of the batch's members in turn, from one pass."""
        return self._run(lambda: packed_forward(self.spec, self.model, batch, readout, self.reuse_features, True))

    def _run(self, compute: Callable[[], Tensor]) -> Tensor:
        with ExitStack() as modes:
            if self._adapters_off:
                modes.enter_context(lora.adapters_off(self.model))
            if not self.sharded:
                modes.enter_context(computing_in(self.dtype, self.model))
            result = self._root(compute)
        if self.sharded and not result.requires_grad:
            self._root.reshard()  # otherwise the root stays gathered until a backward pass
        return result

    def gather_weights(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under transformers' names, one at a time, with adapters merged in and a tied output head."""
        state = self.model.state_dict()
        for name, tensor in state.items():
            layer, is_adapted, kind = name.partition(".base_layer.")
            if is_adapted and kind == "weight":
                a, b = (gathered(state[f"{layer}.lora_{part}.default.weight"]) for part in "AB")
                yield f"{layer}.weight", lora.merged(layer, gathered(tensor), a, b, dtype)
            elif ".lora_" not in name:
                yield name.replace(".base_layer.", "."), gathered(tensor.to(dtype))


def gathered(tensor: Any) -> Tensor:
    """Gather a sharded tensor from all ranks. Any other is returned as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
