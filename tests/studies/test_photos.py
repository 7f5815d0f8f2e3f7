"""The study on real photos, with tiny models and pictures of noise."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from metrics.benchmarks.references import Reference
from runtime.errors import UserError
from runtime.files import read_lines
from studies.photos import __main__ as photos
from studies.photos.measures import OBJECTS, is_prose, measure
from tests.evaluation import coco, write
from tests.helpers import final_weights, noise, same_weights

TRAINING = [["dog", "person"], ["cat"], ["person"], ["cow"], ["bus"], ["bed", "person"]]


def lay_out(folder, split, labels):
    write(folder / "annotations" / f"instances_{split}.json", coco(labels))
    (folder / split).mkdir()
    for i, name in enumerate(labels):
        noise(i).image.save(folder / split / name)


@pytest.fixture
def study(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(photos, "_TOKENS", 12)
    for split, classes in (("train2017", TRAINING), ("val2017", [["dog", "person"], ["bus"], []])):
        lay_out(tmp_path, split, {f"{split}-{i}.png": own for i, own in enumerate(classes)})
    preset = replace(settings, steps=1, sampler_start="uniform", group_size=5)

    def run(training=None, **changes):
        chosen = photos.Study(tmp_path, out=tmp_path / "out", **changes)
        photos.run(chosen, replace(preset, **training or {}))

    return run


def test_a_class_counts_once_and_people_not_at_all():
    reference = Reference("d", "a.jpg", Path("a.jpg"), "", objects={"person", "dog", "bus"})
    item = measure("A man has a dog. " + "There is a cat. " * 5, False, reference)
    assert (item.ratios["recall"], item.ratios["false_objects"], item.ratios["repeats"]) == ((1, 2), (1, 2), (1, 1))
    cut = OBJECTS.cut(item, 5).ratios
    assert cut == {"recall": (1, 2), "false_objects": (0, 1), "false_without_tables": (0, 1), "length": (5, 1)}
    ratios = measure("A dog and a cat are on a desk.", False, reference).ratios
    assert (ratios["false_objects"], ratios["false_without_tables"]) == ((2, 3), (1, 2))


@pytest.mark.parametrize(
    ("text", "truncated", "expected"),
    [
        ("A cup stands on a wooden table. A fork lies next to the cup.", False, True),
        ("A cup stands on a wooden table. A fork lies next to the cup.", True, False),
        ("There is a cup. There is a fork.", False, False),
        ("A cup stands on a wooden table and a fork lies next to the cup.", False, False),
        ("A cup stands on a wooden table. It has a fork, a pan, a pot, a lid, a jar.", False, False),
        ("", False, False),
    ],
)
def test_what_counts_as_prose(text, truncated, expected):
    assert is_prose(text, truncated) == expected


def test_the_listed_splits_share_no_photo_and_are_picked_from_cocos_own(tmp_path):
    lists = [
        (Path(photos.__file__).parent / "ids" / f"{name}.txt").read_text().split() for name in ("train", "dev", "test")
    ]
    assert list(map(len, lists)) == [1497, 264, 544] and len(set().union(*lists)) == 2305
    names = [f"{int(own[0]):012}.jpg" for own in lists]
    lay_out(tmp_path, "val2017", {name: ["dog"] for name in names})
    assert [each.path.name for each in photos._read(tmp_path, "dev")] == [names[1]]


@pytest.mark.slow
def test_arms_from_several_commands_meet_in_one_report(study, tmp_path):
    study(arms=("base",))  # with nothing to compare yet
    study(arms=("dual",), seeds=(0, 1))
    study(arms=("completeness", "correctness", "shuffled"), seeds=(0, 1))
    out = tmp_path / "out"
    for other in ("dual-1", "completeness-0", "correctness-0", "shuffled-0"):
        assert not same_weights(final_weights(out / "dual-0"), final_weights(out / other))
    assert not (out / "shuffled-1").exists()
    assert len(read_lines(out / "queries.jsonl")) == 5
    assert not any(word in (out / "queries.jsonl").read_text() for word in ("val2017", "person"))

    def compared(name):
        return json.loads((out / "scores-val2017" / name / "compare.json").read_text())["objects"]

    assert [arm["seeds"] for arm in compared("greedy")["by_arm"]] == [[None], [0, 1], [0, 1], [0], [0]]
    assert compared("greedy")["summaries"][0]["counts"]["recall"] == 2
    assert compared("sampled-against-completeness")["names"] == ["completeness-0", "completeness-1", "dual-0", "dual-1"]
    assert "temperature" in " ".join(compared("sampled-against-cooler-base")["warnings"])
    assert (out / "scores-val2017" / "captions.md").read_text().count("| val2017-") == 3
    assert (out / "scores-val2017" / "arms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_tuning_stays_on_training_photos_and_never_shows_stale_scores(study, tmp_path, monkeypatch):
    sampled, sample, out = [], photos.sample_groups, tmp_path / "out" / "dev"
    monkeypatch.setattr(photos, "sample_groups", lambda *a: sampled.append(a[2]) or sample(*a))
    tuning = {"dev": True, "arms": ("dual",), "seeds": (0,)}
    study(**tuning)
    study(**tuning)
    assert [[each.name for each in examples] for examples in sampled] == [["train2017-4.png"]] * 2
    assert "train2017-4" not in (out / "queries.jsonl").read_text()
    shutil.rmtree(out / "dual-0")
    study({"prompt": "Say."}, **tuning)
    assert len(sampled) == 4


@pytest.mark.slow
def test_a_folders_arms_share_one_recipe(study, tmp_path):
    study(arms=("completeness",), seeds=(0,))
    queries = (tmp_path / "out" / "queries.jsonl").read_text()
    for training, flag in (({"lr": 0.5}, "--lr"), ({"steps": 2}, "--steps"), ({"precision": "bf16"}, "--precision")):
        with pytest.raises(UserError, match=f"(?s)completeness-0 holds a different experiment.*{flag}"):
            study(training, arms=("dual",))
    with pytest.raises(UserError, match="completeness-0 trained on other photos"):
        study(arms=("dual",), photos=(0, 4))
    assert (tmp_path / "out" / "queries.jsonl").read_text() == queries and not (tmp_path / "out" / "dual-0").exists()


def test_no_scored_photo_is_trained_on_where_the_splits_overlap(tmp_path):
    listed = {name: (Path(photos.__file__).parent / "ids" / f"{name}.txt").read_text() for name in ("train", "test")}
    train, test = ([f"{int(each):012}.jpg" for each in text.split()[:4]] for text in listed.values())
    lay_out(tmp_path, "val2017", dict(zip(train + test, [["dog"], ["cat"], ["cow"], ["bus"]] * 2, strict=True)))
    training, held_out = photos._photos(photos.Study(tmp_path, train="val2017", test="test"))
    assert {each.name for each in training} == set(train) and {each.name for each in held_out} == set(test)
    with pytest.raises(UserError, match="8 photos to score, and 0 others to train on"):
        photos._photos(photos.Study(tmp_path, train="train"))


def test_the_study_keeps_out_of_a_folder_of_other_files(study, tmp_path):
    mine = write(tmp_path / "out" / "queries.jsonl", "mine")
    with pytest.raises(UserError, match="but no study"):
        study()
    assert mine.read_text() == "mine"
