"""Time TRL's GRPOTrainer and ours on equal work, each in a process of its own."""

import json
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import grpo
from bench.isolation import in_own_process
from bench.trl_trainer import build_trl_trainer, compare_gradients, trivial_reward
from judges import Judges, Verdict
from runtime.data.queries import Query
from runtime.engine import Engine
from runtime.files import write_lines
from runtime.settings import cli

# Fixed, so that figures stay comparable when `small` changes. With the paper's prompt, captions reach the limit.
_WORK = grpo.Settings(
    engine="transformers",
    policy="HuggingFaceTB/SmolVLM-256M-Instruct",
    max_pixels=512**2,
    max_new_tokens=64,
    alpha=1,
    sampler_start="uniform",
    micro_batch_tokens=512,
)


class _Finished(Exception):
    pass


class _Stopwatch:
    """The reward, which both trainers ask for once a step. From one call to the next is a whole step."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.calls: list[float] = []
        self.rollouts: list[float] = []
        self.lengths: list[int] = []

    def __call__(self, captions: list[str]) -> list[float]:
        self.calls.append(time.perf_counter())
        if len(self.calls) > self.steps:
            raise _Finished
        return [trivial_reward(caption) for caption in captions]

    def answer(self, items: list[tuple[str, Query]]) -> list[Verdict]:
        return [Verdict(reward) for reward in self([caption for caption, _ in items])]

    def watch(self, owner: Any, method: str, lengths: Callable[[Any], list[int]]) -> None:
        """Time each call of a trainer's sampling method, and count the tokens that it returns."""
        generate = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = generate(*args, **kwargs)
            self.rollouts.append(time.perf_counter() - start)
            self.lengths += lengths(result)
            return result

        setattr(owner, method, timed)

    def time(self, train: Callable[[], object]) -> dict[str, Any]:
        with suppress(_Finished):
            train()
        steps, rollout = np.diff(self.calls), np.mean(self.rollouts[1:])  # the first rollout is the warm-up
        return {
            "seconds": steps.mean().round(2),
            "each_step": steps.round(1).tolist(),
            "rollout": rollout.round(2),
            "update": (steps.mean() - rollout).round(2),  # all the rest: reference, optimizer, images and logging
            "caption_tokens": np.mean(self.lengths).round(1),
            "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
        }


def _time_ours(s: grpo.Settings, photos: list[Path], steps: int) -> dict[str, Any]:
    query = {"question": "Unused?", "options": ["yes", "no"], "answer": "A"}
    write_lines(data := s.out / "data.jsonl", [{"image": str(photo), "queries": [query]} for photo in photos])
    stopwatch = _Stopwatch(steps)
    stopwatch.watch(Engine, "generate", lambda groups: [len(each.tokens) for group in groups for each in group])
    return stopwatch.time(lambda: grpo.train(replace(s, data=data), Judges(stopwatch)))


def _time_trl(s: grpo.Settings, photos: list[Path], steps: int) -> dict[str, Any]:
    stopwatch = _Stopwatch(steps)
    trainer = build_trl_trainer(s, photos, stopwatch)
    stopwatch.watch(trainer, "_generate_single_turn", lambda result: [len(ids) for ids in result[0]])
    return stopwatch.time(trainer.train)


def main(
    photos: Path,
    steps: int = 2,
    images_per_step: int = 2,
    parts: tuple[Literal["frozen", "trained", "gradient", "packing"], ...] = ("frozen", "trained", "gradient"),
    model: str = _WORK.policy,
    precisions: tuple[Literal["fp32", "bf16"], ...] = ("fp32",),
) -> None:
    """Print a line of JSON for each part. Exits with an error if the two gradients differ.

    Args:
        photos: a folder of JPEG photos. None is used twice, so nothing carries over between steps.
        steps: steps to time, after a first rollout that warms up.
        images_per_step: each with 5 captions of at most 64 tokens.
        parts: speed with the vision tower frozen or trained, and the check of the loss and gradient. `packing` times
            our frozen step against our own with --no-packing.
        model: the policy, of SmolVLM's family.
        precisions: both trainers are timed in each.
    """
    paths = sorted(photos.absolute().glob("*.jpg"))[: (steps + 1) * images_per_step]
    if len(paths) < (steps + 1) * images_per_step:
        raise SystemExit(f"{photos}: {(steps + 1) * images_per_step} .jpg files are needed")
    base = replace(_WORK, policy=model, steps=steps + 1)
    base = replace(base, images_per_step=images_per_step, images_per_update=images_per_step)
    print(json.dumps({"threads": torch.get_num_threads(), "images_per_step": images_per_step}))
    for part in parts:
        for precision in ("fp32",) if part == "gradient" else precisions:
            with tempfile.TemporaryDirectory() as folder:
                s = replace(base, out=Path(folder), freeze_vision=part in ("frozen", "packing"), precision=precision)
                if part == "gradient":
                    result = in_own_process(compare_gradients, s, paths[0])
                elif part == "packing":
                    unpacked = replace(s, packing=False, out=s.out / "plain")
                    ours, plain = (in_own_process(_time_ours, each, paths, steps) for each in (s, unpacked))
                    result = {"speedup": round(plain["seconds"] / ours["seconds"], 2), "ours": ours, "plain": plain}
                else:
                    ours, trl = (in_own_process(each, s, paths, steps) for each in (_time_ours, _time_trl))
                    result = {"speedup": round(trl["seconds"] / ours["seconds"], 2), "ours": ours, "trl": trl}
            print(json.dumps({"part": part, "precision": precision, **result}), flush=True)
            if not result.get("equal", True):
                raise SystemExit("The loss or the gradient differs from TRL's")


if __name__ == "__main__":
    cli(main)
