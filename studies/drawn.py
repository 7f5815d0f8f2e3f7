"""Train in the drawn world with any flags of grpo.py, and compare the runs with the folder's earlier ones.

    python -m studies.drawn --seeds 0 1
    python -m studies.drawn --seeds 0 1 -- --beta 0

All runs in a folder share one supervised start and one set of scenes. The judges are rules, so their scores are exact.
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import grpo
from metrics.results.run_report import write_run_comparison
from metrics.results.runs import Arm, pool_seeds, read_run
from runtime.errors import UserError, user_errors
from runtime.settings import Checked
from studies import world
from studies.folders import study_folder
from studies.rule_judges import RULE_JUDGES
from studies.start import supervised_start
from studies.training_flags import read_study, with_flags

TRAINING = grpo.Settings(
    engine="transformers",
    precision="fp32",
    freeze_vision=True,
    max_pixels=world.SIZE**2,
    max_new_tokens=64,  # enough for a sentence on each of the nine cells
    # The paper's start, with a judge that never errs on the image, puts every contribution at the floor of 0.1.
    # Starting at 1 with ten times the λ draws the same queries.
    sampler_start="uniform",
    variance_weight=10,
    steps=30,
    images_per_step=16,
    images_per_update=16,
    lr=3e-4,
    val_every=10,
    save_every=50,
)
_BASELINE = "baseline"
# The study sets the first of these, and the rest would do nothing in it.
_FIXED = """out seed policy data val_data image_root preset check plan processes completeness_judge completeness_style
    soft_completeness correctness_judge correctness_style judge_threshold judge_prompts judge_context"""


@dataclass(frozen=True)
class Study(Checked):
    """Train in the drawn world, and compare all of the folder's runs. Any flags of grpo.py go after --."""

    out: Path = Path("runs/drawn")  # gets the start, the scenes, runs/NAME/seed-N and compare/; a command resumes in it
    seeds: tuple[int, ...] = (0, 1)  # a run for each
    name: str | None = None  # of the arm and its folder, by default from the flags; give one after you change the code
    baseline: str | None = None  # the arm that the others are compared with; by default the one with no flags
    start_steps: int = 700  # of supervised training for the shared start
    training_scenes: int = 160
    validation_scenes: int = 48
    easy_queries: int = 0  # added to each training scene's 12 or so; any caption answers them, so they teach nothing

    def __post_init__(self) -> None:
        self._at_least(1, "start_steps", "training_scenes", "validation_scenes")
        self._at_least(0, "easy_queries")
        if not self.seeds:
            raise UserError("--seeds needs at least one number")
        if self.name is not None and not re.fullmatch(r"\w[\w.=+-]*", self.name):
            raise UserError(f"--name {self.name!r} has to be a plain name for a folder, such as longer-captions")


def run(study: Study, flags: list[str]) -> None:
    scenes = study.out / "scenes"
    shared = dataclasses.replace(TRAINING, policy=str(study.out / "start" / "final"), data=scenes / "train.jsonl")
    s, chosen = with_flags(shared, flags, _FIXED, "The drawn world has its own start, scenes, judges and process")
    if "epochs" in chosen and "steps" not in chosen:
        s = dataclasses.replace(s, steps=None)
    changed = {name: value for name, value in sorted(vars(s).items()) if value != getattr(shared, name)}
    name = study.name or "-".join(re.findall(r"(?:[\w.]|-(?=\d))+", str(changed)))[:200] or _BASELINE
    names = {name} | _finished_arms(study.out)
    if study.baseline and study.baseline not in names:
        raise UserError(f"--baseline {study.baseline} is no arm of {study.out}, which has {', '.join(sorted(names))}")

    sizes = {name: value for name, value in vars(study).items() if name not in ("out", "seeds", "name", "baseline")}
    with study_folder(study.out, "drawn", sizes):  # each run has its own lock, so arms can train side by side
        supervised_start(study.out / "start", 0, study.start_steps, world.flawed_caption)
        world.write_scenes(scenes, "train", study.training_scenes, study.easy_queries)
        s = dataclasses.replace(s, val_data=world.write_scenes(scenes, "validation", study.validation_scenes))
    for seed in study.seeds:
        print(f"{name}, seed {seed}", flush=True)
        grpo.train(dataclasses.replace(s, seed=seed, out=study.out / "runs" / name / f"seed-{seed}"), RULE_JUDGES)

    arms = []
    names |= _finished_arms(study.out)  # another may have trained alongside
    for name in sorted(names, key=lambda name: (name != (study.baseline or _BASELINE), len(name), name)):
        finals = sorted((study.out / "runs" / name).glob("seed-*/final"))
        pools = pool_seeds([read_run(final.parent) for final in finals])
        # Seeds that were given one name but other flags stay apart.
        arms += [Arm(name if len(pools) == 1 else f"{name}: {pool.name}", pool.runs) for pool in pools]
    print()
    write_run_comparison(study.out / "compare", arms)


def _finished_arms(out: Path) -> set[str]:
    return {final.parents[1].name for final in out.glob("runs/*/seed-*/final")}


def main() -> None:
    with user_errors():
        run(*read_study(Study))


if __name__ == "__main__":
    main()
