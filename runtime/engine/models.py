"""A model without its weights: its configuration, and the way from text and images to tokens and back."""

import copy
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from runtime.data.images import Picture, fit_image
from runtime.engine.cpu import avoid_mkl
from runtime.engine.families import Family, find_family
from runtime.engine.segments import attention_by_segments
from runtime.engine.weights import load_merged, load_weights, saved_names, without_adapter
from runtime.errors import UserError
from runtime.identity import adapter_chain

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
    base, revision, _ = adapter_chain(name, revision)
    try:
        return transformers.AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        what = "this model" if base == name else f"the base that its adapter_config.json names, {base}"
        raise UserError(f"{name}: can't load {what}; check its name or folder. {error}") from error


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


def auto_class(config: Any) -> Any:
    import transformers

    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def vision_weights(model: Any) -> set[str]:
    """The names of the vision tower's and the projector's weights: all that lie outside the language model."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name for name, parameter in model.named_parameters() if parameter not in language}


def computing_in(dtype: torch.dtype, model: Any) -> torch.autocast:
    """Mixed precision without FSDP: fp32 weights are cast to `dtype` where they are used."""
    return torch.autocast(model.device.type, torch.bfloat16, enabled=dtype != model.dtype)


def is_plain_text(config: Any) -> bool:
    """A causal text model whose layers all obey one attention mask, as packing needs."""
    full_attention = set(getattr(config, "layer_types", None) or []) <= {"full_attention"}
    return full_attention and not (hasattr(config, "vision_config") or config.is_encoder_decoder)


class ModelSpec:
    """The model `name`: a folder, which may hold an adapter, or a hub name at the commit `revision`.

    It `packs` if it is a plain text model or has a family, unless `packing` is off.
    """

    def __init__(self, name: str, max_pixels: int = 1024**2, revision: str | None = None, packing: bool = True) -> None:
        self.name, self.max_pixels, self.revision = name, max_pixels, revision
        self.base, self.base_revision, self.adapters = adapter_chain(name, revision)
        if self.base in self.adapters:
            self.base = without_adapter(self.base)
        self.saved_names: dict[str, str] = {}  # of the weights in its files, known once it has been loaded
        self.config = config = read_config(name, revision)
        self.text_config, self.sees = config.get_text_config(), hasattr(config, "vision_config")
        self.context: int = getattr(self.text_config, "max_position_embeddings", sys.maxsize)
        self.family = find_family(config) or Family()
        self.packs = packing and (bool(find_family(config)) if self.sees else is_plain_text(config))
        self.processor = self._load_processor()
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        self.image_options: dict[str, Any] = {}
        if self.sees:
            self.image_options = self.family.image_options(self.processor.image_processor, max_pixels)
            if getattr(self.processor.image_processor, "do_resize", None) is False:  # its trainer did the resizing
                self.image_options["do_resize"] = True
        for option, value in self.image_options.items():
            setattr(self.processor.image_processor, option, value)
        vocabulary = self.tokenizer.get_vocab()
        if vocabulary.keys() <= set(self.tokenizer.all_special_tokens):  # transformers makes one up if it finds none
            raise UserError(f"{name}: its tokenizer's files are missing; fetch it again")
        self.banned_ids = self._placeholder_ids(vocabulary)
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
        options.setdefault("attn_implementation", attention_by_segments() if self.packs else None)
        options |= {"dtype": dtype, "revision": self.base_revision}
        if self.adapters:
            model = load_merged(auto_class(self.config), self.base, self.adapters, **options)
        else:
            model = load_weights(auto_class(self.config), self.name, **options)
        if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
            # transformers keeps a head that the files hold, even where the config says that it is tied.
            for config in (self.config, self.text_config, model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False
        self.saved_names = saved_names(model)
        self.family.adapt(model)
        avoid_mkl(model)
        return model

    def sized(self, image: Image.Image) -> Image.Image:
        """The image as a processor gets it. Only a known family's can be told of the pixel limit."""
        return image if find_family(self.config) else fit_image(image, self.max_pixels)

    def image_inputs(self, image: Picture) -> dict[str, Tensor]:
        """The processor's output for a prompt up to the end of its image. It would read special tokens in the rest."""

        def process() -> dict[str, Tensor]:
            head, pixels = self.template(True)[0], self.sized(image.image)
            try:
                return self.processor(text=[head], images=[[pixels]], add_special_tokens=False, return_tensors="pt")
            except (RuntimeError, TypeError, ValueError) as error:
                raise UserError(f"{self.name}: its processor fails on {image.path or 'an image'}: {error}") from error

        return image.cached(("inputs", self.name, self.max_pixels), process)

    def encode(self, prompts: list[Prompt], head_of: Callable[[Picture], list[int]] | None = None) -> list[list[int]]:
        """`head_of` stands in for the processor, and gives the tokens up to the end of an image."""
        sequences = []
        for prompt, (head, rest) in zip(prompts, self.encode_parts(prompts), strict=True):
            if (image := prompt.picture) and prompt.chat:
                head = head_of(image) if head_of else self.image_inputs(image)["input_ids"][0].tolist()
            sequences.append(head + rest)
        return sequences

    def longest_prompt(self, text: str, sizes: Iterable[tuple[int, int]]) -> int:
        """The tokens of `text` with an image of whichever width and height the processor makes the most of."""

        def tokens(size: tuple[int, int]) -> int:
            if not hasattr(self.processor, "_get_num_multimodal_tokens"):
                return size[0] * size[1]
            width, height = self.sized(Image.new("1", size, None)).size
            return self.processor._get_num_multimodal_tokens([(height, width)]).num_image_tokens[0]

        return len(self.encode([Prompt(text, Picture(Image.new("RGB", max(sizes, key=tokens))))])[0])

    def encode_parts(self, prompts: list[Prompt]) -> list[tuple[list[int], list[int]]]:
        """Each prompt's tokens up to the end of its image, which has a single placeholder here, and those after."""
        if self.config.is_encoder_decoder and not self.processor.chat_template:
            return [([], self._plain.encode(prompt.text).ids) for prompt in prompts]
        heads, bodies, tails = [], [], []
        for prompt in prompts:
            frame = self.template(prompt.picture is not None) if prompt.chat else ("", "", "", "")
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

    def thinks_by_default(self) -> bool:
        """Whether its chat template gives another prompt when thinking isn't turned off."""
        if not self.processor.chat_template:
            return False
        head, before, after, tail = self.template(False)
        return self._render(False) != head + before + _SLOT + after + tail

    def _render(self, with_image: bool, **switch: bool) -> str:
        parts = [{"type": "image"}] * with_image + [{"type": "text", "text": _SLOT}]
        turn = {"role": "user", "content": parts if self.sees else _SLOT}
        return self.processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False, **switch)

    def _template(self, with_image: bool) -> tuple[str, str, str, str]:
        """The chat template around the user's text, cut at the nearest special token on either side.

        A tokenizer starts afresh at each special token, so pieces cut there give the tokens of the whole.
        """
        if not (template := self.processor.chat_template):
            raise UserError(f"{self.name} has no chat template; use an instruction-tuned model")
        switch = {"enable_thinking": False} if "enable_thinking" in str(template) else {}
        left, right = self._render(with_image, **switch).split(_SLOT)
        if right.rfind("<think>") > right.rfind("</think>"):
            raise UserError(
                f"{self.name} always thinks before it answers: its chat template opens <think> even with "
                "enable_thinking=False. Use the model's instruct version"
            )
        start = max((left.rfind(token) + len(token) for token in self._special if token in left), default=0)
        end = min((right.find(token) for token in self._special if token in right), default=len(right))
        if with_image and not set(self.banned_ids) & set(self._markup.encode(left[:start]).ids):
            raise UserError(f"{self.name} can't be used, as its chat template puts no image before the text")
        return left[:start], left[start:], right[:end], right[end:]

    def _load_processor(self) -> Any:
        """An adapter's folder may have its own, with another template."""
        import transformers

        loader = transformers.AutoProcessor if self.sees else transformers.AutoTokenizer
        pattern = "*processor_config.json" if self.sees else "tokenizer_config.json"
        folder = next((each for each in reversed(self.adapters) if any(Path(each).glob(pattern))), self.base)
        try:
            processor = loader.from_pretrained(folder, revision=self.base_revision, trust_remote_code=False)
        except (ImportError, OSError, ValueError) as error:
            raise UserError(f"{self.name}: can't load its tokenizer or processor. {error}") from error
        if self.sees:
            if not hasattr(processor, "image_processor"):
                raise UserError(f"{self.name}: its processor's files are missing; copy them from its base model")
            processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
        return processor

    def _placeholder_ids(self, vocabulary: dict[str, int]) -> list[int]:
        """The tokens that stand for pixels: the family's, or else those that the processor and the config name."""
        ids = {vocabulary.get(token) for token in self.family.placeholders}
        if self.sees and not ids:
            for kind in ("image", "video"):
                ids.add(vocabulary.get(str(getattr(self.processor, f"{kind}_token", ""))))
                ids.add(getattr(self.config, f"{kind}_token_id", None))
        return sorted(each for each in ids if each is not None and each < self.text_config.vocab_size)

    def _stop_ids(self) -> list[int]:
        import transformers

        try:
            ids = transformers.GenerationConfig.from_pretrained(self.base, revision=self.base_revision).eos_token_id
        except OSError:
            ids = self.text_config.eos_token_id
        return sorted({self.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])} - {None})
