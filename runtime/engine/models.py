"""A model without its weights: its configuration, and the way from text and images to tokens and back."""

import copy
import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from runtime.data.images import Picture
from runtime.engine.cpu import avoid_mkl
from runtime.engine.families import FAMILIES, Family, find_family
from runtime.errors import UserError

_SLOT = "CCCAPTION-TEXT"  # marks where a chat template puts the user's text


@dataclass(frozen=True)
class Prompt:
    """One user turn. Its text stays text, even where it spells a special token."""

    text: str
    picture: Picture | None = None
    reply: str = ""  # words that the model's answer is made to begin with
    chat: bool = True  # if false, the model continues the bare text, with no chat template and no image


def read_config(name: str, revision: str | None = None) -> Any:
    import transformers

    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)  # of a pad id that isn't used
    try:
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: can't load this model; check its name or folder. {error}") from error


def hub_commit(name: str, prefer_cached: bool = False) -> str | None:
    """The commit that a hub name stands for now, or at its last download. A folder has none."""
    from transformers.utils import cached_file

    if os.path.isdir(name):
        return None
    try:
        return Path(cached_file(name, "config.json", local_files_only=prefer_cached)).parent.name
    except (OSError, ValueError) as error:
        if prefer_cached:
            return hub_commit(name)
        raise UserError(f"{name}: can't load this model; check its name or folder. {error}") from error


def load_weights(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, from safetensors alone. transformers would fill missing weights with random numbers."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        model, found = loader.from_pretrained(name, use_safetensors=True, output_loading_info=True, **options)
    except (OSError, SafetensorError, ValueError) as error:
        raise UserError(f"{name}: can't load its weights, which must be safetensors, not .bin. {error}") from error
    if missing := sorted(found["missing_keys"]):
        raise UserError(f"{name}: its files lack {len(missing)} weights, such as {missing[0]}; fetch it again")
    return model


def computing_in(dtype: torch.dtype, model: Any) -> torch.autocast:
    """Mixed precision without FSDP: fp32 weights are cast to `dtype` where they are used."""
    return torch.autocast(model.device.type, torch.bfloat16, enabled=dtype != model.dtype)


def is_plain_text(config: Any) -> bool:
    """A causal text model whose layers all obey one attention mask, as packing needs."""
    full_attention = set(getattr(config, "layer_types", None) or []) <= {"full_attention"}
    return full_attention and not (hasattr(config, "vision_config") or config.is_encoder_decoder)


class ModelSpec:
    """The model `name`: a folder, or a hub name at the commit `revision`, by default its latest.

    One that can't be packed is refused, unless `any_family` is set.
    """

    def __init__(
        self, name: str, max_pixels: int = 1024**2, any_family: bool = False, revision: str | None = None
    ) -> None:
        import transformers

        self.name, self.max_pixels, self.revision = name, max_pixels, revision
        self.config = config = read_config(name, revision)
        self.text_config, self.sees = config.get_text_config(), hasattr(config, "vision_config")
        self.family = find_family(config) or Family()
        self.packs = bool(find_family(config)) if self.sees else is_plain_text(config)
        if not (self.packs or any_family):
            raise UserError(
                f"{name}: its type, {config.model_type}, isn't supported; use one of {', '.join(FAMILIES)}, "
                "or a text model with full attention"
            )
        try:
            loader = transformers.AutoProcessor if self.sees else transformers.AutoTokenizer
            self.processor = loader.from_pretrained(name, revision=revision, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{name}: can't load its tokenizer or processor. {error}") from error
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        self.image_options = self.family.image_options(getattr(self.processor, "image_processor", None), max_pixels)
        for option, value in self.image_options.items():
            setattr(self.processor.image_processor, option, value)
        vocabulary = self.tokenizer.get_vocab()
        if vocabulary.keys() <= set(self.tokenizer.all_special_tokens):  # transformers makes one up if it finds none
            raise UserError(f"{name}: its tokenizer's files are missing; fetch it again")
        self.banned_ids = [vocabulary[token] for token in self.family.placeholders if token in vocabulary]
        self.stop_ids = self._stop_ids()

        self._special = [token for token in self.tokenizer.get_added_vocab() if len(token) > 1 and not token.isspace()]
        self._markup = copy.deepcopy(self.tokenizer.backend_tokenizer)  # reads special tokens as special
        self._markup.no_truncation()
        self._markup.no_padding()
        self._plain = copy.deepcopy(self._markup)
        self._plain.add_special_tokens(self._special)
        self._plain.encode_special_tokens = True  # reads them as ordinary characters
        self.template = functools.cache(self._template)

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        """The model with its weights, by default on the CPU, and with dropout off."""
        options.setdefault("attn_implementation", "sdpa" if self.packs else None)
        model = load_weights(self._auto_class(), self.name, dtype=dtype, revision=self.revision, **options)
        if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
            # transformers keeps a head that the files hold, even where the config says that it is tied.
            for config in (self.config, self.text_config, model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False
        self.family.adapt(model)
        avoid_mkl(model)
        return model

    def image_inputs(self, image: Picture) -> dict[str, Tensor]:
        """The processor's output for the start of a prompt, up to the end of its image."""
        return image.cached(("inputs", self.name, self.max_pixels), lambda: self.process([image]))

    def process(self, images: list[Picture], **options: Any) -> Any:
        """The processor would read special tokens in the user's text, so it sees only the template up to the image."""
        heads, pixels = [self.template(True)[0]] * len(images), [[each.image] for each in images]
        return self.processor(text=heads, images=pixels, add_special_tokens=False, return_tensors="pt", **options)

    def encode(self, prompts: list[Prompt]) -> list[list[int]]:
        sequences = []
        for prompt, (head, rest) in zip(prompts, self.encode_parts(prompts), strict=True):
            if prompt.picture and prompt.chat:
                head = self.image_inputs(prompt.picture)["input_ids"][0].tolist()
            sequences.append(head + rest)
        return sequences

    def longest_prompt(self, text: str, sizes: Iterable[tuple[int, int]]) -> int:
        """The tokens of `text` with an image of whichever width and height the processor makes the most of."""
        count = getattr(self.processor.image_processor, "get_number_of_image_patches", lambda *_: 0)  # 0: all alike
        worst = max(sizes, key=lambda size: count(size[1], size[0], {}))
        return len(self.encode([Prompt(text, Picture(Image.new("RGB", worst)))])[0])

    def encode_parts(self, prompts: list[Prompt], may_think: bool = True) -> list[tuple[list[int], list[int]]]:
        """Each prompt's tokens up to the end of its image, which has a single placeholder here, and those after."""
        heads, bodies, tails = [], [], []
        for prompt in prompts:
            frame = self.template(prompt.picture is not None, may_think) if prompt.chat else ("", "", "", "")
            head, before, after, tail = frame
            heads.append(self._markup.encode(head, add_special_tokens=not prompt.chat).ids)
            bodies.append(before + prompt.text + after)
            tails.append(self._markup.encode(tail, add_special_tokens=False).ids)
            if prompt.reply and prompt.chat:
                tails[-1] += self.encode_text([prompt.reply if tail[-1:].isspace() else " " + prompt.reply])[0]
        return [(head, body + tail) for head, body, tail in zip(heads, self.encode_text(bodies), tails, strict=True)]

    def encode_text(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: list[int]) -> str:
        return self._markup.decode([token for token in tokens if token not in self.stop_ids]).strip()

    def gap_after(self, prompt: Prompt) -> str:
        """The space, if any, that a word needs in order to follow `prompt`."""
        ending = "".join(self.template(prompt.picture is not None)[2:]) if prompt.chat else prompt.text
        return "" if (prompt.reply or ending)[-1:].isspace() else " "

    def _template(self, with_image: bool, may_think: bool = True) -> tuple[str, str, str, str]:
        """The chat template around the user's text, cut at the nearest special token on either side.

        A tokenizer starts afresh at each special token, so pieces cut there give the tokens of the whole.
        """
        if not (template := self.processor.chat_template):
            raise UserError(f"{self.name} has no chat template; use an instruction-tuned model")
        parts = [{"type": "image"}] * with_image + [{"type": "text", "text": _SLOT}]
        turn = {"role": "user", "content": parts if self.sees else _SLOT}
        switch = {"enable_thinking": False} if not may_think and "enable_thinking" in str(template) else {}
        text = self.processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False, **switch)
        left, right = text.split(_SLOT)
        start = max((left.rfind(token) + len(token) for token in self._special if token in left), default=0)
        end = min((right.find(token) for token in self._special if token in right), default=len(right))
        return left[:start], left[start:], right[:end], right[end:]

    def _stop_ids(self) -> list[int]:
        import transformers

        try:
            ids = transformers.GenerationConfig.from_pretrained(self.name, revision=self.revision).eos_token_id
        except OSError:
            ids = self.text_config.eos_token_id
        return sorted({self.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])} - {None})

    def _auto_class(self) -> Any:
        import transformers

        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
