"""Train `small` with both rewards, with each alone and with a control, and score captions of unseen photos.

    python -m studies.photos --data coco --train train --test test --photos 0 200 -- --epochs 1
    python -m studies.photos --data coco --train train --test dev --arms base dual --seeds 0 -- --alpha 0.5

docs/results.md gives the outcome.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import grpo
from metrics.audit import label_queries
from metrics.benchmarks.reading import UNPACK_COCO, read_coco, require_images
from metrics.benchmarks.references import Reference
from metrics.results.folder import Result, read_result, write_result
from metrics.results.report import write_thumbnails
from metrics.results.runs import training_of
from runtime.cluster import Cluster
from runtime.cluster.loader import Loader
from runtime.cluster.placement import default_precision
from runtime.data import Example
from runtime.errors import UserError, user_errors
from runtime.files import write_text
from runtime.folders import as_recorded, refuse_changes
from runtime.run.record import begun_config
from runtime.seeds import derive_seed, random_stream
from studies.captioning import sample_groups
from studies.coco_queries import training_lines
from studies.folders import study_folder
from studies.photos.measures import OBJECTS, PERSON, measure
from studies.photos.report import COOLER_BASE, Results, write_report
from studies.training_flags import read_study, with_flags

# The arms differ in nothing else. The first two have a run for each seed, and the others one for the first.
ARMS: dict[str, dict[str, Any]] = {
    "dual": {},
    "completeness": {"alpha": 1.0},
    "correctness": {"alpha": 0.0},
    "shuffled": {"shuffle_rewards": True},
}
Arm = Literal["base", "dual", "completeness", "correctness", "shuffled"]

_TOKENS = 192  # for a scored caption, whatever the limit was in training
_FIXED = "out seed data val_data image_root preset check plan processes shuffle_rewards"


@dataclass(frozen=True)
class Study:
    """Train on real photos, and score captions of unseen ones. Any flags of grpo.py go after --."""

    data: Path  # COCO's folder, with annotations/instances_SPLIT.json and SPLIT/ for each split
    train: str = "train2017"  # a split of that folder; or else train, dev or test, our lists of photos in its val2017
    test: str = "val2017"  # the split to score, likewise
    dev: bool = False  # for tuning without a split for it: score every fourth training photo, and train on the rest
    photos: tuple[int, int] | None = None  # train on this stretch of the shuffled training photos, such as 50 100
    arms: tuple[Arm, ...] = ("base", "dual", "completeness", "correctness", "shuffled")  # others can run alongside
    seeds: tuple[int, ...] = (0, 1, 2)  # of dual and completeness; the other arms take the first
    out: Path = Path("runs/photos")  # the same command resumes in it

    def __post_init__(self) -> None:
        if not self.seeds:
            raise UserError("--seeds needs at least one number")
        if self.train == self.test and not self.dev:
            raise UserError(f"--train and --test are both {self.train}, so no photo would be held out")


def run(study: Study, preset: grpo.Settings) -> None:
    out = study.out / "dev" if study.dev else study.out
    training, held_out = _photos(study)
    s = dataclasses.replace(preset, data=out / "queries.jsonl", precision=preset.precision or default_precision())
    with study_folder(study.out, "photos", {}):  # each run has its own lock, so arms can train side by side
        queries = training_lines(out / "queries.jsonl", training)
        _refuse_other_recipes(out, s, queries)
        write_text(out / "queries.jsonl", queries)

    scores = "scores" if study.dev else f"scores-{study.test}"
    if "base" in study.arms:
        for decoding, temperature in {"greedy": 0.0, "sampled": 1.0, "cooler": 0.7}.items():
            _score(s, s.policy, held_out, temperature, out / "base" / scores / decoding)
    for seed in study.seeds:
        for arm in study.arms:
            if arm in ("dual", "completeness") or (arm in ARMS and seed == study.seeds[0]):
                folder = out / f"{arm}-{seed}"
                grpo.train(dataclasses.replace(s, out=folder, seed=seed, **ARMS[arm]))
                for decoding, temperature in {"greedy": 0.0, "sampled": 1.0}.items():
                    _score(s, str(folder / "final"), held_out, temperature, folder / scores / decoding)

    greedy, sampled, cooler = (_results(out, f"{scores}/{each}") for each in ("greedy", "sampled", "cooler"))
    write_report(out / scores, greedy, sampled | ({COOLER_BASE: cooler["base"]} if cooler else {}))


def _refuse_other_recipes(out: Path, s: grpo.Settings, queries: str) -> None:
    """The report pools all of a folder's runs, so they may differ only in their arm and their seed."""
    stored = out / "queries.jsonl"
    has_other_photos = stored.exists() and stored.read_text("utf-8") != queries
    for arm, changes in ARMS.items():
        recipe = s.experiment() | {"epochs": s.epochs, "steps": s.steps} | changes
        del recipe["seed"]
        for folder in out.glob(f"{arm}-*"):
            if not (config := begun_config(folder)):
                continue
            refuse_changes(folder, config["settings"], as_recorded(recipe))
            if has_other_photos:
                raise UserError(
                    f"{folder} trained on other photos; restore --data, --train and --photos, or use another --out"
                )


def _photos(study: Study) -> tuple[list[Example], list[Reference]]:
    """The training photos with their queries, and the held-out ones with their labels."""
    references = [
        dataclasses.replace(each, objects=_objects(each) - {PERSON}) for each in _read(study.data, study.train)
    ]
    references = [each for each in references if each.objects]
    held_out = references[3::4] if study.dev else _read(study.data, study.test)
    scored = {each.path.resolve() for each in held_out}  # our lists overlap val2017
    references = [each for each in references if each.path.resolve() not in scored]
    classes = {name for each in references for name in _objects(each)}
    training = []
    for each in references:
        if len(classes - _objects(each)) < 3:
            raise UserError(f"{each.name} lacks under three of the other training photos' classes; give more photos")
        training.append(Example(each.name, each.path, label_queries(each.path.name, _objects(each), classes)))
    if study.photos:
        training = [training[i] for i in random_stream("photos").permutation(len(training))[slice(*study.photos)]]
    if not (training and held_out):
        raise UserError(f"{study.data} has {len(held_out)} photos to score, and {len(training)} others to train on")
    return training, held_out


def _objects(reference: Reference) -> set[str]:
    return reference.objects or set()


def _read(coco: Path, split: str) -> list[Reference]:
    """A split's photos with their labels, in the order of their names."""
    listed = Path(__file__).parent / "ids" / f"{split}.txt"
    source = "val2017" if listed.exists() and not (coco / split).exists() else split
    references = sorted(read_coco(coco, source, "instances"), key=lambda each: each.path.name)
    if source != split:
        names = {f"{int(each):012}.jpg" for each in listed.read_text().split()}
        references = [each for each in references if each.path.name in names]
    return require_images(references, if_missing=UNPACK_COCO)


def _score(s: grpo.Settings, model: str, references: list[Reference], temperature: float, folder: Path) -> None:
    """Score one caption of each photo, unless the `folder` has that result."""
    captioning = {"prompt": s.prompt, "max_pixels": s.max_pixels, "max_new_tokens": _TOKENS, "temperature": temperature}
    captioning["precision"] = s.precision
    data = f"{derive_seed(*(f'{each.name}{sorted(_objects(each))}' for each in references)):x}"
    name = model if model == s.policy else Path(model).parent.name
    result = Result(folder, OBJECTS, name, {}, data, [], {}, captioning=captioning, run=training_of(model))
    if (folder / "summary.json").exists() and dataclasses.replace(read_result(folder, [OBJECTS]), items=[]) == result:
        return
    decoding = dataclasses.replace(s, max_new_tokens=_TOKENS)
    examples, cluster = [Example(each.name, each.path, ()) for each in references], Cluster()
    for group in sample_groups(decoding, model, examples, cluster, Loader(cluster, s.max_pixels, 64), 1, temperature):
        (caption,) = group.captions
        result.items.append(measure(caption.text, caption.truncated, references[group.item.index]))
    write_thumbnails(result, references, 50)
    write_result(result)


def _results(out: Path, within: str) -> Results:
    """All that the folder has, whichever command made them."""
    results: Results = {}
    for pattern in ("base", *(f"{arm}-*" for arm in ARMS)):
        for summary in sorted(out.glob(f"{pattern}/{within}/summary.json")):
            results.setdefault(pattern.removesuffix("-*"), []).append(read_result(summary, [OBJECTS]))
    return results


if __name__ == "__main__":
    with user_errors():
        study, flags = read_study(Study)
        run(study, with_flags(grpo.PRESETS["small"], flags, _FIXED, "The photo study sets its own data and runs")[0])
