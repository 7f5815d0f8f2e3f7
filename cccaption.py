"""Build a training set from a folder of photos, with several generators (CCCaption's Algorithm 1).

In each round, every unfinished image takes a generator at random, which writes new queries. Those that pass the
filters join the image's set. A full set is finished if it is diverse enough, and otherwise loses its least
contributing query.

The paper loops over one image at a time. Its generators don't fit on a node together, so here a round covers the whole
folder, one model at a time. docs/data.md lists what else we chose.
"""

import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from judges import PROMPTS
from metrics.benchmarks.reading import read_benchmarks
from metrics.results.unscored import MOST_UNSCORED
from runtime.builder.interviews import INTERVIEW_PROMPTS, cloze_ask, hold_interviews
from runtime.builder.photos import Selection, fingerprint_benchmark, select_photos
from runtime.builder.quizzes import IMAGES_AT_ONCE, QUIZ_PROMPT, Order, write_quizzes
from runtime.builder.writer import Labelled, TrainingSetWriter
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask, Reply
from runtime.chat.embeddings import Embed, load_embedder
from runtime.chat.endpoint import RESUMES, split_endpoint
from runtime.chat.models import ChatModels
from runtime.chat.workers import plan_workers
from runtime.data.images import find_files, is_image
from runtime.data.prompts import read_prompts
from runtime.data.queries import Query, fold
from runtime.errors import UserError, user_errors
from runtime.gpus import require_gpu
from runtime.progress import in_parts, waiting
from runtime.seeds import derive_seed
from runtime.settings import parse_flags


@dataclass(frozen=True, kw_only=True)
class Settings(ChatSettings):
    """The defaults are the `paper` preset."""

    photos: tyro.conf.Positional[Path] = tyro.MISSING  # a folder, read with its subfolders
    out: Path = tyro.MISSING  # the training file; the same command resumes, and keeps your corrections
    val_out: Path | None = None  # a validation file, to split off by image
    val_share: float = 0.1  # of the images, for --val-out
    preset: Literal["paper", "small"] = "paper"  # the defaults that other flags override
    seed: int = 0  # of every random draw
    limit: int | None = None  # label only this many of the usable photos; a higher limit keeps them and their replies
    exclude: tuple[Path, ...] = ()  # benchmarks, as files or folders, whose images are left out even if resized
    min_side: int = 64  # a photo with a shorter side, in pixels, is left out
    keep_similar: bool = False  # keep near-duplicates, on one side of the split

    generators: tuple[str, ...] = (
        "llava-hf/llava-v1.6-34b-hf",
        "Qwen/Qwen2.5-VL-72B-Instruct",
        "OpenGVLab/InternVL3_5-38B-HF",
        "Qwen/Qwen3-VL-32B-Instruct",
    )  # vision-language models: hub names, folders or NAME@URL
    tensor_parallel: int = 4  # GPUs that share one copy of a model
    generator_style: Literal["quiz", "interview"] = "quiz"  # write whole questions or, if small, answer ours
    judge: str = "Qwen/Qwen2.5-VL-3B-Instruct"  # a query is related to its image if this model can answer it
    judge_style: Literal["letter", "cloze"] = "letter"  # weigh the options' letters or, for a small judge, their words
    blind_test: bool = False  # also drop queries that the judge answers without the image
    embedder: str = "sentence-transformers/all-mpnet-base-v2"  # of queries
    max_similarity: float = 0.9  # a query with a higher cosine to a held one is a near-duplicate
    set_size: int = 10  # n_q, the size of a full set
    min_diversity: float = 0.02  # τ, which belongs to the embedder
    attempts: int = 8  # calls for each image, after which its best set is kept
    prompts: Path | None = None  # TOML file that replaces any of the generators' and the judge's prompts

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "set_size", "attempts", "min_side", "limit")
        self._at_least(0, "min_diversity", "max_similarity")
        if not 0 < self.val_share < 1:
            raise UserError(f"--val-share must be between 0 and 1, not {self.val_share}")
        if self.val_share != Settings.val_share and not self.val_out:
            raise UserError("--val-share needs --val-out, the file for that share")
        if not self.generators:
            raise UserError("--generators needs at least one model")


PRESETS = {
    "paper": Settings(),
    "small": Settings(
        preset="small",
        engine="transformers",
        tensor_parallel=1,
        max_pixels=512**2,
        generators=("HuggingFaceTB/SmolVLM-500M-Instruct",),
        generator_style="interview",
        judge="HuggingFaceTB/SmolVLM-500M-Instruct",
        judge_style="cloze",
        attempts=1,  # an interview asks all its questions at once
    ),
}

_ORDERS = 4  # rotations of the options, so that a judge's favourite letter is right exactly once
_MOST_CHARACTERS = 1000  # of a question with its options


def diversity(embeddings: np.ndarray) -> float:
    """V (Eq. 5): the population variance of the cosines of all pairs. `[n, d]` rows of unit length to a number.

    Duplicates raise it, so they must be removed first: two orthogonal queries, five times each, give 0.247.
    """
    if len(embeddings) < 2:
        return 0.0
    return float((embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)].var())


def least_contributing(embeddings: np.ndarray) -> int:
    """The row whose removal leaves V highest."""
    return int(np.argmax([diversity(np.delete(embeddings, i, axis=0)) for i in range(len(embeddings))]))


def _flaw(query: Query) -> str:
    """Why a query can't be trained on, or nothing if it can."""
    if len(query.options) != 4 or len(set(map(fold, query.options))) != 4:
        return "not four distinct options"
    if query.depends_on_order():  # the judge couldn't try other orders, nor the writer balance the letters
        return "it depends on the options' order"
    return "too long" if len(query.question + "".join(query.options)) > _MOST_CHARACTERS else ""


def _rejection(query: Query, replies: list[Reply], blind: bool) -> str:
    """Why the judge's replies, one for each rotation of the options, fail a query, or nothing if they don't."""
    if any(reply.problem for reply in replies):
        return "the judge gave no verdict"
    right = sum(reply.choice == query.rotated(turn).answer for turn, reply in enumerate(replies))
    if blind:
        return "answered blind" if right > 1 else ""
    return "unrelated" if right < 3 else ""


@dataclass(frozen=True, eq=False)
class _Candidate:
    query: Query
    generator: str


_Embeddings = dict[_Candidate, np.ndarray]  # of a few images' queries at a time, since all would take gigabytes


@dataclass(eq=False)
class _QuerySet:
    """One image's state in Algorithm 1."""

    image: str
    new: list[_Candidate] = field(default_factory=list)  # this round's, on their way through the filters
    held: list[_Candidate] = field(default_factory=list)
    best: list[_Candidate] = field(default_factory=list)  # the largest set seen, and among those the most diverse
    best_diversity: float = 0.0
    finished: bool = False

    def repeats(self, new: _Candidate, embeddings: _Embeddings, max_similarity: float) -> bool:
        """Whether a held query is close to `new`, or asks the same question, even if its answer is another."""
        for old in self.held:
            cosine = embeddings[old] @ embeddings[new]
            if cosine > max_similarity or fold(old.query.question) == fold(new.query.question):
                return True
        return False

    def settle(self, embeddings: _Embeddings, size: int, threshold: float) -> None:
        """End an attempt: cut the set to `size`, and finish if V ≥ τ. Otherwise make room for a better query."""
        while len(self.held) > size:
            del self.held[least_contributing(self._rows(embeddings))]
        held_diversity = diversity(self._rows(embeddings))
        if (len(self.held), held_diversity) > (len(self.best), self.best_diversity):
            self.best, self.best_diversity = self.held.copy(), held_diversity
        if len(self.held) == size:
            self.finished = held_diversity >= threshold
            if not self.finished:
                del self.held[least_contributing(self._rows(embeddings))]

    def _rows(self, embeddings: _Embeddings) -> np.ndarray:
        return np.array([embeddings[each] for each in self.held])


class _Builder:
    """The rounds. `ChatModels` saves every reply, so a second run replays them and goes on where the first stopped."""

    def __init__(self, s: Settings, models: ChatModels, embed: Embed, prompts: dict[str, str]) -> None:
        self.s, self.models, self.embed, self.prompts = s, models, embed, prompts
        self.outcomes = defaultdict[str, Counter[str]](Counter)  # of each generator's proposals, by stage and reason

    def build(self, images: list[str]) -> list[_QuerySet]:
        s, sets = self.s, [_QuerySet(image) for image in images]
        for attempt in range(s.attempts):
            unfinished = [each for each in sets if not each.finished]
            if not unfinished:
                break
            print(f"Round {attempt + 1} of at most {s.attempts}: {len(unfinished):,} images", flush=True)
            self._generate(unfinished, attempt)
            if s.generator_style == "quiz" or s.generators != (s.judge,):  # an interview has checked its own answers
                self._judge(unfinished, blind=False)
            if s.blind_test:
                self._judge(unfinished, blind=True)
            self._select(unfinished)
        return sets

    def _generate(self, sets: list[_QuerySet], attempt: int) -> None:
        """Each image draws a generator, whose valid queries are its `new` ones."""
        s = self.s
        propose = write_quizzes if s.generator_style == "quiz" else hold_interviews
        for index, generator in enumerate(s.generators):
            owners, orders = [], []
            for each in sets:
                seed = derive_seed(s.seed, each.image, attempt)
                if seed % len(s.generators) == index:  # the image drew this generator
                    owners.append(each)
                    orders.append(Order(s.photos / each.image, [old.query for old in each.held], seed))
            for owner, proposals in zip(owners, propose(self.models, generator, orders, self.prompts), strict=True):
                owner.new = []
                for proposal in proposals:
                    if isinstance(proposal, str):  # why the reply held no query
                        self.outcomes[generator][f"invalid: {proposal}"] += 1
                    elif flaw := _flaw(proposal):
                        self.outcomes[generator][f"invalid: {flaw}"] += 1
                    else:
                        owner.new.append(_Candidate(proposal, generator))

    def _judge(self, sets: list[_QuerySet], blind: bool) -> None:
        """Keep what the judge answers in at least 3 of 4 option orders with the image, or in at most 1 without."""
        for part in in_parts("Answering blind" if blind else "Answering", sets, IMAGES_AT_ONCE):
            asked, asks = [], []
            for owner in part:
                image = None if blind else self.s.photos / owner.image
                for candidate in owner.new:
                    asked.append((owner, candidate))
                    asks += [self._ask(candidate.query.rotated(turn), image) for turn in range(_ORDERS)]
            replies = self.models.ask(self.s.judge, asks)

            for i, (owner, candidate) in enumerate(asked):
                if reason := _rejection(candidate.query, replies[i * _ORDERS : (i + 1) * _ORDERS], blind):
                    self.outcomes[candidate.generator][reason] += 1
                    owner.new.remove(candidate)

    def _select(self, sets: list[_QuerySet]) -> None:
        """The new queries that repeat no held one join their set, which is then settled."""
        s = self.s
        for part in in_parts("Selecting", sets, IMAGES_AT_ONCE):
            candidates = [candidate for each in part for candidate in each.held + each.new]
            # With its answer, "What is on the left?" is far enough from "What is on the right?".
            texts = [f"{each.query.question} {each.query.options[each.query.answer]}" for each in candidates]
            embeddings = dict(zip(candidates, self.embed(texts), strict=True))
            for each in part:
                for candidate in each.new:
                    if each.repeats(candidate, embeddings, s.max_similarity):
                        self.outcomes[candidate.generator]["near-duplicate"] += 1
                    else:
                        self.outcomes[candidate.generator]["passed"] += 1
                        each.held.append(candidate)
                each.settle(embeddings, s.set_size, s.min_diversity)

    def _ask(self, query: Query, image: Path | None) -> Ask:
        if self.s.judge_style == "cloze":
            return cloze_ask(query.question, query.continuations(), image, self.prompts)
        text = self.prompts["look"].format(question=query.question, options=query.lettered_options())
        return Ask(text, image, choices=tuple(query.letters()), reply=self.prompts["look_reply"].format())


def _check_models(s: Settings) -> None:
    """Or a mistake in the last model would show only after hours of the first."""
    for model in (*s.generators, s.judge):
        require_gpu(s.engine, [*Settings.generators, Settings.judge], model)
    for model in (*s.generators, s.judge):
        if not split_endpoint(model):
            plan_workers(model, s)
        elif s.generator_style == "interview" and model in s.generators:
            raise UserError(f"{model}: an interview needs a local model; use --generator-style quiz")


def _benchmark_images(path: Path, unpack_to: Path) -> dict[Path, str]:
    """The file and the name of each image of a benchmark. A folder's may also be inside its TSV and Parquet files."""
    images, files = {}, [path]
    if path.is_dir():
        found = find_files(path)
        images = {file: str(file) for file in found if is_image(file)}
        files = [file for file in found if file.suffix in (".tsv", ".parquet")]
    for file in files:
        with waiting(f"Unpacking {file.name}"):
            references, _ = read_benchmarks([file], unpack_to, skip_bad_rows=True, wanted="every image")
        images |= {each.path: each.place for each in references}
    return images


def _select_photos(s: Settings) -> Selection:
    with tempfile.TemporaryDirectory() as unpacked:
        benchmarks = []
        for path in s.exclude:
            benchmarks += fingerprint_benchmark(path, _benchmark_images(path, Path(unpacked)))
        selection = select_photos(s.photos, s.min_side, s.keep_similar, benchmarks, s.limit, s.seed)
    print("Labelling {chosen:,} photos, of {usable:,} usable and {found:,} found".format(**selection.counts))
    return selection


def build_training_set(s: Settings) -> None:
    """Write `s.out`, and beside it a folder with the replies, a summary and a report."""
    prompts = read_prompts(s.prompts, PROMPTS)  # training's, of which the `letter` judge here uses "look" and its reply
    prompts |= read_prompts(s.prompts, {"quiz": QUIZ_PROMPT} | INTERVIEW_PROMPTS, queries=True)
    with waiting("Checking the models"):
        _check_models(s)
    writer = TrainingSetWriter(s.photos, s.out, s.val_out, s.val_share, s.seed)
    selection = _select_photos(s)
    with ChatModels(s, writer.folder / "replies.jsonl") as models:
        with waiting(f"Loading {s.embedder}"):
            embed = load_embedder(s.embedder, "cpu")  # the GPUs are the generators'
        builder, labelled = _Builder(s, models, embed, prompts), []
        for each in builder.build([image for image in selection.images if image not in writer.settled]):
            queries = [(candidate.query, candidate.generator) for candidate in each.best]
            labelled.append(Labelled(each.image, queries, each.best_diversity))
        writer.write(labelled, selection, builder.outcomes, s.min_diversity, vars(s))
    for model, share in models.missing_shares().items():
        if share > MOST_UNSCORED:
            raise UserError(f"{s.out} is incomplete, since {share:.1%} of {model}'s replies are missing. {RESUMES}")


def main() -> None:
    with user_errors():
        description = "Build a training set from a folder of photos. The defaults shown follow --preset."
        build_training_set(parse_flags(lambda preset, _: PRESETS.get(preset or "", PRESETS["paper"]), description))


if __name__ == "__main__":
    main()
