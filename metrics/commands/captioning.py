"""The `caption` command: one model over folders and benchmark files."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from metrics.benchmarks.captions import CAPTIONING, OWN_TEMPERATURE
from metrics.benchmarks.exported import Export, plan_export, write_export
from metrics.benchmarks.references import Reference
from metrics.commands.evaluation import opened_data, protect_inputs, readable_images
from metrics.commands.settings import DataSettings
from metrics.results.runs import training_of
from metrics.results.unscored import MOST_UNSCORED
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask, Reply
from runtime.chat.journal import read_journal
from runtime.chat.models import ChatModels
from runtime.data.repeats import repeats_itself
from runtime.data.rows import ROW_FORMAT
from runtime.data.shards import find_shards
from runtime.errors import UserError
from runtime.files import path_from, write_lines
from runtime.manifest import MANIFEST, Manifest
from runtime.migrations import adopt_captions
from runtime.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class CaptionSettings(DataSettings, ChatSettings):
    """Caption the images in folders and benchmark files."""

    out: Path = tyro.MISSING  # the captions file; the same command resumes
    export: Export | None = None  # also write NAME.txt beside each image of a folder, or its metadata.jsonl
    model: str = ""  # the captioner: a hub name, a folder such as runs/paper/final, or NAME@URL
    like: Path | None = None  # a training run: take its prompt and pixels and, with no --model, its starting model
    prompt: str = ""  # what the captioner is asked
    max_new_tokens: int = 1024  # a caption is cut off here
    temperature: float = 0.0  # 0 takes the likeliest token
    samples: int = 1  # captions for each image; more than one needs a temperature
    seed: int = 0  # of sampling, and of --limit
    limit: int | None = None  # caption a seeded subset of this many images from each data set
    constrain: tyro.conf.Suppress[bool] = True  # a caption has no schema

    FROM_TRAINING = ("model", "prompt", "max_new_tokens", "max_pixels")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_new_tokens", "samples", "limit")
        self._at_least(0, "temperature")
        if self.samples > 1 and not self.temperature:
            raise UserError("At temperature 0 all --samples would be the same; add --temperature 1")
        if self.export and self.samples > 1:
            raise UserError("--export writes one caption for each image; leave out --samples")


def caption(s: CaptionSettings) -> None:
    """`s.out` appears when it is whole. Until then, the work is in the log of replies beside it."""
    if s.out.is_dir():
        raise UserError(f"--out {s.out} is a folder; name a new file, such as captions.jsonl")
    journal, unpacked = s.out.with_name(f"{s.out.name}.replies"), s.out.with_name(f".{s.out.name}.unpacked")
    incomplete = s.out.with_name(f"{s.out.name}.incomplete")
    protect_inputs(s.data, [s.out, journal, unpacked, incomplete])
    with ChatModels(s, journal) as models, opened_data(s, unpacked, "images") as (references, left_out):
        protect_inputs([each.path for each in references], [s.out])
        manifest = Manifest(s.out.with_name(f".{s.out.name}{MANIFEST}"))
        adopt_captions(manifest, s.out, (line["text"] for line, _ in read_journal(journal)))
        manifest.refuse_foreign([s.out])
        exports = _plan_export(s, references)
        images = readable_images(_subset(references, s), s)
        jobs = [(each, sample) for each in images for sample in range(s.samples)]
        asks = [
            Ask(
                s.prompt,
                each.path,
                max_new_tokens=s.max_new_tokens,
                temperature=s.temperature,
                # By an embedded image's hash, so that two tables that hold it get the same caption.
                seed=derive_seed(s.seed, each.path.name, sample) if s.temperature else 0,
            )
            for each, sample in jobs
        ]
        replies = models.ask(s.model, asks, "Captioning")
        _write_captions(s, jobs, replies, incomplete, manifest)
        if exports:
            done = [(each, reply) for (each, _), reply in zip(jobs, replies, strict=True) if not reply.problem]
            write_export(exports, s.data, {os.path.realpath(each.path): reply.text for each, reply in done})
        for reason, count in left_out.items():
            print(f"Left out {count:,} {reason}.")


def _plan_export(s: CaptionSettings, references: list[Reference]) -> dict[Path, list[Path]]:
    if not s.export:
        return {}
    if not all(path.is_dir() and not find_shards(path, s.split) for path in s.data):
        raise UserError("--export writes into folders of images; give --data nothing else")
    files = plan_export(s.export, s.data, [each.path for each in references])
    if s.out.resolve() in map(Path.resolve, files):
        raise UserError(f"--export writes {s.out} itself; name another --out")
    return files


def _write_captions(
    s: CaptionSettings, jobs: list[tuple[Reference, int]], replies: list[Reply], incomplete: Path, manifest: Manifest
) -> None:
    rows, missing = [], []
    asked = {name: getattr(s, name) for name in CAPTIONING}
    for (each, sample), reply in zip(jobs, replies, strict=True):
        image = each.name if each.embedded else path_from(s.out, each.path)
        if reply.problem:
            missing.append({"image": image, "sample": sample, "problem": reply.problem, "format": ROW_FORMAT})
            continue
        row = {"image": image, "caption": reply.text, "truncated": reply.truncated, "model": s.model}
        used = asked | ({"temperature": OWN_TEMPERATURE} if reply.own_temperature else {})
        rows.append(row | ({"sample": sample} if s.samples > 1 else {}) | {"captioning": used, "format": ROW_FORMAT})
    if not rows:
        raise UserError(f"No caption was written, since {replies[0].problem}; check --max-new-tokens and --context")
    if run := training_of(s.model):  # by which `compare` knows the seeds of one arm
        rows[0]["run"] = run
    manifest.remove(listed := s.out.with_name(f"{s.out.name}.missing"))
    if missing:  # so that a script can tell, even if they are few
        sys.stderr.writelines(
            f"warning: {each['image']!r} has no caption, since {each['problem']}\n" for each in missing
        )
        with manifest.replacing(listed) as scratch:
            write_lines(scratch, missing)
    if len(missing) > MOST_UNSCORED * len(jobs):
        with manifest.replacing(incomplete) as scratch:
            write_lines(scratch, rows)
        raise UserError(
            f"{len(missing):,} of {len(jobs):,} captions are missing, so scores of the rest may be untypical. They "
            f"are in {incomplete}, and {s.out} isn't written. The warnings give the causes, and the same command asks "
            "only for what is missing"
        )
    with manifest.replacing(s.out) as scratch:
        write_lines(scratch, rows)
    manifest.remove(incomplete)
    print(f"{len(rows):,} captions in {s.out}; {sum(each.truncated for each in replies):,} reached --max-new-tokens.")
    print(f"{sum(repeats_itself(each.text) for each in replies) / len(rows):.1%} of them repeat themselves.")


def _subset(references: list[Reference], s: CaptionSettings) -> list[Reference]:
    """At most `s.limit` of each data set, and an image that several hold just once."""
    chosen = set()
    for dataset in {each.dataset for each in references}:
        own = [each for each in references if each.dataset == dataset]
        chosen.update(sorted(own, key=lambda each: derive_seed(s.seed, Path(each.name).name))[: s.limit])
    names = {each.name if each.embedded else os.path.realpath(each.path): each for each in references if each in chosen}
    return list(names.values())
