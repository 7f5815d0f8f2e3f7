"""Tiny random models: the families besides Qwen3-VL, and three kinds that have no family.

Those have linear attention, tiles, and a sliding window with a two-way image.
"""

from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from studies.random_models import _QWEN, _TEMPLATE, _TINY_TEXT, _TINY_VISION, _tokenizer

OTHERS = ["qwen3_5", "internvl", "gemma3"]
_VIT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZE = {"height": 32, "width": 32}


def save_family_model(folder, family):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    build, tokens = {
        "qwen2_5_vl": (_qwen2_5, _QWEN),
        "idefics3": (_smolvlm, ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles]),
        "llama": (lambda tokenizer, text: (transformers.LlamaConfig(**text), tokenizer), []),
    }[family]
    tokenizer = _tokenizer(tokens, (), 0)
    text = _TINY_TEXT | {"vocab_size": len(tokenizer), "initializer_range": 0.1}
    text |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config, processor = build(tokenizer, text)
    loader = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _qwen2_5(tokenizer, text):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}},
        vision_config=_TINY_VISION | {"patch_size": 14, "fullatt_block_indexes": [1], "window_size": 56},
        tie_word_embeddings=True,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN), strict=True)),
    )
    config.text_config.tie_word_embeddings = True
    image, video = transformers.Qwen2VLImageProcessor(patch_size=14, merge_size=2), transformers.Qwen2VLVideoProcessor()
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, transformers.Qwen2_5_VLProcessor(image, tokenizer, video, chat_template=template)


def _smolvlm(tokenizer, text):
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama"},
        vision_config=_VIT | {"image_size": 64, "patch_size": 16},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    image = transformers.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    template = _TEMPLATE.replace("IMAGE", "<image>")
    return config, transformers.Idefics3Processor(image, tokenizer, image_seq_len=4, chat_template=template)


def save_other_model(folder, kind, image_tokens=4):
    build, tokens = {
        "qwen3_5": (_qwen, _QWEN),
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
