"""The study on photos: the published data matched by image, the two stages, and model-based metrics."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from metrics.benchmarks.captions import Case
from metrics.benchmarks.reading import UNPACK_COCO, read_benchmarks, read_coco, require_images
from metrics.benchmarks.references import Reference
from metrics.capture import capture, is_rich
from metrics.commands.evaluation import require_scores
from metrics.commands.settings import LARGE_JUDGE
from metrics.halfscore import halfscore
from metrics.scene_graphs import is_factual, normalise
from metrics.wordnet import WordNet
from runtime.chat.asks import regroup
from runtime.chat.embeddings import load_embedder
from runtime.chat.endpoint import split_endpoint
from runtime.chat.models import ChatModels
from runtime.chat.workers import plan_workers
from runtime.cluster import Cluster
from runtime.data.rows import at, read_rows
from runtime.data.sentences import sentences_as_written
from runtime.data.values import parse_text
from runtime.errors import UserError
from runtime.files import remove_folder
from runtime.gpus import count_ranks, visible_gpus
from runtime.identity import with_digests
from runtime.seeds import derive_seed
from runtime.settings import flag
from studies.length.corpus import LONG, SHORT, SYNTHETIC, Corpus, Scores, is_saved
from studies.length.model import PROJECTOR, assemble, check_parts, train_stage
from studies.length.settings import PhotoSettings

_wordnet = functools.cache(WordNet)  # the check, the corpus and the scores share one
_SYNTHETIC_SENTENCES = 3
_FORMATS = "docs/length.md"

_Row = tuple[str | None, Any]  # the image, unless it is of another data set than COCO, and its caption


class PhotoStudy:
    label = "Short captions are COCO's, long ones are Localized Narratives, and synthetic ones are ShareGPT4V's."
    freeze_vision = False  # in stage 2

    def __init__(self, s: PhotoSettings) -> None:
        self.s, self.processes = s, count_ranks(s.processes)

    def check(self) -> None:
        """Refuse now what would fail after hours of training."""
        s = self.s
        if needed := [name for name in ("data", "narratives", "sharegpt4v", "genome") if not getattr(s, name)]:
            raise UserError(f"Give {', '.join(map(flag, needed))} (docs/length.md)")
        paths = [*s.narratives, *s.sharegpt4v, *s.genome]
        if missing := [path for path in paths if not path.is_file() and not is_saved(self.data_folder(0))]:
            cause = "a folder; name the files in it" if missing[0].is_dir() else "no such file; correct its path"
            raise UserError(f"{missing[0]}: {cause}")
        is_trained = (s.out / f"seed-{s.seeds - 1}" / SYNTHETIC / "final").exists()
        if s.language == PhotoSettings.language and not (visible_gpus() or is_trained):
            raise UserError(f"{s.language} needs GPUs, and this machine has none; use --preset drawn or --language")
        check_parts(s.vision, s.language)
        if s.scoring.judge == LARGE_JUDGE and not (visible_gpus() or s.scoring.engine):
            raise UserError(f"{LARGE_JUDGE} needs a GPU, and this machine has none; name another --scoring.judge")
        for model in (s.scoring.judge, s.scoring.parser):
            if not split_endpoint(model):
                plan_workers(model, s.scoring)
        load_embedder(s.scoring.embedder, "cpu")
        _wordnet(s.scoring.wordnet)

    def data_folder(self, seed: int) -> Path:
        return self.s.out / "data"

    def make_corpus(self, seed: int) -> Corpus:
        s = self.s
        assert s.data is not None
        corpus = match_published(s.data, s.narratives, s.sharegpt4v, s.genome, s.test_images)
        self._for_capture(corpus.test)
        return corpus

    def stage_one(self, cluster: Cluster, corpus: Corpus, seed: int, out: Path) -> None:
        """Leave in `out`/final the model that every arm starts from."""
        s, parts = self.s, out / "assembled"
        if not cluster.on_main(lambda: (out / "final").exists() or parts.exists()):
            cluster.on_main(lambda: assemble(parts, s.vision, s.language, seed))
        train_stage(s, cluster, parts, corpus, SHORT, out, seed, s.projector_epochs, train_only=PROJECTOR)
        cluster.on_main(lambda: remove_folder(parts) if parts.exists() else None)

    def score(self, groups: Sequence[Sequence[Case]]) -> tuple[list[Scores], dict[str, Any]]:
        """Each group's scores, and all that bears on them. All go at once, so that each model loads once."""
        s, wordnet = self.s.scoring, _wordnet(self.s.scoring.wordnet)
        flat = itertools.chain.from_iterable
        kept = self._for_capture(list(dict.fromkeys(case.reference for case in flat(groups))))
        rich = [[case for case in group if case.reference in kept] for group in groups]
        with ChatModels(s, self.s.out / "replies.jsonl") as models:
            entries = halfscore(list(flat(groups)), models, s.judge, s.max_new_tokens)
            concepts = capture(list(flat(rich)), models, s.parser, is_factual(s.parser), wordnet, s.embedder)
        require_scores(entries)
        require_scores(concepts)
        pairs = zip(regroup(entries, groups), regroup(concepts, rich), strict=True)
        names = ("judge", "max_new_tokens", "parser", "embedder", "context", "constrain")
        judge = with_digests({name: getattr(s, name) for name in names} | {"rich_only": True})
        return [{"halfscore": a, "capture": b} for a, b in pairs], judge

    def _for_capture(self, references: list[Reference]) -> set[Reference]:
        """Appendix C's filter, which HalFscore doesn't share."""
        wordnet = _wordnet(self.s.scoring.wordnet)
        if kept := {each for each in references if each.graph and is_rich(normalise(each.graph, wordnet))}:
            return kept
        raise UserError(
            "No test image has 10 objects, an attribute and a relation; give --genome the files of all three"
        )


def match_published(
    coco: Path, narratives: Sequence[Path], sharegpt4v: Sequence[Path], genome: Sequence[Path], test_images: int
) -> Corpus:
    """Where a source has several captions of an image, one is drawn, so that every arm takes the same steps."""
    images, left_out = read_coco(coco, "train2017", "captions"), Counter[str]()
    by_id = _read(narratives, _narrative, "Localized Narratives", left_out)
    by_name = _read(sharegpt4v, _conversation, "ShareGPT4V", left_out)
    offers = {
        SHORT: [each.descriptions for each in images],
        LONG: [by_id.get(_plain_id(each.coco_id), []) for each in images],
        SYNTHETIC: [by_name.get(each.path.name, []) for each in images],
    }
    shared = [i for i in range(len(images)) if all(own[i] for own in offers.values())]
    if not shared:
        found = ", ".join(f"{sum(map(bool, own)):,} a {source} one" for source, own in offers.items())
        raise UserError(f"No image of {coco} has all three captions: {found}; give the files for COCO's train2017")
    for name, read, source in (("Localized Narratives", by_id, LONG), ("ShareGPT4V", by_name, SYNTHETIC)):
        left_out[f"images of {name} that --data lacks"] = len(read) - sum(map(bool, offers[source]))
    left_out["COCO images that a source lacks"] = len(images) - len(shared)
    captions = {source: [_one(own[i], images[i].path.name) for i in shared] for source, own in offers.items()}
    captions[SYNTHETIC] = [" ".join(sentences_as_written(text)[:_SYNTHETIC_SENTENCES]) for text in captions[SYNTHETIC]]

    test = _test_set(genome, {_plain_id(each.coco_id) for each in images}, test_images, left_out)
    require_images(test, if_missing="put VG_100K/ and VG_100K_2/ beside the --genome files")
    require_images([images[i] for i in shared], if_missing=UNPACK_COCO)
    return Corpus([images[i].path for i in shared], captions, test, dict(+left_out))


def _read(
    paths: Sequence[Path], parse: Callable[[dict[str, Any]], _Row], name: str, left_out: Counter[str]
) -> dict[str, list[str]]:
    captions = defaultdict(list)
    for path in paths:
        row = None
        for row in read_rows(path):
            with at(row.place, _FORMATS):
                image, text = parse(row.fields)
                if image is None:
                    left_out[f"rows of {name} that aren't about COCO"] += 1
                elif isinstance(text, str) and not text.strip():
                    left_out[f"blank captions of {name}"] += 1
                else:
                    captions[image].append(parse_text(text, "the caption"))
        if row is None:
            raise UserError(f"{path}: no rows in it; download it again")
    return captions


def _narrative(fields: dict[str, Any]) -> _Row:
    """Flickr30k's ids are numbers too, so the data set's name matters."""
    if "coco" not in (fields.get("dataset_id") or "coco").lower():
        return None, None
    return _plain_id(parse_text(fields.get("image_id"), '"image_id"')), fields.get("caption")


def _conversation(fields: dict[str, Any]) -> _Row:
    """By the image's path, since the ids of the data sets in one file collide."""
    folder, _, name = parse_text(fields.get("image"), '"image"').replace("\\", "/").rpartition("/")
    if folder and "coco" not in folder.lower() and "train2017" not in folder:
        return None, None
    replies = [turn["value"] for turn in fields["conversations"] if turn["from"] == "gpt"]
    if len(replies) != 1:
        raise UserError(f'it has {len(replies)} turns from "gpt", not one; give a file of captions, not the mixture')
    return name, replies[0]


def _plain_id(text: str | None) -> str:
    return (text or "").lstrip("0") or "0"


def _one(captions: list[str], image: str) -> str:
    return " ".join(min(captions, key=lambda text: derive_seed(image, text)).split())


def _test_set(files: Sequence[Path], training_ids: set[str], most: int, left_out: Counter[str]) -> list[Reference]:
    """Images that COCO holds outside its training set come first, as those seem to be the paper's."""
    usable = []
    references = read_benchmarks(files, files[0].parent)[0]
    if all(each.coco_id is None for each in references):
        raise UserError("--genome needs image_data.json too, which tells the images that are in COCO's training set")
    for each in references:
        if each.coco_id is None:
            left_out["Visual Genome images that image_data.json lacks"] += 1
        elif each.coco_id and _plain_id(each.coco_id) in training_ids:
            left_out["Visual Genome images in COCO's training set"] += 1
        elif not (each.descriptions and each.graph):
            left_out["Visual Genome images with no regions or no scene graph"] += 1
        else:
            usable.append(each)
    if not usable:
        raise UserError("--genome has no image outside COCO's training set with both regions and a scene graph")
    left_out["Visual Genome images beyond --test-images"] = len(usable[most:])
    return sorted(usable, key=lambda each: (not each.coco_id, derive_seed(each.name)))[:most]
