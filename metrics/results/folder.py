"""A result folder: summary.json, items.jsonl, and small copies of the images that the report shows."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from metrics.items import Item
from metrics.metric import Derived, Metric
from metrics.results.intervals import OVERALL, denominator, estimate
from runtime.chat.journal import read_journal
from runtime.data.repeats import repeats_itself
from runtime.errors import UserError
from runtime.files import read_json, read_lines, write_lines, write_text
from runtime.folders import locked, read_record
from runtime.manifest import MANIFEST, Manifest
from runtime.report.tables import Table

RESULT_FORMAT = 1

_RECORDS = {  # what a folder with each of these holds
    "config.json": "a training run or a model",
    "study.json": "a study",
    "summary.json": "a result",
    "compare.json": "a comparison",
}
_THUMBNAILS = f"pictures/{'[0-9a-f]' * 16}.jpg"


@dataclass(frozen=True)
class Result:
    folder: Path
    metric: Metric
    name: str  # of the captioner
    judge: dict[str, Any]  # every setting that bears on the scores
    data: str  # a digest of the ground truth
    items: list[Item]
    left_out: dict[str, int]  # by reason
    revisions_behind: int = 0  # of its metric's rules, if older code wrote it
    captioning: dict[str, Any] = field(default_factory=dict)  # how the captions were written, if their file says
    scoring: dict[str, str] = field(default_factory=dict)  # each data set's rule, where the metric has several
    run: dict[str, Any] = field(default_factory=dict)  # how the captioner was trained, if its captions say

    def thumbnail(self, item: Item) -> Path:
        return self.folder / "pictures" / f"{_image_key(item)}.jpg"


def result_folder(out: Path, command: str) -> AbstractContextManager[Manifest]:
    """Keep other commands out, and refuse a folder in which this one would replace what it didn't write."""
    return _reserved(out, "summary.json", ["items.jsonl", _THUMBNAILS], command=command)


@contextmanager
def comparison_folder(out: Path, record: dict[str, Any], tables: Sequence[Table]) -> Iterator[Path]:
    """Replace the comparison in `out`, and print its tables. The caller adds the report, in the scratch folder."""
    with (
        _reserved(out, "compare.json", ["compare.md", "curves.png"]) as manifest,
        manifest.filling(out, last="compare.json") as scratch,
    ):
        record = {"format": RESULT_FORMAT} | record
        write_text(scratch / "compare.json", json.dumps(record, indent=2, default=vars) + "\n")
        write_text(scratch / "compare.md", "\n".join(each.markdown() for each in tables))
        yield scratch
    print("\n\n".join(each.text() for each in tables))
    print(f"Markdown: {out / 'compare.md'}\nReport: {out / 'report.html'}")


@contextmanager
def _reserved(out: Path, record: str, patterns: list[str], **kind: str) -> Iterator[Manifest]:
    with locked(out / ".lock", out):
        for name, held in _RECORDS.items():
            if name != record and (out / name).exists():
                raise UserError(f"{out} holds {held}; give --out a folder of its own")
        manifest = Manifest(out / MANIFEST)
        files = [path for pattern in (record, "report.html", *patterns) for path in out.glob(pattern)]
        if read_record(out / record, format=RESULT_FORMAT, **kind) or any(read_journal(out / "replies.jsonl")):
            manifest.adopt(files)
        manifest.refuse_foreign(files)
        manifest.record({})  # only a stored result has none
        yield manifest


def shown_images(items: Sequence[Item], most: int) -> list[Item]:
    """One item for each image of a report. The choice is by a hash, so that results on the same data agree on it."""
    firsts = {_image_key(item): item for item in reversed(items)}
    return [firsts[key] for key in sorted(firsts)[:most]]


def summarise_items(items: Sequence[Item], derived: Mapping[str, Derived]) -> dict[str, dict[str, Any]]:
    """For each data set and for `OVERALL`: the scores under plain keys, their intervals, and what they rest on."""
    summaries: dict[str, dict[str, Any]] = {}
    repeating = {text: repeats_itself(text) for text in {item.caption for item in items} if text}
    for dataset, scores in estimate(items, derived).items():
        own = [item for item in items if dataset in (item.dataset, OVERALL)]
        reasons = Counter(problem for item in own for problem in item.unparsed)
        cut = [item.truncated for item in own if item.truncated is not None]
        repeats = [repeating.get(item.caption, False) for item in own if item.caption is not None]
        summaries[dataset] = {name: each.value for name, each in scores.items()} | {
            "intervals": {name: each.interval for name, each in scores.items()},
            "counts": {name: round(sum(denominator(item, name, derived) for item in own)) for name in scores},
            "scored_images": {name: each.images for name, each in scores.items()},
            "images": len({(item.dataset, item.image) for item in own}),
            "items": len(own),
            "empty_captions": sum(item.caption == "" for item in own),
            "truncated_captions": sum(cut) if cut else None,
            "repeating": fmean(repeats) if repeats else None,
            "replies": sum(item.replies for item in own),
            "unparsed": reasons.total(),
            "unparsed_reasons": dict(reasons.most_common(10)),
        }
    return summaries


def write_result(result: Result) -> None:
    datasets = summarise_items(result.items, result.metric.derived)
    head = {"format": RESULT_FORMAT, "command": result.metric.name, "name": result.name}
    tail = {"left_out": result.left_out, "judge": result.judge, "data": result.data, "revision": result.metric.revision}
    tail |= {"captioning": result.captioning, "scoring": result.scoring, "run": result.run}
    summary = head | datasets.pop(OVERALL) | tail | {"datasets": datasets}
    (result.folder / "summary.json").unlink(missing_ok=True)  # so that it never stands beside another run's items
    write_lines(result.folder / "items.jsonl", [vars(item) for item in result.items])
    write_text(result.folder / "summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")


def read_result(path: Path, metrics: Sequence[Metric]) -> Result:
    """`path` is the folder or its summary.json. A result of none of the `metrics` has no derived score, cut or plot."""
    folder = path.parent if path.name == "summary.json" else path
    if not (folder / "summary.json").is_file():
        raise UserError(f"{path} holds no summary.json; name the --out folder of an evaluation that has finished")
    summary, lines = read_json(folder / "summary.json"), read_lines(folder / "items.jsonl")
    try:
        if summary["format"] != RESULT_FORMAT:
            raise ValueError(f"its format is {summary['format']!r}, not {RESULT_FORMAT}")
        if len(lines) != summary["items"] or not lines:
            raise ValueError(f"items.jsonl has {len(lines)} of {summary['items']} lines")
        items = [Item(**line) for line in lines]
        for item in items:
            item.ratios.update({name: (float(top), float(bottom)) for name, (top, bottom) in item.ratios.items()})
        command, name = str(summary["command"]), str(summary["name"])
        metric = {each.name: each for each in metrics}.get(command, Metric(command))
        judge, left_out = dict(summary["judge"]), dict(summary["left_out"])
        behind = metric.revision - summary.get("revision", 0)
        captioning, scoring = dict(summary.get("captioning", {})), dict(summary.get("scoring", {}))
        run = dict(summary.get("run", {}))
        return Result(folder, metric, name, judge, summary["data"], items, left_out, behind, captioning, scoring, run)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder}: can't read this result ({error}); run its evaluation again") from None


def _image_key(item: Item) -> str:
    return hashlib.sha256(json.dumps([item.dataset, item.image]).encode()).hexdigest()[:16]
