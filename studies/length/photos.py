"""The study on photos: the published data or stand-ins for it, the two stages, and model-based metrics."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metrics.benchmarks.captions import Case
from metrics.benchmarks.references import Reference
from metrics.capture import WEIGHTS, capture, is_rich
from metrics.commands.evaluation import require_scores
from metrics.commands.settings import LARGE_JUDGE
from metrics.halfscore import halfscore
from metrics.items import Item
from metrics.scene_graphs import is_factual, normalise
from metrics.wordnet import WordNet
from runtime.chat.asks import regroup
from runtime.chat.embeddings import load_embedder
from runtime.chat.endpoint import split_endpoint
from runtime.chat.models import ChatModels
from runtime.chat.workers import plan_workers
from runtime.cluster import Cluster
from runtime.errors import UserError
from runtime.files import remove_folder
from runtime.gpus import count_ranks, require_gpu, visible_gpus
from runtime.identity import with_digests
from runtime.settings import flag
from studies.length import stand_ins
from studies.length.corpus import SHORT, SYNTHETIC, Corpus, is_saved
from studies.length.model import PROJECTOR, assemble, check_parts
from studies.length.published import match_published
from studies.length.settings import PhotoSettings, PublishedSettings, StandInSettings
from studies.length.training import train_stage
from studies.length.ways import Scores

_PUBLISHED = "Short captions are COCO's, long ones are Localized Narratives, and synthetic ones are ShareGPT4V's."

_wordnet = functools.cache(WordNet)  # the check, the corpus and the scores share one


class PhotoWay:
    freeze_vision = False

    def __init__(self, s: PublishedSettings | StandInSettings) -> None:
        self.s, self.processes = s, count_ranks(s.processes)
        self.label = stand_ins.LABEL.format(teacher=s.teacher) if isinstance(s, StandInSettings) else _PUBLISHED

    def check(self) -> None:
        s = self.s
        needed = [name for name in ("data", "narratives", "sharegpt4v", "genome") if not getattr(s, name, True)]
        if needed:
            other = ", or use --preset small, which needs COCO alone" if s.data else ""
            raise UserError(f"Give {', '.join(map(flag, needed))} (docs/length.md){other}")
        paths = [path for name in ("narratives", "sharegpt4v", "genome") for path in getattr(s, name, ())]
        if missing := [path for path in paths if not path.is_file() and not is_saved(self.data_folder(0))]:
            cause = "a folder; name the files in it" if missing[0].is_dir() else "no such file; correct its path"
            raise UserError(f"{missing[0]}: {cause}")
        is_trained = (s.out / f"seed-{s.seeds - 1}" / SYNTHETIC / "final").exists()
        if s.language == PhotoSettings.language and not (visible_gpus() or is_trained):
            raise UserError(f"{s.language} needs GPUs, and this machine has none; use --preset small or --language")
        check_parts(s.vision, s.language)
        require_gpu(s.scoring.engine, [LARGE_JUDGE], s.scoring.judge, "scoring.")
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
        if isinstance(s, StandInSettings):
            folder = s.out / "stand-ins"
            corpus = stand_ins.match_stand_ins(s.data, s.teacher, s.test_images, folder, s.scoring.reasoning_tokens)
        else:
            corpus = match_published(s.data, s.narratives, s.sharegpt4v, s.genome, s.test_images)
        self._for_capture(corpus.test, _wordnet(s.scoring.wordnet))
        return corpus

    def stage_one(self, cluster: Cluster, corpus: Corpus, seed: int, out: Path) -> None:
        s, parts = self.s, out / "assembled"
        if not cluster.on_main(lambda: (out / "final").exists() or parts.exists()):
            cluster.on_main(lambda: assemble(parts, s.vision, s.language, seed))
        train_stage(s, cluster, parts, corpus, SHORT, out, seed, s.projector_epochs, train_only=PROJECTOR)
        cluster.on_main(lambda: remove_folder(parts) if parts.exists() else None)

    def score(self, groups: Sequence[Sequence[Case]]) -> tuple[list[Scores], dict[str, Any]]:
        """All groups at once, so that each model loads once and no reference is read twice."""
        s, wordnet = self.s.scoring, _wordnet(self.s.scoring.wordnet)
        flat = itertools.chain.from_iterable
        kept = self._for_capture(list(dict.fromkeys(case.reference for case in flat(groups))), wordnet)
        rich = [[case for case in group if case.reference in kept] for group in groups]
        with ChatModels(s, self.s.out / "replies.jsonl") as models:
            entries = halfscore(list(flat(groups)), models, s.judge, s.max_new_tokens)
            concepts = capture(list(flat(rich)), models, s.parser, is_factual(s.parser), wordnet, s.embedder)
        require_scores(entries)
        require_scores(concepts)
        unlabelled = [kind for kind in WEIGHTS if not any(getattr(each.graph, kind) for each in kept)]
        concepts = [_without(item, unlabelled) for item in concepts]
        pairs = zip(regroup(entries, groups), regroup(concepts, rich), strict=True)
        names = ("judge", "max_new_tokens", "parser", "embedder", "rich_only", "context", "constrain")
        judge = with_digests({name: getattr(s, name) for name in names})
        return [{"halfscore": a, "capture": b} for a, b in pairs], judge

    def _for_capture(self, references: list[Reference], wordnet: WordNet) -> set[Reference]:
        """Appendix C's filter, which HalFscore doesn't share."""
        everything = not self.s.scoring.rich_only
        if kept := {
            each for each in references if each.graph and (everything or is_rich(normalise(each.graph, wordnet)))
        }:
            return kept
        raise UserError(
            "No test image has 10 objects, an attribute and a relation; give --genome the files of all three, "
            "or add --scoring.no-rich-only"
        )


def _without(item: Item, kinds: list[str]) -> Item:
    """A kind of concept that no reference has can't be scored, and nor can a mean over the kinds."""
    lost = [name for name in item.ratios if kinds and name.startswith((*kinds, "capture", "coverage"))]
    return dataclasses.replace(item, ratios=item.ratios | dict.fromkeys(lost, (0, 0)))
