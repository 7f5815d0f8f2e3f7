import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import grpo
from judges import Verdict
from runtime.data.images import Picture
from runtime.settings import flag

ROOT = Path(__file__).parent.parent
VISION_FAMILIES = ["qwen3_vl", "qwen2_5_vl", "idefics3"]
MAX_PIXELS = 128**2


def noise(seed, size=(64, 64)):
    """Coarse coloured blocks, which survive resizing."""
    blocks = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Picture(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST))


def write_data(folder, sizes=((64, 64), (96, 48), (332, 27), (1, 1), (4096, 18)), seed=0):
    folder.mkdir(exist_ok=True)
    lines = []
    for i, size in enumerate(sizes):
        noise(seed + i, size).image.save(folder / f"{i}.png")
        queries = [
            {"question": f"Which {j}?", "options": list("wxyz"), "answer": "ABCD"[(i + j) % 4]} for j in range(3)
        ]
        lines.append(json.dumps({"image": f"{i}.png", "queries": queries}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    return folder / "train.jsonl"


def tiny_settings(models, data, out, **changes):
    settings = grpo.Settings(
        data=data,
        out=out,
        policy=models["qwen3_vl"],
        completeness_judge=models["qwen2_5_vl"],
        correctness_judge=models["qwen3_vl"],
        max_pixels=MAX_PIXELS,
        judge_context=1024,
        soft_completeness=True,
        alpha=0.5,
        group_size=3,
        max_new_tokens=8,
        queries_per_image=2,
        images_per_step=4,
        images_per_update=2,
        lr=1e-3,
        steps=2,
        force=True,  # a random judge fails the probe
    )
    return dataclasses.replace(settings, **changes)


_PAPER = grpo.PRESETS["paper"]  # before any test replaces it


def flags(settings):
    """The command line that gives `settings`."""
    words = []
    for name, value in vars(settings).items():
        if value != getattr(_PAPER, name):
            words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return words


def fresh_environment(**extra):
    """Without the variables that this process set when it became a cluster of one."""
    ours = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"}
    return {key: value for key, value in os.environ.items() if key not in ours} | {"PYTHONPATH": str(ROOT)} | extra


def start(*words, **extra):
    command = [sys.executable, *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    return subprocess.Popen(command, cwd=ROOT, env=fresh_environment(**extra), **options)


def finish(process, status=0):
    """The process's output. It ends only when all ranks have gone, since they share it."""
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def final_weights(out):
    return load_file(out / "final" / "model.safetensors")


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def template_inputs(spec, image, text):
    """One user turn, by transformers' own template and processor."""
    content = [{"type": "image", "image": image}] if image else []
    content = [*content, {"type": "text", "text": text}] if spec.sees else text
    return spec.processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **({"enable_thinking": False} if "enable_thinking" in spec.processor.chat_template else {}),
    )


def plain_logprobs(spec, model, picture, text, tokens, temperature=1.0):
    """One sequence through transformers' own template, processor and forward: no packing, mask or positions of ours."""
    inputs = template_inputs(spec, spec.sized(picture.image) if picture else None, text)
    tokens = torch.tensor([tokens])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], tokens], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], torch.zeros_like(tokens)], 1)
    logits = model(**inputs).logits[0, -tokens.shape[1] - 1 : -1]
    logits = logits.index_fill(-1, torch.tensor(spec.banned_ids, dtype=torch.long), -torch.inf)
    return -torch.nn.functional.cross_entropy(logits / temperature, tokens[0], reduction="none")


class LetterJudge:
    """Rewards the share of a caption's characters that are ASCII letters."""

    def answer(self, items):
        return [Verdict(sum(c.isascii() and c.isalpha() for c in caption) / len(caption)) for caption, _ in items]
