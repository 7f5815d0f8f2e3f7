"""Try a new run's judges where the truth is known."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runtime.data.images import Picture
from runtime.data.splits import captioned_examples
from runtime.errors import refuse_unless_forced
from runtime.progress import waiting


@waiting("Trying the judges")
def probe(completeness: Any, correctness: Any, load_picture: Callable[[Path], Picture]) -> dict[str, float]:
    """Figures for each of the two judges of judges.py, unless it is None."""
    examples = captioned_examples()
    figures = {}
    if completeness:
        # The answer takes each place in turn, so that a favourite letter scores exactly chance.
        items = [(caption, query) for example, caption in examples for query in example.queries[:4]]
        items = [(caption, query.rotated(query.answer - i)) for i, (caption, query) in enumerate(items)]
        figures["accuracy"] = np.mean([score for score, _ in completeness.answer(items)])
    if correctness:
        images = [load_picture(example.image) for example, _ in examples]
        pairs = [(image, caption.split(". ")[0] + ".") for image in images for _, caption in examples]
        scores = np.reshape([score for score, _ in correctness.rate(pairs)], (len(images), -1))
        true, false = scores.diagonal()[:, None], scores[~np.eye(len(scores), dtype=bool)]
        figures["auc"] = np.mean((true > false) + (true == false) / 2)
        figures["image_effect"] = np.ptp(scores, axis=0).max()
    return {name: float(value) for name, value in figures.items()}


def report_probe(figures: dict[str, float], models: Mapping[str, str], styles: Collection[str], force: bool) -> None:
    """Print the figures, and refuse a judge that is within about two standard errors of chance."""
    print("Judge probe:", ", ".join(f"{name} {value:.2f}" for name, value in figures.items()), flush=True)
    problems = []
    if figures.get("accuracy", 1) < 0.43:
        problems.append(
            f"the completeness judge {models['completeness']} scores {figures['accuracy']:.2f} on captions that state "
            f"the answer, where chance is 0.25. {_advice('completeness', styles, 'cloze')}"
        )
    if figures.get("image_effect", 1) < 1e-3:
        problems.append(f"the correctness judge {models['correctness']} doesn't see the image: all rate the same.")
    if figures.get("auc", 1) < 0.76:
        problems.append(
            f"the correctness judge {models['correctness']} tells true sentences from false with an AUC of "
            f"{figures['auc']:.2f}, where chance is 0.5. {_advice('correctness', styles, 'yesno')}"
        )
    if problems:
        refuse_unless_forced(
            "A judge failed its probe, so the reward would be noise: " + " Also, ".join(problems), force
        )


def _advice(role: str, styles: Collection[str], easier: str) -> str:
    return "Try a larger model." if easier in styles else f"Small models need --{role}-style {easier}."
