"""Does `small` learn to write better captions of real photos? Train it, and score unseen photos against COCO.

    python -m studies.photos --data tiny_coco
    python -m studies.photos --data tiny_coco --dev --seeds 0 --out runs/trial -- --alpha 0.5

The judges have no say in CHAIR, in object recall or in what counts as prose. docs/results.md gives the outcome.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpo
from metrics.benchmarks.captions import Caption, Case
from metrics.benchmarks.reading import UNPACK_COCO, read_coco, require_images
from metrics.benchmarks.references import Reference
from metrics.chair import CHAIR, chair
from metrics.commands.comparing import CompareSettings, compare
from metrics.items import Item, count_words
from metrics.results.folder import Result, read_result, write_result
from metrics.results.report import write_thumbnails
from metrics.results.runs import read_config
from rewards import Group, Score, score_groups
from runtime.cluster import Cluster
from runtime.cluster.loader import Loader
from runtime.data import Example
from runtime.data.sentences import gist, sentences_as_written
from runtime.errors import UserError, user_errors
from runtime.files import write_text
from runtime.folders import as_recorded
from runtime.report.tables import Table
from runtime.seeds import derive_seed, random_stream
from studies.captioning import sample_groups
from studies.coco_queries import label_examples, training_lines
from studies.folders import study_folder
from studies.training_flags import read_study, with_flags

_TOKENS = 192  # for a scored caption, whatever the limit was in training
_SHOWN = 10  # photos whose captions are written out
_FIXED = "out seed data val_data image_root epochs steps preset check plan processes shuffle_rewards"
# What makes `small` the recipe of the first release, which has the paper's form of reward.
_PAPERS = "prompt queries_per_image sub_captions max_sub_captions error_cost beta"
FIRST_RELEASE: dict[str, Any] = {"max_new_tokens": 64, "alpha": 0.7, "weights": {}, "judge_threshold": 0.5}
FIRST_RELEASE |= {name: getattr(grpo.Settings, name) for name in _PAPERS.split()}


@dataclass(frozen=True)
class Study:
    """Train on real photos, with a control, and score captions of unseen ones. Any flags of grpo.py go after --."""

    data: Path  # COCO's folder, with annotations/, train2017/ and val2017/
    out: Path = Path("runs/photos")  # the same command resumes in it
    epochs: int = 2  # passes over the training photos
    dev: bool = False  # for tuning: score every fourth training photo, train on the rest, and run only the seeds
    seeds: tuple[int, ...] = (0, 1, 2)  # a run for each; the control and the first release's recipe take the first

    def __post_init__(self) -> None:
        if not self.seeds:
            raise UserError("--seeds needs at least one number")


def run(study: Study, preset: grpo.Settings) -> None:
    with study_folder(study.out, "photos", {}):  # each of its runs guards its own experiment
        _run(study, preset)


def _run(study: Study, preset: grpo.Settings) -> None:
    out = study.out / "dev" if study.dev else study.out
    labelled = [(example, reference) for example, reference in _read(study.data, "train2017") if example.queries]
    held_out = labelled[3::4] if study.dev else _read(study.data, "val2017")
    if not held_out:
        raise UserError(f"{study.data} has too few labelled photos to hold one out; --dev needs four")
    training = [each for i, (each, _) in enumerate(labelled) if not study.dev or i % 4 != 3]
    write_text(out / "train.jsonl", training_lines(out / "train.jsonl", training))

    s = dataclasses.replace(preset, data=out / "train.jsonl", epochs=study.epochs, seed=study.seeds[0])
    arms: dict[str, Any] = {f"rewarded-{seed}" if seed else "rewarded": {"seed": seed} for seed in study.seeds}
    if not study.dev:
        arms |= {"shuffled": {"shuffle_rewards": True}, "first-release": FIRST_RELEASE}
    # Each model and its prompt, by the folder of its scores, which goes if its run does.
    models = {out / "base" / "greedy": (s.policy, s.prompt)}
    if s.prompt != grpo.Settings.prompt:  # or a gain might only make up for a worse prompt
        models[out / "base-paper-prompt" / "greedy"] = (s.policy, grpo.Settings.prompt)
    scores = {name: out / name / f"greedy-{study.epochs}-epochs" for name in arms}
    for name, changes in arms.items():
        grpo.train(dataclasses.replace(s, out=out / name, **changes))
        models[scores[name]] = (str(out / name / "final"), read_config(out / name)["settings"]["prompt"])

    score(s, models, [each for each, _ in held_out], [each for _, each in held_out])
    # Two of the models have another prompt on purpose.
    compare(CompareSettings(tuple(models), out / f"{_TOKENS}-tokens", allow_mismatch=True), [CHAIR])
    rewarded = list(scores.values())[: len(set(study.seeds))]
    if not study.dev:
        compare(CompareSettings((scores["shuffled"], *rewarded), out / f"{_TOKENS}-tokens-against-control"), [CHAIR])
    write_text(out / "captions.md", _drawn_captions(out / "base" / "greedy", rewarded[0]).markdown())
    print(f"Captions before and after: {out / 'captions.md'}")


def score(
    s: grpo.Settings, models: dict[Path, tuple[str, str]], examples: list[Example], references: list[Reference]
) -> None:
    """Score each model's likeliest caption, as `eval.py caption` would write it."""
    cluster = Cluster()
    judging = dataclasses.replace(s, beta=0, watch_judges=True)  # both judges, and no reference
    _, judges = grpo.load_models(judging, cluster)
    loader = Loader(cluster, s.max_pixels)
    setup = as_recorded(s.experiment() | {"seed": 0, "max_new_tokens": _TOKENS, "judge_threshold": s.threshold})
    data = f"{derive_seed(*(f'{each.name}{each.queries}' for each in examples)):x}"
    for folder, (model, prompt) in models.items():
        done = read_result(folder, [CHAIR]) if (folder / "summary.json").exists() else None
        if done and (done.judge, done.data, done.revisions_behind) == (setup, data, 0):
            continue
        decoding = dataclasses.replace(s, prompt=prompt, max_new_tokens=_TOKENS)
        items = []
        for group in sample_groups(decoding, model, examples, cluster, loader, greedy=True):
            ((reward,),) = score_groups([group], judges, **s.reward_rules)
            items.append(_measured(group, references[group.item.index], reward))
        captioning = {"prompt": prompt, "max_pixels": s.max_pixels, "max_new_tokens": _TOKENS, "temperature": 0.0}
        result = Result(folder, CHAIR, folder.parent.name, setup, data, items, {}, captioning=captioning)
        write_thumbnails(result, references, CompareSettings.report_images)
        write_result(result)


def is_prose(text: str, truncated: bool) -> bool:
    """Finished, with two sentences or more, seven words a sentence on average, and no sentence with four commas."""
    sentences = sentences_as_written(text)
    if truncated or len(sentences) < 2 or any(sentence.count(",") >= 4 for sentence in sentences):
        return False
    return count_words(text) >= 7 * len(sentences)


def _measured(group: Group, reference: Reference, reward: Score) -> Item:
    (caption,) = group.captions
    (item,) = chair([Case(Caption("", caption.text, truncated=caption.truncated), reference)])
    sentences = [gist(each) for each in sentences_as_written(caption.text)]
    item.ratios["prose"] = (float(is_prose(caption.text, caption.truncated)), 1)
    item.ratios["repeated_sentences"] = (len(sentences) - len(set(sentences)), len(sentences))
    item.ratios["truncated"] = (float(caption.truncated), 1)
    item.ratios["completeness_reward"] = (reward.completeness or 0, int(bool(group.query_ids)))  # if it has labels
    item.ratios["correctness_reward"] = (reward.correctness or 0, 1)
    return item


def _drawn_captions(before: Path, after: Path) -> Table:
    pairs = list(zip(read_result(before, [CHAIR]).items, read_result(after, [CHAIR]).items, strict=True))
    drawn = [pairs[i] for i in random_stream("shown").permutation(len(pairs))[:_SHOWN]]
    rows = [[old.image, old.caption or "", new.caption or ""] for old, new in drawn]
    return Table("Captions, drawn at random", [["Photo", "Before", "After"], *rows], [])


def _read(coco: Path, split: str) -> list[tuple[Example, Reference]]:
    references = read_coco(coco, split, "instances", "captions")
    require_images(references, if_missing=UNPACK_COCO)
    return list(
        zip(label_examples(references, coco / "annotations" / f"instances_{split}.json"), references, strict=True)
    )


if __name__ == "__main__":
    with user_errors():
        study, flags = read_study(Study)
        run(study, with_flags(grpo.PRESETS["small"], flags, _FIXED, "The photo study sets its own data and runs")[0])
