"""Results of runs that differ only in their seed are compared as arms."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from pytest import approx

import grpo
from judges import Judges
from metrics.items import Item
from metrics.metric import Metric
from metrics.results.arms import score_arms
from metrics.results.compare import comparison
from metrics.results.folder import Result
from metrics.results.intervals import OVERALL
from tests.evaluation import coco, write
from tests.helpers import LetterJudge
from tests.release.commands import run

MODELS = dict.fromkeys(("policy", "completeness_judge", "correctness_judge"), "model")


def result(values, seed=None, alpha=1, **fields):
    items = [Item("set", str(i), {"score": (float(value), 1)}) for i, value in enumerate(values)]
    flags = {"data": "train", "val_data": None, "steps": 1, "epochs": 1} | MODELS
    record = {"revision": 1, "experiment": {"seed": seed, "alpha": alpha}, "settings": flags, "model": "final"}
    name = "base" if seed is None else f"{alpha}-{seed}"
    return Result(Path(name), Metric("m"), name, {}, "", items, {}, run={} if seed is None else record, **fields)


def arms(*results, **options):
    return score_arms(comparison(results, **options))


def width(estimate):
    return estimate.interval[1] - estimate.interval[0]


def test_seeds_that_disagree_widen_the_interval_and_so_do_images():
    base, gains = np.linspace(0, 1, 40), np.tile([-0.4, 0.6], 20)

    def difference(by_image, by_seed):
        _, arm = arms(result(base), *(result(base + by_image + own, seed) for seed, own in enumerate(by_seed)))
        assert arm.seeds == [0, 1, 2]
        return arm.differences[OVERALL]["score"]

    seeds, images, both = difference(0.1, [-0.1, 0, 0.1]), difference(gains, [0] * 3), difference(gains, [-0.1, 0, 0.1])
    assert [each.value for each in (seeds, images, both)] == approx([0.1] * 3)
    assert width(seeds) == approx(2 * 4.303 * 0.1 / 3**0.5, rel=1e-3)  # Student's, with two degrees of freedom
    assert width(images) == approx(2 * 1.96 * 0.5 / 40**0.5, rel=0.25)
    assert width(both) == approx(np.hypot(width(seeds), width(images)), rel=1e-3)


def test_arms_are_named_by_their_settings_and_paired_by_seed():
    base = np.linspace(0, 1, 40)
    first = [result(base + seed, seed) for seed in range(3)]
    second = [result(base + seed + 0.5, seed, alpha=0) for seed in (2, 0, 1)]
    one, other, lone = arms(*first, *second, result(base + 3, 0, alpha=0.5))
    assert [(arm.name, arm.scores[OVERALL]["score"].value) for arm in (one, other)] == [
        ("alpha=1", approx(1.5)),
        ("alpha=0", approx(2)),
    ]
    assert other.differences[OVERALL]["score"].interval == approx((0.5, 0.5))
    assert (lone.differences[OVERALL]["score"].value, lone.differences[OVERALL]["score"].interval) == (approx(3), None)


def test_results_that_were_captioned_differently_are_never_pooled():
    results = [result(np.ones(9), seed, captioning={"temperature": seed}) for seed in range(2)]
    assert arms(*results, allow_mismatch=True) == []


def test_from_runs_to_a_table_of_arms(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = settings.data.parent
    write(tmp_path / "instances.json", coco({f"{i}.png": ["cat"] for i in range(3)}))
    data = f"--data instances.json --image-root {photos}"
    for seed in (0, 1):
        s = replace(settings, alpha=1, sampler_start="uniform", steps=1, seed=seed, out=tmp_path / f"run-{seed}")
        grpo.train(s, Judges(LetterJudge()))
    for name, model in {"base": "--like run-0", "0": "--model run-0/final", "1": "--model run-1/final"}.items():
        assert "repeat themselves" in run(f"eval caption {model} {data} --max-new-tokens 4 --out {name}.jsonl")
        run(f"eval chair --captions {name}.jsonl {data} --out {name}")
    assert "chair, by arm" in run("eval compare base 0 1 --out compared")
    figures = json.loads(Path("compared/compare.json").read_text())["chair"]
    assert [arm["seeds"] for arm in figures["by_arm"]] == [[None], [0, 1]]
    lengths = [summary["length"] for summary in figures["summaries"]]
    assert figures["by_arm"][1]["differences"]["length"]["value"] == approx(np.mean(lengths[1:]) - lengths[0])


def test_a_result_reports_the_share_of_captions_that_repeat_themselves():
    texts = ["A cat, a cat, a cat, a cat.", "A cat.", "", "A dog."]
    items = [Item("set", str(i), {"score": (1, 1)}, text) for i, text in enumerate(texts)]
    assert comparison([replace(result([]), items=items)]).summaries[0][OVERALL]["repeating"] == 0.25
