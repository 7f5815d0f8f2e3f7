"""Prism, Hallucinations and CapArena, with scripted judges and values worked by hand."""

import pytest

from eval import arena, hallucination, prism
from metrics.answers import match_answer
from metrics.benchmarks.references import OpenQuestion
from metrics.results.folder import summarise_items
from metrics.results.intervals import OVERALL
from runtime.data.queries import Query
from tests.evaluation import Scripted, case, overall


@pytest.mark.parametrize(
    ("rule", "reply", "answers", "score"),
    [
        ("relaxed", "105", ["100"], 1),
        ("relaxed", "1.05", ["1"], 1),
        ("relaxed", "105.1", ["100"], 0),
        ("relaxed", "-96", ["-100"], 1),
        ("relaxed", "25%", ["0.25"], 1),
        ("relaxed", "25%", ["25"], 0),
        ("relaxed", "0", ["0"], 1),
        ("relaxed", "0.0", ["0"], 0),
        ("relaxed", "0", ["0.0"], 1),
        ("relaxed", "0.125", ["0,125"], 1),
        ("relaxed", "1.25", ["1,250"], 0),
        ("relaxed", "YES", ["yes"], 1),
        ("relaxed", "NaN", ["nan"], 1),
        ("relaxed", "Peru.", ["Peru"], 1),
        ("relaxed", '**"Peru."**', ["Peru"], 1),
        ("relaxed", "U.S", ["U.S."], 1),
        ("relaxed", "7.25.", ["7.3"], 1),
        ("relaxed", "40%.", ["0.4"], 1),
        ("relaxed", "40 percent", ["0.4"], 1),
        ("relaxed", "0.", ["0"], 1),
        ("relaxed", "1,204,000", ["1200000"], 1),
        ("relaxed", "1204", ["1,200"], 1),
        ("relaxed", "1,2", ["12"], 0),
        ("relaxed", "0,125", ["125"], 0),
        ("relaxed", "−$3.1 billion.", ["-3"], 1),
        ("relaxed", "$3.1", ["-3"], 0),
        ("relaxed", "80 km/h", ["80"], 1),
        ("relaxed", "80 or 90", ["80"], 0),
        ("relaxed", "6", ["6 years"], 1),
        ("relaxed", "6 months", ["6 years"], 0),
        ("relaxed", "€6", ["$6"], 0),
        ("relaxed", "1970s", ["1960s"], 0),
        ("relaxed", "1950", ["2010"], 1),  # as in the published rule
        ("anls", "Kitten", ["sitting"], 4 / 7),
        ("anls", "abxy", ["abcd"], 0.5),
        ("anls", "axyz", ["abcd"], 0),
        ("anls", "new  york", ["boston", "New York"], 1),
        ("contains", "It says OPEN late", ["open"], 1),
        ("contains", "op en", ["open"], 0),
        ("contains-maths", "x^2+Y", ["x ^ 2 + Y"], 1),
        ("contains-maths", "x^2+y", ["x ^ 2 + Y"], 0),
    ],
)
def test_answer_rules(rule, reply, answers, score):
    assert match_answer(reply, answers, rule) == pytest.approx(score)


def test_prism_averages_data_sets_plainly_and_never_shows_the_image():
    first, second = Query("Which?", ("x", "y"), 0), Query("Which?", ("x", "y"), 1)
    cases = [case("c", "1", "big", questions=[first, first, second]), case("c", "2", "big", questions=[first])]
    cases.append(case("c", "3", "small", questions=[second]))
    judge = Scripted(lambda ask: "A")
    items = prism(cases, judge, "judge")
    result = summarise_items(items, {})
    assert [result[name]["accuracy"] for name in ("big", "small", OVERALL)] == [3 / 4, 0, 3 / 8]
    assert items[0].missed == ["Which? (y)"]
    assert not any(ask.image for ask in judge.asks)


def test_prism_scores_open_questions_by_rule_or_by_grader():
    questions = [
        OpenQuestion("How tall?", ("100",), "relaxed"),
        OpenQuestion("Which city?", ("sitting",), "anls"),
        OpenQuestion("Which line?", ("the red one",), "judge"),
    ]
    replies = {"Given answer: red": "Yes", "tall": {"answer": "103"}, "city": {"answer": "kitten"}}
    judge = Scripted(lambda ask: next((v for k, v in replies.items() if k in ask.text), {"answer": "red"}))
    result = overall(prism([case("c", questions=questions)], judge, "judge"), "prism")
    assert (result["accuracy"], result["replies"]) == (pytest.approx((1 + 4 / 7 + 1) / 3), 4)
    assert (
        overall(prism([case("c", questions=questions)], judge, "judge", scoring="contains"), "prism")["accuracy"] == 0
    )


def test_cloze_closes_options_that_begin_alike():
    judge = Scripted(lambda ask: {"answer": "black and white."})
    cases = [case("c", questions=[Query("Colour?", ("black", "black and white"), 1)])]
    assert overall(prism(cases, judge, "judge", style="cloze"), "prism")["accuracy"] == 1
    assert judge.asks[0].choices == ("black.", "black and white.")


def test_a_refusal_is_counted_and_not_read_as_a_letter():
    questions = [Query(text, tuple("wxyz"), 2) for text in ("Easy?", "Hard?")]
    judge = Scripted(lambda ask: "Cannot tell" if "Hard?" in ask.text else {"answer": "A"})
    result = overall(prism([case("{question} {0}", questions=questions)], judge, "judge"), "prism")
    assert (result["accuracy"], result["counts"]["accuracy"], result["unparsed"]) == (0, 1, 1)
    assert "{question} {0}" in judge.asks[0].text


def test_hallucination_by_caption_and_pooled():
    cases = [case("A cat. A ghost. A mat. A rug.", "1"), case("A ghost.", "2"), case("", "3")]
    items = hallucination(cases, Scripted(lambda ask: "No" if "ghost" in ask.text else "Yes"), "judge", "sentences")
    result = overall(items, "hallucination")
    assert (result["correct"], result["correct_pooled"]) == ((3 / 4 + 0) / 2, 3 / 5)
    assert (result["empty_captions"], result["length"], items[0].doubted) == (1, 10 / 3, ["A ghost."])


def test_hallucination_with_a_splitter_and_a_human_description():
    def script(ask):
        if not ask.image:
            return "no JSON" if "garbled" in ask.text else {"propositions": ["It is red", "It is round", "It is red"]}
        return "Yes" if "by a person" in ask.text and "red" in ask.text else "No"

    cases = [case("A red ball", "1", descriptions=["by a person"]), case("garbled", "2")]
    result = overall(hallucination(cases, Scripted(script), "judge", "splitter"), "hallucination")
    assert (result["correct"], result["counts"]["correct"], result["unparsed"], result["replies"]) == (0.5, 1, 1, 4)
    assert (
        overall(hallucination(cases, Scripted(script), "judge", "splitter", descriptions=False), "hallucination")[
            "correct"
        ]
        == 0
    )


@pytest.mark.parametrize("propositions", [[], [" "]])
def test_a_split_into_nothing_is_counted(propositions):
    result = overall(
        hallucination([case("A ghost.")], Scripted(lambda ask: {"propositions": propositions}), "j", "s"),
        "hallucination",
    )
    assert (result["correct"], result["unparsed"]) == (None, 1)


def test_a_models_caption_is_no_evidence():
    cases = [case("Ours", descriptions=["Ours"]), case("Ours", descriptions=["Theirs"], by_model=True)]
    hallucination(cases, judge := Scripted(lambda ask: "Yes"), "judge", "sentences")
    assert [ask.text for ask in judge.asks] == ['Is "Ours" true of this image? Answer yes or no.'] * 2


def prefers_more_stars(ask):
    first, second = (ask.text.split(f"Caption {letter}: ")[1].split("\n")[0].count("*") for letter in "AB")
    return "C" if first == second else "A" if first > second else "B"


def test_arena_averages_baselines():
    rivals = [("weak", "*"), ("weak", "*"), ("weak", "**"), ("strong", "***")]
    cases = [case("**", str(i), baselines={name: text}) for i, (name, text) in enumerate(rivals)]
    items = arena(cases, Scripted(prefers_more_stars), "judge")
    assert [item.missed for item in items] == [[], [], [], ["lost to strong: ***"]]
    result = overall(items, "arena")
    assert (result["arena/weak"], result["arena/strong"], result["disagreement"]) == (2 / 3, -1, 0)
    assert (result["arena"], result["counts"]["arena"]) == (pytest.approx(-1 / 6), 4)


def test_arena_exposes_a_judge_that_goes_by_position():
    cases = [case("ours", baselines={"M": "theirs"})]
    result = overall(arena(cases, Scripted(lambda ask: "A"), "judge"), "arena")
    assert (result["arena"], result["disagreement"]) == (0, 1)
    result = overall(arena(cases, Scripted(lambda ask: "A" if "A: ours" in ask.text else "Hmm"), "judge"), "arena")
    assert (result["arena"], result["unparsed"]) == (None, 1)


def test_a_plain_captions_file_is_a_baseline_and_not_a_guide():
    judge = Scripted(prefers_more_stars)
    assert overall(arena([case("**", dataset="base", descriptions=["*"])], judge, "judge"), "arena")["arena/base"] == 1
    assert not any("guide" in ask.text for ask in judge.asks)
    assert judge.asks[0].choices == ("A", "B", "C")
