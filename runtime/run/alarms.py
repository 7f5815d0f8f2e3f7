"""What stops a run that has gone wrong, on all ranks, before the fault reaches the sampler or a checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runtime.cluster import Cluster
from runtime.errors import UserError, refuse_unless_forced, warn

GAP_WARNING, GAP_LIMIT = 0.1, 1.0  # in nats a token. No GPU has tested them
_SKIPS_IN_A_ROW = 5


@contextmanager
def together(cluster: Cluster) -> Iterator[None]:
    """A `UserError` on any rank is raised on all. No collective call may follow it within the block."""
    problems = []
    try:
        yield
    except UserError as error:
        problems.append(str(error))
    if problems := cluster.gather(problems):
        raise UserError(problems[0])


class Alarms:
    """Watches the updates' figures, which are the same on all ranks."""

    def __init__(self, force: bool = False) -> None:
        self._force = force
        self.skipped_in_a_row = 0

    def check(self, figures: dict[str, Any]) -> None:
        """Takes out the figures that are only for this, and adds the count that a resume goes on from."""
        gaps = figures.pop("gap_by_rank")
        if not math.isfinite(figures["logprob_gap"] or 0):
            raise UserError(
                "The trainer's forward pass gave a log-prob that isn't a finite number. Its weights have diverged, or "
                "a kernel is faulty. Try a lower --lr or --precision fp32, with another --out"
            )
        if not math.isfinite(figures["kl"] or 0):
            raise UserError("The reference model gave a log-prob that isn't a finite number, so KL would do nothing")
        for norm in figures.pop("grad_norms"):
            self.count_update(norm)
        figures["skipped_in_a_row"] = self.skipped_in_a_row

        gap = max(gaps)  # the mean would hide one faulty card among eight
        where = f" on rank {gaps.index(gap)}" if len(gaps) > 1 else ""
        problem = (
            f"logprob_gap is {gap:.3g} a token{where}, so the engine samples from another distribution than the one "
            "that is trained. A kernel may be faulty: in another --out, try --no-cuda-graphs or --engine transformers."
        )
        if gap > GAP_LIMIT:
            refuse_unless_forced(problem, self._force)
        elif gap > GAP_WARNING:
            warn(f"{problem} Above {GAP_LIMIT:g} the run stops, unless --force is given.")

    def count_update(self, grad_norm: float) -> None:
        self.skipped_in_a_row = 0 if math.isfinite(grad_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == _SKIPS_IN_A_ROW:
            raise UserError(
                f"{_SKIPS_IN_A_ROW} updates in a row were skipped, because their gradient wasn't finite. Check any "
                "change to the loss, or try a lower --lr, with another --out"
            )


def warn_if_nothing_clips(images_in_a_step: int, images_per_update: int) -> None:
    """For a run that sets ε."""
    if images_per_update >= images_in_a_step:
        warn(
            f"--epsilon and --epsilon-high have no effect here. A step's {images_in_a_step} images make one update, so "
            f"the ratio is always 1 and nothing clips. Try --images-per-update {max(1, images_in_a_step // 4)}"
        )
