"""How a rank's groups are dealt into forward passes."""

import numpy as np
import pytest

import grpo
from runtime.engine.packing import Continuation, fill_passes, make_rows

BUDGET = grpo.PRESETS["paper"].micro_batch_tokens


def passes(lengths):
    """For groups of these caption lengths, each about an image of 1,024 tokens."""
    prompt = [0] * 1040
    captions = [Continuation(g, prompt, [c + 1] * n) for g, own in enumerate(lengths) for c, n in enumerate(own)]
    return fill_passes(make_rows(dict(enumerate(captions)), BUDGET), BUDGET, lambda row: 1024)


@pytest.mark.parametrize("mean", [200, 500, 650])
def test_the_slowest_rank_has_little_more_work_than_the_mean(mean):
    """The paper's sizes: 8 ranks of 16 groups an update. An image's captions are alike in length, and images differ."""
    random, slowest, ideal = np.random.default_rng(0), 0, 0
    for _ in range(4):
        lengths = (mean * random.lognormal(0, 0.25, (8, 16, 1)) * random.lognormal(0, 0.15, (8, 16, 5))).clip(1, 1024)
        work = [
            [sum(len(row.ids) for row in each.rows) for each in passes(own)] for own in lengths.astype(int).tolist()
        ]
        slowest += sum(max(own[i] for own in work if i < len(own)) for i in range(max(map(len, work))))
        ideal += (8 * 16 * 1040 + (lengths.astype(int) - 1).sum()) / 8  # with each image read once
    assert 1 <= slowest / ideal <= 1.1


def test_the_longest_group_stays_whole_and_short_ones_never_fill_a_pass_with_images():
    assert [len(each.members) for each in passes([[1024] * 5, [3] * 5, [3] * 5])] == [5, 5, 5]
