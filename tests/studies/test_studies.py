import json
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import grpo
from judges import Judges
from metrics.results.compare import as_cell
from metrics.results.intervals import over_seeds
from rewards import Group
from runtime.cluster.launch import Warned
from runtime.cluster.loader import LoadedExample
from runtime.cluster.policy import Policy
from runtime.data import load_dataset
from runtime.data.images import Picture
from runtime.data.queries import Query
from runtime.data.sentences import split_sentences
from runtime.engine import Completion
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.errors import UserError
from runtime.files import read_lines
from studies import ablation, coco_queries, drawn, supervised, world
from studies.rule_judges import RULE_JUDGES
from tests.evaluation import coco, summary, write
from tests.helpers import LetterJudge, final_weights, noise, same_weights

SCENES = [world.scene(f"test-{i}") for i in range(200)]


@pytest.mark.parametrize(
    ("text", "is_true"),
    [
        ("The north has two red circles.", True),
        ("The north has some red shapes.", True),
        ("The north has some shapes.", True),
        ("The north has three red circles.", False),
        ("The north has two blue circles.", False),
        ("The north has some stars.", False),
        ("The northwest has some shapes.", False),
        ("The north has two red circles", False),
        ("The north has two red circles and a dog.", False),
    ],
)
def test_a_sentence_is_true_only_if_all_of_it_is(text, is_true):
    scene = world.Scene("", {"north": {"count": "two", "colour": "red", "kind": "circle"}})
    assert scene.supports(text) == is_true


def test_the_pixels_show_each_clusters_place_count_colour_and_kind():
    inks = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (230, 190, 30)}
    areas = {kind: [] for kind in world.VALUES["kind"]}
    for scene in SCENES[:40]:
        cells = np.asarray(world.draw(scene)).reshape(3, 2, 16, 3, 2, 16, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        for place, patches in zip(world.PLACES, cells.reshape(9, 4, 256, 3), strict=True):
            inked = {colour: (patches == ink).all(-1).sum(-1) for colour, ink in inks.items()}
            seen = {colour: np.count_nonzero(each) for colour, each in inked.items() if each.any()}
            facts = scene.cells.get(place)
            assert seen == ({facts["colour"]: world.VALUES["count"].index(facts["count"]) + 1} if facts else {})
            if facts:
                areas[facts["kind"]].append(inked[facts["colour"]].max())
    assert sorted(areas, key=lambda kind: np.mean(areas[kind]))[2:] == ["circle", "square"]


def test_the_starts_captions_are_well_formed_and_both_omit_and_invent():
    claims = [(scene, text) for scene in SCENES for text in split_sentences(world.flawed_caption(scene, 0))]
    assert all(world.parse(text) for _, text in claims)
    about_clusters = sum(world.parse(text)[0] in scene.cells for scene, text in claims)
    assert about_clusters / sum(len(scene.cells) for scene in SCENES) == approx(0.65, abs=0.05)
    assert (len(claims) - about_clusters) / sum(9 - len(scene.cells) for scene in SCENES) == approx(0.08, abs=0.03)
    assert np.mean([not scene.supports(text) for scene, text in claims]) == approx(0.29, abs=0.05)


def test_a_true_full_caption_earns_everything_on_its_own_scene_alone(tmp_path):
    first, second = load_dataset(world.write_scenes(tmp_path, "some", 2)).examples
    sentences = [world.sentence(*cell) for cell in world.scene("some-0").cells.items()]

    def earned(example):
        answers = RULE_JUDGES.completeness.answer([(" ".join(sentences), query) for query in example.queries])
        ratings = RULE_JUDGES.correctness.rate([(Picture(None, example.image), text) for text in sentences])
        return [np.mean([verdict.score for verdict in verdicts]) for verdicts in (answers, ratings)]

    assert earned(first) == [1, 1] and max(earned(second)) < 0.5
    assert len(first.queries) == 3 * len(sentences)


@pytest.mark.parametrize(
    ("caption", "score"),
    [
        ("The north has some red shapes.", 1),
        ("The north has some red shapes. The north has one blue star.", 0.5),
        ("The north has one star.", 0),
        ("The northeast has some red shapes.", 0),
    ],
)
def test_the_rule_judge_pays_for_a_stated_answer_and_less_for_a_hedge(caption, score):
    query = Query(world.QUESTIONS["colour"].format(place="north"), world.VALUES["colour"], 0)
    assert RULE_JUDGES.completeness.answer([(caption, query)])[0].score == score


def test_supervised_training_learns_a_caption_for_each_picture_and_resumes(models, cluster, tmp_path, monkeypatch):
    pairs = [(Prompt("Say.", noise(0)), "ab"), (Prompt("Say.", noise(1)), "cd")]

    def train(out, batch):
        policy = Policy(ModelSpec(models["qwen3_vl"], 64**2), cluster)
        supervised.finetune(policy, batch, 40, 5e-3, tmp_path / out, save_every=30)
        return policy

    policy = train("whole", lambda step: pairs)
    groups = TransformersEngine(policy.spec, 100, policy.model, False).generate([p for p, _ in pairs], [0, 0], 1, 5, 0)
    assert [group[0].text for group in groups] == ["ab", "cd"]
    log = read_lines(tmp_path / "whole" / "loss.jsonl")
    assert [log[step - 1]["lr"] for step in (1, 4, 40)] == approx([1.25e-3, 5e-3, 0], abs=1e-5)

    with pytest.raises(IndexError):
        train("resumed", lambda step: ([pairs] * 35)[step])
    steps = []  # the last one ends the stage anyway
    monkeypatch.setattr(supervised, "was_warned", lambda: [signal.SIGTERM] * (steps[-1] in (33, 40)))
    with pytest.raises(Warned):
        train("resumed", lambda step: steps.append(step) or pairs)
    train("resumed", lambda step: steps.append(step) or pairs)
    assert steps == list(range(31, 41)) and read_lines(tmp_path / "resumed" / "loss.jsonl") == log
    assert same_weights(final_weights(tmp_path / "whole"), final_weights(tmp_path / "resumed"))


def test_the_ablations_measures_by_hand(tmp_path):
    examples = load_dataset(world.write_scenes(tmp_path, "some", 2)).examples
    true = [world.sentence(*cell) for cell in world.scene("some-0").cells.items()]
    groups = [
        Group(
            LoadedExample(0, 0, each, None),
            [Completion(None, [], [1, 2], text, [], False)],
            range(len(each.queries)),
            0,
        )
        for each, text in zip(examples, (" ".join(true), "Nonsense."), strict=True)
    ]
    scores = ablation.score(groups)
    assert [scores[key] for key in ("completeness", "sentences", "tokens")] == [0.5, (len(true) + 1) / 2, 2]
    assert (scores["hallucination"], scores["hallucination_on_other_scene"]) == (1 / (len(true) + 1), 1)


def test_the_ablations_table_pairs_an_arm_with_the_start_and_with_its_twin(tmp_path):
    def seeds(*completeness):
        rest = {"hallucination": 0.25, "hallucination_on_other_scene": 1, "sentences": 2}
        return [rest | {"completeness": each, "greedy": rest | {"completeness": 1}} for each in completeness]

    results = {
        "no RL": seeds(0.1, 0.2, 0.3),
        "a": seeds(0.2, 0.3, 0.4),
        "a" + ablation.UNIFORM: seeds(0.19, 0.28, 0.37),
    }
    ablation._report(tmp_path, results)
    table = (tmp_path / "results.md").read_text()
    assert "| a | 30.00 | 25.00 | 100.00 | 25.00 | 100.00 | 2.00 | 0.50 |" in table
    assert "the start | +10.0 [+10.0, +10.0] |" in table and "uniform | +2.0 [-0.5, +4.5] |" in table


def test_any_caption_answers_the_easy_queries_and_only_those(tmp_path):
    (example,) = load_dataset(world.write_scenes(tmp_path, "some", 1, easy=4)).examples
    verdicts = RULE_JUDGES.completeness.answer([("Nonsense.", query) for query in example.queries])
    assert [each.score for each in verdicts] == [1] * 4 + [0] * 3 * len(world.scene("some-0").cells)


def test_intervals_by_hand():
    assert as_cell(over_seeds([1, 2, 3]), sign="+") == "+2.0 [-0.5, +4.5]"  # 4.303 / √3 = 2.48
    assert as_cell(over_seeds([1, 2, 3], shared=6)) == "2.0 [-4.5, 8.5]" and as_cell(over_seeds([-0.01])) == "0.0"


@pytest.mark.slow
def test_the_quick_ablation_runs_its_arms_and_resumes(tmp_path, monkeypatch):
    arms = [replace(drawn.TRAINING, **changes) for changes in ablation.ARMS.values()]
    assert len({(s.alpha, s.dynamic_sampling) for s in arms}) == len(arms)
    monkeypatch.setattr(ablation, "ARMS", {name: ablation.ARMS[name] for name in ("full", "correctness only")})
    trained, train = [], grpo.train
    monkeypatch.setattr(grpo, "train", lambda s, judges: trained.append(s) or train(s, judges))
    ablation.main(tmp_path, quick=True)
    first = summary(tmp_path)
    assert list(first["arms"]) == ["no RL", *ablation.ARMS]
    assert [s.alpha for s in trained] == [0.05, 0]
    assert "correctness only" in (tmp_path / "results.md").read_text() and (tmp_path / "ablation.png").exists()
    assert "correctness only" in (tmp_path / "compare" / "report.html").read_text()

    kept = (tmp_path / "seed-0" / "correctness-only" / "metrics.jsonl").read_text()  # with its timings
    shutil.rmtree(tmp_path / "seed-0" / "full")
    ablation.main(tmp_path, quick=True)
    assert summary(tmp_path) == first
    assert (tmp_path / "seed-0" / "correctness-only" / "metrics.jsonl").read_text() == kept
    ablation.ARMS["full"] = {"lr": 1}
    with pytest.raises(SystemExit, match="--lr: was"):
        ablation.main(tmp_path, quick=True)
    with pytest.raises(SystemExit, match="seeds: was 1, now 3"):
        ablation.main(tmp_path)


@pytest.mark.slow
def test_arms_of_the_drawn_world_share_a_start_and_are_compared(tmp_path, monkeypatch):
    def command(*words):
        sizes = ["--start-steps", "2", "--training-scenes", "4", "--validation-scenes", "2"]
        monkeypatch.setattr(sys, "argv", ["drawn", "--out", str(tmp_path), *sizes, *words])
        drawn.main()

    monkeypatch.setattr(drawn, "TRAINING", replace(drawn.TRAINING, steps=1, max_new_tokens=4))
    command("--seeds", "3", "4", "--", "--lora-rank", "2", "--lr", "1e-5")
    command("--seeds", "3", "4")
    runs = json.loads((tmp_path / "compare" / "compare.json").read_text())["arms"]
    assert runs == {
        name: [str(tmp_path / "runs" / name / f"seed-{seed}") for seed in (3, 4)]
        for name in ("baseline", "lora_rank-2-lr-1e-05")
    }
    assert next(iter(runs)) == "baseline"
    command("--seeds", "5", "--name", "edited", "--baseline", "edited")  # only its name tells it from the baseline
    assert list(json.loads((tmp_path / "compare" / "compare.json").read_text())["arms"]) == ["edited", *runs]
    with pytest.raises(SystemExit, match=r"--baseline editted is no arm.*baseline, edited"):
        command("--baseline", "editted")
    with pytest.raises(SystemExit, match="--lr: was"):
        command("--seeds", "3", "--name", "baseline", "--", "--lr", "1")
    with pytest.raises(SystemExit, match="training-scenes: was 4"):
        command("--training-scenes", "5")


@pytest.mark.parametrize(
    "flags",
    [
        ["--seed", "1"],
        ["--data", "mine.jsonl"],
        ["--correctness-judge", "mine"],
        ["--plan", "8x80"],
        ["--judge-context", "9"],
    ],
)
def test_the_drawn_world_refuses_flags_that_it_would_ignore(flags, tmp_path):
    with pytest.raises(UserError, match=f"takes no {flags[0]}"):
        drawn.run(drawn.Study(tmp_path), flags)
    assert not any(tmp_path.iterdir())


def test_shuffled_rewards_are_the_groups_own_in_another_order(settings, monkeypatch):
    used, advantages = [], grpo.group_advantages
    monkeypatch.setattr(grpo, "group_advantages", lambda rewards, *_: used.append(rewards) or advantages(rewards))
    changes = {"alpha": 1, "sampler_start": "uniform", "steps": 1, "group_size": 6, "max_new_tokens": 20}
    grpo.train(replace(settings, shuffle_rewards=True, **changes), Judges(LetterJudge()))
    earned = [[each["reward"] for each in group["captions"]] for group in read_lines(settings.out / "rollouts.jsonl")]
    assert np.sort(np.stack(used)) == approx(np.sort(earned))
    assert np.mean(~np.isclose(np.stack(used), earned)) > 0.4


def test_label_queries_offer_one_labelled_class_and_take_each_in_turn(tmp_path):
    labels = {"a.png": ["cat", "bus"], "b.png": [], "c.png": ["dog", "cow", "bed"], "d.png": ["cup"]}
    instances = write(tmp_path / "instances.json", coco(labels))
    coco_queries.main(instances, tmp_path / "photos", tmp_path / "train.jsonl")
    rows = read_lines(tmp_path / "train.jsonl")
    assert [row["image"] for row in rows] == ["photos/a.png", "photos/c.png", "photos/d.png"]
    for row in rows:
        own = labels[Path(row["image"]).name]
        offered = [[each for each in query["options"].values() if each in own] for query in row["queries"]]
        assert offered == [[query["options"][query["answer"]]] for query in row["queries"]]
        assert len(offered) == 10 and {name for (name,) in offered} == set(own)

    coco_queries.main(instances, tmp_path / "photos", tmp_path / "train.jsonl")
    for taken in (instances, write(tmp_path / "mine.jsonl", "mine")):
        before = taken.read_text()
        with pytest.raises(SystemExit, match="holds something else"):
            coco_queries.main(instances, tmp_path / "photos", taken)
        assert taken.read_text() == before
