"""The caption-length study: train one captioner on each source of captions, and score all three on unseen images."""

import dataclasses
import functools
import os
import signal
import sys
from pathlib import Path

from metrics.benchmarks.captions import Caption, Case
from metrics.commands.evaluation import digest_references
from metrics.results.compare import refuse_shortfalls
from metrics.results.folder import Result, write_result
from runtime.cluster import Cluster
from runtime.cluster.launch import WARNED, is_first_process, launch, was_warned
from runtime.data.rows import ROW_FORMAT
from runtime.errors import UserError, user_errors
from runtime.files import path_from, write_json, write_lines
from runtime.folders import read_record
from runtime.settings import parse_flags
from studies.folders import STUDY_FORMAT, study_folder
from studies.length.corpus import SOURCES, Corpus, is_saved, load_corpus
from studies.length.drawn import DrawnStudy
from studies.length.generation import CONSTRAINED, UNCONSTRAINED, constrain, write_captions
from studies.length.model import train_stage
from studies.length.photos import PhotoStudy
from studies.length.report import METRICS, Outcome, write_report
from studies.length.settings import PRESETS, DrawnSettings, PhotoSettings, Settings

_HELP = (
    "Does length or synthetic origin drive hallucination? With --data the preset is paper, and without it drawn. "
    "The flags shown follow --preset: try --preset drawn --help, which has --quick."
)


def train(s: Settings, study: DrawnStudy | PhotoStudy) -> None:
    """All ranks run this. It passes over whatever is finished."""
    cluster = Cluster()
    if cluster.size > 1 and isinstance(study, DrawnStudy):
        raise UserError("The drawn world runs in one process; start it without a launcher")
    for seed in range(s.seeds):
        data, start = study.data_folder(seed), s.out / f"seed-{seed}" / "stage-1"
        cluster.on_main(functools.partial(_prepare, study, seed))
        corpus = load_corpus(data)
        cluster.on_main(functools.partial(_keep_to_one_corpus, corpus, data, start))
        cluster.print(f"Seed {seed}: {len(corpus.images):,} matched images, and {len(corpus.test):,} to test on")
        study.stage_one(cluster, corpus, seed, start)
        for source in SOURCES:
            out = start.with_name(source)
            train_stage(s, cluster, start / "final", corpus, source, out, seed, freeze_vision=study.freeze_vision)


def _prepare(study: DrawnStudy | PhotoStudy, seed: int) -> None:
    if not is_saved(folder := study.data_folder(seed)):
        study.make_corpus(seed).save(folder)


def _keep_to_one_corpus(corpus: Corpus, folder: Path, first_stage: Path) -> None:
    """The digest lies beside the models, so that it outlives a data folder that was deleted to be made again."""
    path = first_stage.with_name("trained-on.json")
    record = {"format": STUDY_FORMAT, "digest": corpus.training_digest()}
    if first_stage.exists() and read_record(path, format=STUDY_FORMAT) not in ({}, record):
        raise UserError(
            f"{path.parent} was trained on other images or captions than {folder} now holds; restore the source files "
            f"and delete {folder}, or use another --out"
        )
    write_json(path, record)


def evaluate(s: Settings, study: DrawnStudy | PhotoStudy) -> Outcome:
    """Caption the test images, score the captions, and keep each arm's in the forms that `eval.py` reads."""
    corpora = [load_corpus(study.data_folder(seed)) for seed in range(s.seeds)]
    cases: dict[tuple[str, str, int], list[Case]] = {}
    for seed, corpus in enumerate(corpora):
        folder, images = s.out / f"seed-{seed}", [each.path for each in corpus.test]
        whole = {
            source: write_captions(str(folder / source / "final"), images, s.max_new_tokens, folder / source)
            for source in SOURCES
        }
        for view, captions in {CONSTRAINED: constrain(whole), UNCONSTRAINED: whole}.items():
            for source, own in captions.items():
                _save_captions(folder / source / view / "captions.jsonl", own)
                own = [dataclasses.replace(each, sample=str(seed)) for each in own]
                cases[source, view, seed] = list(map(Case, own, corpus.test))

    scores, judge = study.score(list(cases.values()))
    outcome = Outcome(study.label, corpora, dict(zip(cases, scores, strict=True)))
    data = digest_references(corpora[0].test)
    for (source, view, seed), metrics in outcome.scores.items():
        for metric, items in metrics.items():
            folder = s.out / f"seed-{seed}" / source / view / metric
            write_result(Result(folder, METRICS[metric], f"{source}, {view}", judge, data, items, {}))
    return outcome


def _save_captions(path: Path, captions: list[Caption]) -> None:
    rows = [
        {"image": path_from(path, Path(each.image)), "caption": each.text, "truncated": each.truncated}
        | {"model": each.model, "format": ROW_FORMAT}
        for each in captions
    ]
    write_lines(path, rows)


def _defaults(preset: str | None, has_data: bool) -> Settings:
    s = PRESETS.get(preset or "", PRESETS["paper" if has_data else "drawn"])
    return s.for_quick() if isinstance(s, DrawnSettings) and "--quick" in sys.argv else s


def main() -> None:
    with user_errors():
        s = parse_flags(_defaults, _HELP)
        assert isinstance(s, DrawnSettings | PhotoSettings)
        study = DrawnStudy(s) if isinstance(s, DrawnSettings) else PhotoStudy(s)

        def run_ranks() -> None:
            launch(lambda: train(s, study), study.processes, lambda: "The same command resumes.")

        if not is_first_process():
            return run_ranks()
        under_launcher = "RANK" in os.environ
        if isinstance(study, PhotoStudy):
            study.check()
        begun = is_saved(study.data_folder(0)) or any((s.out / name).exists() for name in ("seed-0", "scenes"))
        with study_folder(s.out, "length", s.experiment(), begun):
            run_ranks()
            signal.signal(signal.SIGUSR1, lambda *_: sys.exit(WARNED))  # scoring saves each reply as it comes
            if was_warned():
                sys.exit(WARNED)
            if under_launcher:  # whose other ranks hold their GPUs, and whose variables would mislead the judges' vLLM
                print("Training is done. To score it, run the same command without the launcher.")
            else:
                outcome = evaluate(s, study)
                print(write_report(s.out, outcome, s.preset))
                refuse_shortfalls(outcome.shortfalls())


if __name__ == "__main__":
    main()
