"""The paper's reward ablation (Table 5), in a drawn world where the truth is exact and the judges are rules.

Each seed has its own supervised start and training scenes. Each arm is one call of `grpo.train`, and is scored on
scenes that nothing was trained on. docs/results.md gives the outcome.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import grpo
from metrics.results.compare import as_cell
from metrics.results.intervals import over_seeds
from metrics.results.run_report import write_run_comparison
from metrics.results.runs import Arm, read_run
from rewards import Group, answer_queries, mean_score
from runtime.cluster import Cluster
from runtime.cluster.loader import Loader
from runtime.data import load_dataset
from runtime.data.sentences import split_sentences
from runtime.errors import user_errors
from runtime.files import read_json, write_bytes, write_json, write_text
from runtime.report.plots import as_png, new_figure
from runtime.report.tables import Table
from runtime.settings import cli
from studies import world
from studies.captioning import sample_groups
from studies.drawn import TRAINING
from studies.folders import STUDY_FORMAT, study_folder
from studies.rule_judges import RULE_JUDGES, RuleCompletenessJudge
from studies.start import supervised_start

START, UNIFORM = "no RL", ", no dynamic sampling"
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
            results[name].append(scores)
    write_json(out / "summary.json", {"format": STUDY_FORMAT, "arms": results})
    write_run_comparison(out / "compare", list(arms.values()))
    _report(out, results)


def _scores(s: grpo.Settings, data: Path, file: str) -> dict[str, Any]:
    """The scores of the model in `s.out`, which are kept beside it."""
    if not (s.out / file).exists():
        s, cluster, examples = dataclasses.replace(s, group_size=2), Cluster(), load_dataset(data).examples
        groups = sample_groups(
            s, str(s.out / "final"), examples, cluster, Loader(cluster, s.max_pixels), s.group_size, s.temperature
        )
        write_json(s.out / file, score(list(groups)))
    return read_json(s.out / file)


def score(groups: list[Group]) -> dict[str, Any]:
    """Every query and every sentence against the truth, and each sentence against another scene too."""
    scenes = [world.scene(group.item.example.image.stem) for group in groups]
    captions = [caption for group in groups for caption in group.captions]
    claims = [(i, text) for i, group in enumerate(groups) for c in group.captions for text in split_sentences(c.text)]
    answers = answer_queries(groups, RuleCompletenessJudge(), "sentences")

    def false_share(shift: int) -> float:
        return sum(not scenes[i - shift].supports(text) for i, text in claims) / max(1, len(claims))

    return {
        "completeness": fmean(map(mean_score, answers.values())),
        "hallucination": false_share(0),
        "hallucination_on_other_scene": false_share(1),
        "sentences": len(claims) / len(captions),
        "tokens": fmean(len(caption.tokens) for caption in captions),
        "example": captions[0].text,
    }


def _report(out: Path, results: dict[str, list[dict[str, Any]]]) -> None:
    """What `compare` can't know: the scores on the test scenes, as results.md and ablation.png."""
    by_seed = {name: np.array(list(map(_measures, seeds))) for name, seeds in results.items()}  # [seeds, measures]
    rows = [
        ["arm", "completeness", "hallucination", "greedy comp.", "greedy hall.", "other scene", "sentences", "false"]
    ]
    for name, own in by_seed.items():
        rows.append([name, *(f"{mean:.2f}" for mean in own.mean(axis=0))])
        for label, other in (("the start", START), ("uniform", name + UNIFORM)):
            if other != name and other in by_seed:
                rows.append([f"  − {label}", *(as_cell(over_seeds(x), sign="+") for x in (own - by_seed[other]).T)])
    note = "In %, but for a caption's sentences and its false ones. Differences are paired by seed, with 95% intervals."
    table = Table(
        "Unseen scenes", rows, [note, "Other scene: the hallucination if captions are held to a wrong scene."]
    )

    figure = new_figure(7, 4)
    axes = figure.add_subplot(xlabel="completeness, %", ylabel="false sentences, %", title="A dot for each seed")
    for name, own in by_seed.items():
        axes.plot(own[:, 0], own[:, 1], "o", label=name)
    figure.legend(loc="outside right upper", frameon=False)
    write_bytes(out / "ablation.png", as_png(figure))
    write_text(out / "results.md", table.markdown())
    print(f"\n{table.text()}\nPlot: {out / 'ablation.png'}")


def _measures(scores: dict[str, Any]) -> list[float]:
    shares = [each[key] for each in (scores, scores["greedy"]) for key in ("completeness", "hallucination")]
    percentages = [100 * share for share in (*shares, scores["hallucination_on_other_scene"])]
    return [*percentages, scores["sentences"], scores["sentences"] * scores["hallucination"]]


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
    cli(main)
