"""What the two local back ends share: a model's processor, its prompts, and the trainer's way to weigh choices."""

import functools
from pathlib import Path

import torch

from runtime.chat.asks import TOO_LONG, Ask, Backend, ChatSettings, Reply
from runtime.chat.weights import precision_for
from runtime.data.images import Picture, fit_image, load_image, load_picture
from runtime.engine import Engine
from runtime.engine.models import ModelSpec, Prompt
from runtime.errors import UserError

_KEPT_IMAGES = 32


class LocalBackend(Backend):
    """Any model writes. One that training supports also gives probabilities, exactly as it would as a judge there."""

    _engine: Engine | None = None  # the trainer's, over the weights that are already loaded

    def __init__(self, name: str, settings: ChatSettings) -> None:
        self._settings, self._spec = settings, ModelSpec(name, settings.max_pixels, any_family=True)
        if not self._spec.config.is_encoder_decoder:
            self._spec.template(self._spec.sees)  # refuses a model that has none, before its weights load
        positions = getattr(self._spec.text_config, "max_position_embeddings", None)
        self._context = min(settings.context, positions or settings.context)
        self._dtype = torch.bfloat16 if precision_for(name) == "bf16" else torch.float32
        kept = max(_KEPT_IMAGES, settings.batch_size or 0)  # or a batch's images are prepared twice
        self._picture = functools.lru_cache(kept)(self._load_picture)

    def _load_picture(self, path: Path) -> Picture:
        """Only a known family's processor can be told of the pixel limit."""
        limit = self._settings.max_pixels
        return load_picture(path, limit) if self._spec.packs else Picture(fit_image(load_image(path), limit), path)

    def answer(self, asks: list[Ask]) -> list[Reply]:
        if not self._spec.sees and any(ask.image for ask in asks):
            raise UserError(f"{self._spec.name} can't see images; name a vision-language model")
        return super().answer(asks)

    def _choose(self, asks: list[Ask]) -> list[Reply]:
        if self._engine is None:
            return super()._choose(asks)
        results = self._engine.choose(list(map(self._prompt, asks)), [ask.choices for ask in asks])
        return [TOO_LONG if probabilities is None else Reply(value=probabilities) for probabilities in results]

    def _prompt(self, ask: Ask) -> Prompt:
        return Prompt(ask.text, self._picture(ask.image) if ask.image else None, ask.reply, ask.chat)
