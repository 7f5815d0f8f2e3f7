"""The figures that a run logs and prints: of its judged groups, its updates and its time."""

import math
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runtime.cluster import Cluster
from runtime.data.repeats import repeats_itself
from runtime.files import read_lines
from runtime.report.tables import Table

_PAPER_TERMS = ("completeness", "correctness")
_FIGURES = """step epoch reward completeness correctness length truncated zero_std queries_asked sub_captions_rated
    judge_cut kl entropy clip_fraction logprob_gap loss grad_norm grad_norms skipped_updates contribution_mean
    contribution_std gap_by_rank skipped_in_a_row seconds groups repeating advantage tokens"""


def is_logged_figure(name: str) -> bool:
    return name in _FIGURES.split() or name.endswith("_share") or name.startswith("greedy_")


def term_names(figures: dict[str, Any]) -> list[str]:
    """The reward's terms in a line of metrics.jsonl or validation.jsonl."""
    return [key.removesuffix("_share") for key in figures if key.endswith("_share")]


def summarise(groups: list[dict[str, Any]], weights: dict[str, float], normalised: bool = False) -> dict[str, Any]:
    """Means over captions, and each term's share in what steers the advantages. A term that wasn't judged is None."""
    captions = [caption for group in groups for caption in group["captions"]]

    def table(values: list[Any]) -> np.ndarray:
        return np.array(values, dtype=float).reshape(len(groups), -1)  # [B, G], with NaN for None

    tables = {key: table([each[key] for each in captions]) for key in ("reward", *_PAPER_TERMS)}
    for name in captions[0]["terms"]:
        tables.setdefault(name, table([each["terms"][name] for each in captions]))
    parts = {name: weights.get(name, 0) * _centred(tables[name], normalised) for name in list(tables)[1:]}
    steering = np.sum(list(parts.values()), axis=0) if normalised else _centred(tables["reward"])
    tables |= {key: table([each[key] for each in captions]) for key in ("length", "truncated")}
    tables["repeating"] = table([repeats_itself(each["text"]) for each in captions])

    summary = {key: None if np.isnan(each).any() else float(each.mean()) for key, each in tables.items()}
    summary["zero_std"] = float(1 - steering.any(axis=1).mean())
    for name, part in parts.items():  # Cov(weight·term, R) / Var(R) within groups. The shares sum to 1.
        summary[f"{name}_share"] = float(np.sum(part * steering) / np.sum(steering**2)) if steering.any() else None
    return summary | {
        "queries_asked": sum(caption["queries_asked"] for caption in captions),
        "sub_captions_rated": sum(len(caption["sub_captions"]) for caption in captions),
        "judge_cut": sum(caption["cut"] for caption in captions),
    }


def greedy_figures(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The means over groups of one caption each, under names of their own."""
    summary = summarise(groups, {})
    return {
        f"greedy_{key}": summary[key] for key in ("reward", *term_names(summary), "length", "truncated", "repeating")
    }


def _centred(values: np.ndarray, normalised: bool = False) -> np.ndarray:
    """`[B, G]` less each group's mean. Equal values give exactly 0."""
    shifted = np.nan_to_num(values - values[:, :1])
    centred = shifted - shifted.mean(axis=1, keepdims=True)
    return centred / centred.std(axis=1, ddof=1, keepdims=True).clip(1e-6) if normalised else centred


def note_advantages(records: list[dict[str, Any]], advantages: list[tuple[int, Any]]) -> None:
    """Write each caption's advantage into its record. `advantages` are the groups', each with its position."""
    by_position = dict(advantages)
    for record in records:
        for caption, advantage in zip(record["captions"], by_position[record["position"]].tolist(), strict=True):
            caption["advantage"] = advantage


def brief(figures: dict[str, Any]) -> str:
    shown = [f"{key} {figures[key]:.3f}" for key in ("reward", *term_names(figures)) if figures[key] is not None]
    shown.append(f"length {figures['length']:.0f}")
    if "greedy_reward" in figures:
        shown.append(f"greedy: reward {figures['greedy_reward']:.3f}  repeating {figures['greedy_repeating']:.0%}")
    if figures.get("logprob_gap") is not None:
        shown.append(f"logprob_gap {figures['logprob_gap']:.2g}")
    if skipped := figures.get("skipped_updates"):
        shown.append(f"(updates skipped for a gradient that isn't finite: {skipped})")
    return "  ".join(shown)


def before_and_after(run_folder: Path, held_out: bool) -> str:
    """The first and the last validation: each image's likeliest caption, and the means."""
    lines = read_lines(run_folder / "validation.jsonl")
    if len(lines) < 2:
        return ""
    first, last = lines[0], lines[-1]
    text = []
    shown = "greedy_groups" if "greedy_groups" in first else "groups"  # an earlier release only sampled
    for old, new in zip(first[shown], last[shown], strict=False):
        if old["image"] == new["image"]:
            text.append(old["image"])
            for label, caption in (("before", old["captions"][0]), ("after", new["captions"][0])):
                words = "".join(each if each.isprintable() else " " for each in caption["text"]).split()
                line = f"  {label:6} {caption['reward']:.2f}  {' '.join(words)[:600]}"
                text.append(textwrap.fill(line, 110, subsequent_indent=" " * 15))
    names = [name for name in ("reward", *term_names(last), "truncated", "repeating") if last.get(name) is not None]
    rows = [["", *names, "tokens"]]
    for kind, prefix in (("sampled", ""), ("greedy", "greedy_")):
        for label, means in (("before", first), ("after", last)):
            if (length := means.get(f"{prefix}length")) is not None:
                shares = ["" if (value := means.get(prefix + name)) is None else f"{value:.3f}" for name in names]
                rows.append([f"{kind}, {label} (step {means['step']})", *shares, f"{length:.0f}"])
    title = "Means, by the training judges"
    title += "" if held_out else ". These photos were trained on, so they aren't held out"
    return "\n".join([*text, "", Table(title, rows, []).text()])


class UpdateLog:
    """The figures of a step's updates, pooled over micro-batches and ranks."""

    def __init__(self, with_kl: bool) -> None:
        self.grad_norms: list[float] = []  # one for each update
        self._absent = {} if with_kl else {"kl": None}
        self._sums: dict[str, Any] = defaultdict(float)  # left on the device, so that adding doesn't wait for it

    def add(self, loss: Tensor, per_token: dict[str, Tensor], mask: Tensor) -> None:
        self._sums["loss"] += loss.detach()
        self._sums["tokens"] += mask.sum()
        for name, values in per_token.items():
            self._sums[name] += (values.detach() * mask).sum()

    def summary(self, cluster: Cluster) -> dict[str, Any]:
        """Means over tokens, but for the loss and the norm, which are means over updates."""
        if not self.grad_norms:  # no rank had a group to train on
            absent = dict.fromkeys(["kl", "entropy", "clip_fraction", "logprob_gap", "loss", "grad_norm"])
            return absent | {"skipped_updates": 0, "grad_norms": [], "gap_by_rank": [0]}
        ranks = cluster.gather([{name: float(value) for name, value in self._sums.items()}])
        totals = {name: sum(rank[name] for rank in ranks) for name in self._sums}
        loss, tokens = totals.pop("loss"), totals.pop("tokens")
        finite = list(filter(math.isfinite, self.grad_norms))
        return {name: total / tokens for name, total in totals.items()} | {
            "loss": loss / len(self.grad_norms),
            "grad_norm": sum(finite) / len(finite) if finite else None,
            "skipped_updates": len(self.grad_norms) - len(finite),
            "grad_norms": self.grad_norms,  # this and the next are for `Alarms`, which takes them out
            "gap_by_rank": [rank.get("logprob_gap", 0) / max(1, rank["tokens"]) for rank in ranks],
            **self._absent,
        }


@contextmanager
def timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = round(time.perf_counter() - start, 3)
