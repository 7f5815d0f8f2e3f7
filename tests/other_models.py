"""Tiny random models that have no family: linear attention, tiles, and a sliding window with a two-way image."""

from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from studies.random_models import _TEMPLATE, _TINY_TEXT, _TINY_VISION, _tokenizer

OTHERS = ["qwen3_5", "internvl", "gemma3"]
_VIT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZE = {"height": 32, "width": 32}


def save_other_model(folder, kind, image_tokens=4):
    build, tokens = {
        "qwen3_5": (_qwen, ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]),
        "internvl": (_internvl, ["<img>", "</img>", "<IMG_CONTEXT>", "<video>"]),
        "gemma3": (partial(_gemma, image_tokens), ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]),
    }[kind]
    tokenizer = _tokenizer(tokens, (), 0)
    if kind == "gemma3":
        tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    text = _TINY_TEXT | {"vocab_size": len(tokenizer), "initializer_range": 0.1, "head_dim": 32}
    text |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config, processor = build(tokenizer, text, tokens, tokenizer.convert_tokens_to_ids(tokens))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":  # it starts at zero, which would leave the model blind
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    if kind == "gemma3":  # the published files' names, which transformers changes as it loads them
        weights = load_file(path := folder / "model.safetensors")
        weights = {name.replace("tower.", "tower.vision_model."): each.clone() for name, each in weights.items()}
        save_file(weights, path, {"format": "pt"})
    processor.save_pretrained(folder)
    return str(folder)


def _qwen(tokenizer, text, tokens, ids):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text |= {"rope_parameters": rope | {"partial_rotary_factor": 0.5}}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # as vLLM's CPU kernel needs
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    vision = _TINY_VISION | {"num_position_embeddings": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **dict(zip(names, ids, strict=True)))
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>").replace(
        "assistant\n", "assistant\n<think>\n{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
    )
    image, video = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    return config, transformers.Qwen3VLProcessor(image, tokenizer, video, chat_template=template)


def _internvl(tokenizer, text, tokens, ids):
    names = ("start_image_token", "end_image_token", "context_image_token", "video_token")
    tokenizer._set_model_specific_special_tokens(dict(zip(names, tokens, strict=True)))
    config = transformers.InternVLConfig(
        text_config=text | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
        vision_config=_VIT | {"image_size": 32, "patch_size": 8},
        image_token_id=ids[2],
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    image, video = transformers.GotOcr2ImageProcessor(size=_SIZE, max_patches=4), transformers.InternVLVideoProcessor()
    template = _TEMPLATE.replace("IMAGE", "<IMG_CONTEXT>\\n")
    return config, transformers.InternVLProcessor(image, tokenizer, video, image_seq_length=4, chat_template=template)


def _gemma(image_tokens, tokenizer, text, tokens, ids):
    names = ("boi_token", "eoi_token", "image_token")
    tokenizer._set_model_specific_special_tokens(dict(zip(names, tokens, strict=True)))
    config = transformers.Gemma3Config(
        text_config=text | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=_VIT | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=image_tokens,
        **dict(zip(("boi_token_index", "eoi_token_index", "image_token_index"), ids, strict=True)),
    )
    image, template = transformers.Gemma3ImageProcessor(size=_SIZE), _TEMPLATE.replace("IMAGE", tokens[0])
    return config, transformers.Gemma3Processor(image, tokenizer, template, image_seq_length=image_tokens)
