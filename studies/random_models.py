"""A randomly initialised Qwen3-VL with a byte-level tokenizer, made without a download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_CHAT = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TINY_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
}
_TINY_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}


def save_random_model(
    folder: Path, *, seed: int = 0, dtype: torch.dtype = torch.float32, words: Sequence[str] = (), **sizes: Any
) -> str:
    """`text` and `vision` replace the tiny sizes. Each of `words` is one token, with or without a space before it."""
    tokenizer = _tokenizer(_QWEN, words, sizes.get("text", {}).get("vocab_size", 0))
    text = _TINY_TEXT | {"vocab_size": len(tokenizer), "bos_token_id": None, "pad_token_id": None}
    text |= {"eos_token_id": tokenizer.eos_token_id, "head_dim": 32, "rope_parameters": ROPE} | sizes.get("text", {})
    vision = _TINY_VISION | {"patch_size": 16, "deepstack_visual_indexes": [0], "num_position_embeddings": 64}
    vision |= sizes.get("vision", {})
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN), strict=True))
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    config.text_config.tie_word_embeddings = True

    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    model.save_pretrained(folder)
    image = transformers.Qwen2VLImageProcessor(patch_size=vision["patch_size"], merge_size=2)
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    video = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(image, tokenizer, video, chat_template=template).save_pretrained(folder)
    return str(folder)


def _tokenizer(special: list[str], words: Sequence[str], size: int) -> Any:
    """Made-up words fill the vocabulary to `size`, so that whatever the model samples has a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet += sorted({space + word for word in words for space in ("", "Ġ")} - set(alphabet))
    alphabet += [f"Ġw{i}" for i in range(size - len(alphabet) - len(_CHAT + special))]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_CHAT + special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_TEMPLATE
    )
