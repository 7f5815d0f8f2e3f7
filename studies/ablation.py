"""The paper's reward ablation (Table 5), in a drawn world where the truth is exact and the judges are rules.

Each seed has its own supervised start and training scenes. Each arm is one call of `grpo.train`, and is scored on
scenes that nothing was trained on. docs/results.md gives the outcome.
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

import grpo
from judges import Judges
from metrics.results.run_report import write_run_comparison
from metrics.results.runs import Arm, read_run
from rewards import Group, mean_score, score_groups
from runtime.cluster import Cluster
from runtime.cluster.loader import Loader
from runtime.data import load_dataset
from runtime.data.sentences import split_sentences
from runtime.errors import user_errors
from runtime.files import read_json, read_lines, write_text
from studies import world
from studies.ablation_report import START, UNIFORM, write_report
from studies.captioning import sample_groups
from studies.drawn import TRAINING
from studies.folders import STUDY_FORMAT, study_folder
from studies.rule_judges import RULE_JUDGES
from studies.start import supervised_start

ARMS: dict[str, dict[str, Any]] = {
    "completeness only": {"alpha": 1.0},
    "correctness only": {"alpha": 0.0},
    "full": {"alpha": 0.05},
    "full" + UNIFORM: {"alpha": 0.05, "dynamic_sampling": False},
    "alpha 0.5": {"alpha": 0.5},
    "alpha 0.5" + UNIFORM: {"alpha": 0.5, "dynamic_sampling": False},
    "alpha 0.95": {"alpha": 0.95},
}


@dataclass(frozen=True)
class Plan:
    seeds: int = 3
    start_steps: int = 700
    steps: int = 100
    training_scenes: int = 160
    validation_scenes: int = 48  # for the curves
    test_scenes: int = 300  # for the table, with two captions each


QUICK = Plan(seeds=1, start_steps=4, steps=1, training_scenes=4, validation_scenes=2, test_scenes=4)


def run(out: Path, plan: Plan) -> None:
    scenes = out / "scenes"
    test = world.write_scenes(scenes, "test", plan.test_scenes)
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in (START, *ARMS)}
    arms = {name: Arm(name, []) for name in ARMS}  # pooled here, since each seed has its own start and scenes
    for seed in range(plan.seeds):
        folder = out / f"seed-{seed}"
        s = dataclasses.replace(
            TRAINING,
            seed=seed,
            steps=plan.steps,
            policy=supervised_start(folder / "no-rl", seed, plan.start_steps, world.flawed_caption),
            data=world.write_scenes(scenes, f"train-{seed}", plan.training_scenes),
            val_data=world.write_scenes(scenes, "validation", plan.validation_scenes),
        )
        for name in results:
            arm = folder / name.lower().replace(",", "").replace(" ", "-")
            own = dataclasses.replace(s, out=arm, **ARMS.get(name, {}))
            print(f"Seed {seed}: {name}", flush=True)
            if name != START:
                grpo.train(own, RULE_JUDGES)  # a finished run takes no step, and is refused if its settings changed
                arms[name].runs.append(read_run(arm))
            greedy = dataclasses.replace(own, temperature=0.01)
            scores = _scores(own, test, "scores.json") | {"greedy": _scores(greedy, test, "scores-greedy.json")}
            results[name].append(scores | {"curve": _curve(arm)})
    write_text(out / "summary.json", json.dumps({"format": STUDY_FORMAT, "arms": results}, indent=2) + "\n")
    write_run_comparison(out / "compare", list(arms.values()))
    print("\n" + write_report(out, results, arms))


def _scores(s: grpo.Settings, data: Path, file: str) -> dict[str, Any]:
    """The scores of the model in `s.out`, which are kept beside it."""
    if not (s.out / file).exists():
        s, cluster, examples = dataclasses.replace(s, group_size=2), Cluster(), load_dataset(data).examples
        groups = sample_groups(s, str(s.out / "final"), examples, cluster, Loader(cluster, s.max_pixels))
        write_text(s.out / file, json.dumps(score(list(groups))))
    return read_json(s.out / file)


def score(groups: list[Group]) -> dict[str, Any]:
    """Every query and every sentence against the truth, and each sentence against another scene too."""
    scenes = [world.scene(group.item.example.image.stem) for group in groups]
    captions = [caption for group in groups for caption in group.captions]
    claims = [(i, text) for i, group in enumerate(groups) for c in group.captions for text in split_sentences(c.text)]
    scores = score_groups(groups, Judges(RULE_JUDGES.completeness), alpha=1, max_sub_captions=0)

    def false_share(shift: int) -> float:
        return sum(not scenes[i - shift].supports(text) for i, text in claims) / max(1, len(claims))

    return {
        "completeness": fmean(mean_score(each.answers) for group in scores for each in group),
        "hallucination": false_share(0),
        "hallucination_on_other_scene": false_share(1),
        "sentences": len(claims) / len(captions),
        "tokens": fmean(len(caption.tokens) for caption in captions),
        "example": captions[0].text,
    }


def _curve(arm: Path) -> list[dict[str, float]]:
    """Each validation, with the queries that training had put to the judge by then."""
    steps = read_lines(arm / "metrics.jsonl")
    return [
        {key: line[key] for key in ("step", "completeness", "correctness", "length")}
        | {"queries_asked": sum(step["queries_asked"] for step in steps[: line["step"]])}
        for line in read_lines(arm / "validation.jsonl")
    ]


def main(out: Path = Path("runs/ablation"), quick: bool = False) -> None:
    """Run the paper's reward ablation on drawn scenes.

    Args:
        out: the same command resumes in this folder.
        quick: a few steps of each arm, to try the pipeline. The figures mean nothing.
    """
    plan = QUICK if quick else Plan()
    with user_errors(), study_folder(out, "ablation", vars(plan)):
        run(out, plan)


if __name__ == "__main__":
    tyro.cli(main)
