"""Does `small` learn on real photos? Train it, and a control with shuffled rewards, and score both against COCO.

The judges have no say in CHAIR or in object recall. docs/results.md gives the outcome and its limits.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import tyro

import grpo
from judges import PROMPTS, Judges
from metrics.chair import chair
from metrics.commands import compare
from metrics.evaluation import require_images
from metrics.items import Item
from metrics.report import write_thumbnails
from metrics.results import Result, write_result
from metrics.settings import CompareSettings
from rewards import Group, score_groups
from runtime.benchmarks import read_benchmarks
from runtime.captions import Caption, Case
from runtime.cluster import Cluster
from runtime.data import Example
from runtime.errors import user_errors
from runtime.loader import Loader
from runtime.models import ModelSpec
from runtime.references import Reference
from studies.captioning import sample_groups
from studies.coco_queries import label_examples, write_examples

_SAMPLES = 4
_LONGER = 3  # times the limit of training: a gain there may only be objects that are named earlier


@dataclass(frozen=True)
class Study:
    """Train on real photos, with a control, and score captions of unseen ones."""

    coco: Path  # a folder with annotations/, train2017/ and val2017/
    out: Path = Path("runs/photos")  # the same command resumes in it
    epochs: int = 2  # passes over the training photos
    dev: bool = False  # for tuning: score every fourth training photo, train on the rest, and run no control


def run(study: Study, preset: grpo.Settings) -> None:
    references = [each for each in _read(study.coco, "train2017") if each.objects]
    training = label_examples(references)
    if study.dev:
        references, held_out = references[3::4], training[3::4]
        del training[3::4]
    else:
        references = _read(study.coco, "val2017")
        held_out = label_examples(references)
    write_examples(study.out / "train.jsonl", training)

    s = dataclasses.replace(preset, data=study.out / "train.jsonl", epochs=study.epochs)
    models = {"base": s.policy}
    for name in ["rewarded"] if study.dev else ["rewarded", "shuffled"]:
        grpo.train(dataclasses.replace(s, out=study.out / name, shuffle_rewards=name == "shuffled"))
        models[name] = str(study.out / name / "final")
    score(s, models, held_out, references, study.out / f"scores-{study.epochs}-epochs")


def score(
    s: grpo.Settings, models: dict[str, str], examples: list[Example], references: list[Reference], out: Path
) -> None:
    """Compare `models` at the token limit of training and at a longer one. Each caption serves both, cut or whole."""
    cluster, limits = Cluster(), (s.max_new_tokens, _LONGER * s.max_new_tokens)
    judges = grpo.load(dataclasses.replace(s, beta=0, watch_judges=True), cluster, None, PROMPTS)[1]
    loader, spec = Loader(cluster, s.max_pixels), ModelSpec(s.policy)
    sampling = dataclasses.replace(s, group_size=_SAMPLES, max_new_tokens=limits[1])
    folders = {limit: out / f"{limit}-tokens" for limit in limits}
    for name, model in models.items():
        if (folders[limits[1]] / name / "summary.json").exists():
            continue
        short, long = [], []
        for group in sample_groups(sampling, model, examples, cluster, loader):
            short += _judged(_cut(group, limits[0], spec), references[group.item.index], judges, s)
            long += _counted(group, references[group.item.index])
        for folder, items in zip(folders.values(), (short, long), strict=True):
            result = Result(folder / name, "chair", name, {}, "", items, {})
            write_thumbnails(result, references, CompareSettings.report_images)
            write_result(result)
    for limit, folder in folders.items():
        print(f"\nWith a limit of {limit} tokens")
        compare(CompareSettings(tuple(folder / name for name in models), folder))


def _read(coco: Path, split: str) -> list[Reference]:
    files = [coco / "annotations" / f"{kind}_{split}.json" for kind in ("instances", "captions")]
    references = read_benchmarks(files, coco, image_root=coco / split)[0]
    require_images(references)
    return references


def _cut(group: Group, limit: int, spec: ModelSpec) -> Group:
    captions = [
        dataclasses.replace(each, tokens=each.tokens[:limit], text=spec.decode(each.tokens[:limit]), truncated=True)
        if len(each.tokens) > limit
        else each
        for each in group.captions
    ]
    return dataclasses.replace(group, captions=captions)


def _counted(group: Group, reference: Reference) -> list[Item]:
    """CHAIR, recall, length and truncation, which need no model."""
    captions = [Caption("", each.text, str(i), truncated=each.truncated) for i, each in enumerate(group.captions)]
    items = chair([Case(caption, reference) for caption in captions])
    for item in items:
        item.ratios["truncated"] = (float(bool(item.truncated)), 1)
    return items


def _judged(group: Group, reference: Reference, judges: Judges, s: grpo.Settings) -> list[Item]:
    """The same, with both rewards. A photo with no label has no completeness."""
    items = _counted(group, reference)
    for item, each in zip(items, score_groups([group], judges, s.alpha, s.max_sub_captions)[0], strict=True):
        item.ratios["completeness_reward"] = (each.completeness or 0, int(bool(group.query_ids)))
        item.ratios["correctness_reward"] = (each.correctness or 0, 1)
    return items


if __name__ == "__main__":
    with user_errors():
        run(tyro.cli(Study), grpo.PRESETS["small"])
