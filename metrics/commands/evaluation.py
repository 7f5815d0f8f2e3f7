"""What every scoring command does around its metric: read and match, lend it the models, then save and show."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from metrics.benchmarks.captions import Case, captioning_of, match_captions, read_captions, run_of_captions
from metrics.benchmarks.exported import EXPORTED
from metrics.benchmarks.reading import read_benchmarks, require_images
from metrics.benchmarks.references import Reference, Wanted
from metrics.commands.settings import LARGE_JUDGE, DataSettings, ResultSettings, ScoreSettings
from metrics.items import LENGTH, Item
from metrics.metric import Metric
from metrics.results.compare import comparison, refuse_shortfalls, table
from metrics.results.folder import Result, result_folder, write_result
from metrics.results.report import write_evaluation_report, write_thumbnails
from runtime.chat import ChatSettings
from runtime.chat.models import ChatModels
from runtime.errors import UserError
from runtime.gpus import require_gpu
from runtime.identity import with_digests
from runtime.manifest import Manifest

_OUTPUTS = ("summary.json", "items.jsonl", "report.html", "pictures", "replies.jsonl", ".unpacked")


@dataclass
class Evaluation:
    """A metric's `run` takes its cases and models from this, and hands it the items."""

    metric: Metric
    settings: ResultSettings
    manifest: Manifest
    models: ChatModels
    references: list[Reference]
    left_out: Counter[str]  # by reason
    name: str | None  # of the result
    captioning: dict[str, Any] = field(default_factory=dict)  # as in `Result`
    scoring: dict[str, str] = field(default_factory=dict)
    trained: dict[str, Any] = field(default_factory=dict)  # its `run`

    def cases(self, needs: str = "", has: Callable[[Reference], object] = bool, pixels: bool = False) -> list[Case]:
        """The captions whose image `has` what the metric `needs`. Every data set must have some."""
        s = self.settings
        assert isinstance(s, ScoreSettings)
        bad_rows: list[str] | None = [] if s.skip_bad_rows else None
        captions = read_captions(s.captions, bad_rows)
        self.name = s.name or captions[0].model or s.captions[0].stem
        # A caption may be of an image that went with a bad row.
        skip_unmatched = s.skip_unmatched or bool(self.left_out["bad rows"])
        cases, skipped = match_captions(captions, self.references, skip_unmatched, bad_rows)
        usable = [case for case in cases if has(case.reference)]
        for dataset in dict.fromkeys(each.dataset for each in self.references):
            if not any(has(each) for each in self.references if each.dataset == dataset):
                hint = f"{EXPORTED} don't count" if self.left_out[EXPORTED] else "see docs/evaluation.md"
                raise UserError(f"{dataset} has no {needs}, which `{self.metric.name}` needs; {hint}")
            if not any(case.reference.dataset == dataset for case in usable):
                raise UserError(f"None of the captions is for {dataset}; caption it too, or take it out of --data")
        self.left_out["bad rows of captions"] = len(bad_rows or [])
        self.left_out["captions of unknown images"] = skipped
        self.left_out["images with no caption"] = len(self.references) - len({case.reference for case in cases})
        self.left_out[f"captions whose image has no {needs}"] = len(cases) - len(usable)
        if pixels:
            readable = set(self.readable([case.reference for case in usable]))
            usable = [case for case in usable if case.reference in readable]
        self.captioning = captioning_of([case.caption for case in usable])
        self.trained = run_of_captions(captions)
        return usable

    def readable(self, references: list[Reference]) -> list[Reference]:
        good = readable_images(references, self.settings)
        self.left_out["unreadable images"] = len(set(references)) - len(good)
        return good

    def finish(self, items: list[Item], prompts: Any = None, **judge: Any) -> None:
        """Write the result and print its table. `prompts` and `judge` are all that bears on the scores."""
        s = self.settings
        require_scores(items)
        if prompts:  # a model was asked
            assert isinstance(s, ChatSettings)
            judge |= {"prompts": _digest(prompts), "context": s.context, "constrain": s.constrain}
        name = self.name or " and ".join(value for key, value in judge.items() if key.endswith("_judge"))
        data = digest_references(self.references)
        result = Result(s.out, self.metric, name, with_digests(judge), data, items, dict(+self.left_out))
        result = replace(result, captioning=self.captioning, scoring=self.scoring, run=self.trained)
        alone = comparison([result])
        figures = table(alone)
        with self.manifest.filling(s.out, last="summary.json") as scratch:
            write_result(result := replace(result, folder=scratch))
            write_thumbnails(result, self.references, s.report_images)
            write_evaluation_report(scratch, [replace(alone, results=[result])], [figures], s.report_images)
        print(f"{figures.text()}\nReport: {s.out / 'report.html'}")
        refuse_shortfalls(alone.shortfalls)


def evaluate(metric: Metric, s: ResultSettings) -> None:
    protect_inputs([*s.data_paths(), *getattr(s, "captions", ())], [s.out / name for name in _OUTPUTS])
    require_gpu(getattr(s, "engine", None), [LARGE_JUDGE], getattr(s, "judge", ""))
    running = s if isinstance(s, ChatSettings) else ChatSettings()
    data = opened_data(s, s.out / ".unpacked", "questions" if metric.reads_questions else "descriptions")
    with (
        result_folder(s.out, metric.name) as manifest,
        ChatModels(running, s.out / "replies.jsonl") as models,
        data as (references, left_out),
    ):
        metric.run(s, Evaluation(metric, s, manifest, models, references, left_out, s.name))


def require_scores(items: Sequence[Item]) -> None:
    """Refuse a result for which no reply could be used, or none of those that give the scores."""
    problems = Counter(problem for item in items for problem in item.unparsed)
    has_score = any(count for item in items for name, (_, count) in item.ratios.items() if name != LENGTH)
    if problems and (not has_score or problems.total() >= sum(item.replies for item in items)):
        reasons = [f"{count:,} replies couldn't be used, since {reason}" for reason, count in problems.most_common(3)]
        raise UserError("\n".join(["Nothing could be scored.", *reasons]))


@contextmanager
def opened_data(s: DataSettings, folder: Path, wanted: Wanted) -> Iterator[tuple[list[Reference], Counter[str]]]:
    """Embedded images go to `folder`. Its name is fixed, so that what a kill leaves behind goes with the next run."""
    try:
        yield read_benchmarks(
            s.data_paths(),
            folder,
            image_root=s.image_root,
            split=s.split,
            wanted=wanted,
            skip_bad_rows=s.skip_bad_rows,
        )
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def readable_images(references: list[Reference], s: DataSettings) -> list[Reference]:
    """Those whose image can be decoded. The others are an error, unless bad rows are skipped."""
    remedy = "" if s.skip_bad_rows else "\nFix them, or leave them out with --skip-bad-rows"
    return require_images(references, remedy, skip_bad=s.skip_bad_rows)


def protect_inputs(inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
    """Refuse an input that is one of the `outputs`, or lies in one."""
    for output in (each.resolve() for each in outputs if os.path.exists(each)):
        for path in inputs:
            if Path(os.path.realpath(path)).is_relative_to(output):
                raise UserError(f"{path} is an input, and this command would write over it; use another --out")


def digest_references(references: Sequence[Reference]) -> str:
    """Of what is known about the images, wherever their files lie. An embedded image's hash is part of that."""
    fields = attrgetter("dataset", "name", "questions", "descriptions", "baselines", "pairs", "objects", "graph")
    ordered = sorted(references, key=attrgetter("dataset", "name"))
    return _digest([[*fields(each), each.embedded and each.path.name] for each in ordered])


def _digest(value: Any) -> str:
    def plain(each: Any) -> Any:
        return vars(each) if is_dataclass(each) else sorted(each)

    digest = hashlib.sha256()
    for part in value if isinstance(value, list) else [value]:
        digest.update(json.dumps(part, default=plain, sort_keys=True).encode())
    return digest.hexdigest()[:16]
