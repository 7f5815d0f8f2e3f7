"""A word that only the completeness judge read would be a place to invent for free."""

import itertools
import random
import re

import pytest

from judges import Judges, Verdict
from rewards import Group, score_groups
from runtime.cluster.loader import LoadedExample
from runtime.data import Example
from runtime.data.queries import Query
from runtime.engine import Completion

# Each @ becomes a word that the caption has nowhere else, and each % such a number.
WORDS = (
    *("dog", "cat", "person", "man", "car", "bus", "tree", "table", "key", "object", "title"),
    *("note", "caption", "red", "blue", "green", "white", "black", "one", "two", "three", "ten"),
)
LINES = (
    *("{}", "{}", "{}.", "{}:", "# {}", "## {}", "### {} ###", "{}\n===", "{}\n---", "**{}**", "__{}__", "> {}"),
    *("**{}:** {}", "**{}** ({}): {}", "*{}* - {}", "- {}", "- {}:", "- **{}**", "- **{}:** {}", "  - {}", "\t{}"),
    *("1. {}", "2. {}", "%. {}", "### %. {}", "(%) {}", "%.", "- [ ] {}", "```{}", "```", "![{}]({})", "~~{}~~"),
    *("| {} | {} |", "| {} | {} |\n|---|---|", "| %. | {} | {} |", "|---|", "---", "", "", "Here is {}:", "{}：{}。"),
)
PHRASES = (
    *("@", "@", "a @", "A @ sits", "Details", "Summary", "the image", "...", "", "%", "@? %. @", "@. @", "no @ or @"),
    *("There is a @, a @ and @s", "On the @ we can see a @, @ and @", "The @ is @ and has a @", "A @ and a @ are @"),
    *("The image shows a scene with a @", "The @ has @s, including a @ and a @", "a @ is @, and the @ is @", '"@"'),
    *("The @ is a @ and a @", "@ @", "Main @", "There is a @ and a @, adding @", "It has a mix of @s and @s"),
)
FRAMING = {"details", "summary", "the", "image", "here", "is", "are", "there", "we", "can", "see", "shows", "a"}
FRAMING |= {"scene", "with", "and", "1", "2"}  # and a list's own numbers


class Recorder:
    def __init__(self):
        self.read, self.rated = [], []

    def answer(self, items):
        self.read += [caption for caption, _ in items]
        return [Verdict(1.0)] * len(items)

    def rate(self, items):
        self.rated += [sub_caption for _, sub_caption in items]
        return [Verdict(1.0)] * len(items)


def judged(text, unit, truncated=False, limit=0, seed=0):
    judge, query = Recorder(), Query("Which?", ("bus", "car"), 0)
    item = LoadedExample(0, 0, Example("a.jpg", "a.jpg", (query,)), None)
    group = Group(item, [Completion(None, [1], [2], text, [], truncated)], [0], seed)
    score_groups([group], Judges(judge, judge), 0.5, limit, {}, unit, None)
    return judge


def words(texts):
    return set(re.findall(r"[a-z\d]+", " ".join(texts).lower()))


def random_caption(draw):
    lines = [draw.choice(LINES).format(*draw.choices(PHRASES, k=3)) for _ in range(draw.randint(1, 6))]
    numbers = itertools.count(10, 2)  # none counts on from another
    unused = itertools.chain(draw.sample(WORDS, len(WORDS)), (f"cup{number}" for number in numbers))
    return re.sub("[@%]", lambda mark: str(next(unused if mark[0] == "@" else numbers)), "\n".join(lines))


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("unit", ["sentences", "claims", "phrases"])
def test_the_correctness_judge_gets_every_word_that_the_completeness_judge_reads(unit, truncated):
    draw, read = random.Random(0), 0
    for _ in range(500):
        text = random_caption(draw)
        judge = judged(text[: draw.randint(0, len(text))] if truncated else text, unit, truncated)
        assert words(judge.read) - FRAMING <= words(judge.rated), text
        read += len(words(judge.read) - FRAMING)
    assert read > 500


@pytest.mark.parametrize("unit", ["sentences", "claims", "phrases"])
@pytest.mark.parametrize(
    "heading", [*WORDS, "Photo", "The main subject is a picture", "The object is a key and a photo"]
)
def test_a_heading_that_names_a_thing_a_colour_or_a_number_is_judged(heading, unit):
    assert words([heading]) <= words(judged(f"## {heading}\nIt rains.", unit).rated)


@pytest.mark.parametrize("unit", ["sentences", "claims", "phrases"])
def test_a_limit_leaves_every_sub_caption_within_reach(unit):
    text = "## Three elephants\n### Details\n## Road\nThere is a bus, a van and a cart. It is day.\n\n**A piano:** ..."
    drawn = {each for seed in range(40) for each in judged(text, unit, limit=2, seed=seed).rated}
    assert drawn == set(judged(text, unit).rated) and {"elephants", "piano"} <= words(drawn)
