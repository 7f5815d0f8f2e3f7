"""`compare` at matched length."""

import json
from pathlib import Path

import pytest
from pytest import approx

import eval as evaluation
from metrics.chair import chair
from metrics.items import Item, first_words, scored
from metrics.results.compare import comparison
from metrics.results.folder import Result
from metrics.results.matching import match_lengths, matched_table
from runtime.errors import UserError
from tests.evaluation import METRICS, Scripted, case, coco, run, write


def compared(command, *sides):
    return comparison(
        [Result(Path(name), METRICS[command], name, {}, "", own, {}) for name, own in zip("ab", sides, strict=True)]
    )


def matched(command, *sides):
    return match_lengths(compared(command, *sides))[0]


def values(scores):
    return {name: each.value for name, each in scores.items()}


def test_a_gain_that_is_only_a_shorter_caption_vanishes_and_a_real_one_stays(tmp_path, capsys):
    names = [f"{i}.png" for i in range(4)]
    data = write(tmp_path / "instances.json", coco({name: ["dog", "bed"] for name in names}))
    texts = {"base": "A dog, a cat and then a bus.", "shorter": "A dog, a cat.", "better": "A dog, a bed."}
    for model, text in texts.items():
        captions = write(tmp_path / f"{model}.jsonl", [{"image": name, "caption": text} for name in names])
        run("chair", "--data", data, "--captions", captions, "--out", tmp_path / model)
    run("compare", *(tmp_path / model for model in texts), "--out", tmp_path / "c")

    figures = json.loads((tmp_path / "c" / "compare.json").read_text())["chair"]
    assert [each["chair_i"]["value"] for each in figures["differences"]] == approx([-1 / 6, -2 / 3])
    assert [each["differences"]["chair_i"]["value"] for each in figures["length_matched"]] == approx([0, -1 / 2])
    assert [each["first"]["length"]["value"] for each in figures["length_matched"]] == [4, 4]
    outputs = [
        capsys.readouterr().out,
        *((tmp_path / "c" / name).read_text() for name in ("compare.md", "report.html")),
    ]
    assert all("chair, at matched length" in each and "too few images" in each for each in outputs)


def test_a_cut_inside_a_name_invents_no_object():
    long, short = (chair([case(text, objects={"elephant"})]) for text in ("A baby elephant stands.", "An elephant."))
    assert values(matched("chair", long, short).first)["chair_s"] == 0


def test_a_cut_counts_no_mention_from_beyond_it():
    texts = ("A man in an orange shirt waits for a bus.", "A man stands very still.")
    assert values(matched("chair", *(chair([case(text, objects={"person"})]) for text in texts)).first)["chair_i"] == 0


@pytest.mark.parametrize(("words", "chair_i"), [(1, (0, 0)), (4, (1, 1)), (7, (1, 1)), (10, (1, 2))])
def test_a_result_of_the_first_release_is_cut_by_todays_words(words, chair_i):
    """It counted "someone" and "tie-dye", and not "desk"."""
    details = {"mentions": ["person", "tie", "dog"], "truth": ["dog"]}
    item = scored(case("Someone at a desk in tie-dye pats a dog slowly."), {}, details=details)
    assert METRICS["chair"].cut(item, words).ratios["chair_i"] == chair_i


def test_a_cut_counts_the_mentions_that_were_saved():
    (item,) = chair([case("Someone left a toaster oven by a desk.", objects={"oven"})])
    assert [METRICS["chair"].cut(item, words).ratios["chair_i"] for words in (3, 5, 8)] == [(0, 0), (0, 1), (1, 2)]


def test_a_repeat_under_another_heading_has_its_share_of_the_caption():
    judge = Scripted(lambda ask: "No" if "Far" in ask.text else "Yes")
    text = "**Near hut**\n- It has a red door\n**Far hut**\n- It has a red door"
    (item,) = evaluation.hallucination([case(text)], judge, "", "sentences")
    assert [METRICS["hallucination"].cut(item, words).ratios["correct_pooled"] for words in (7, 14)] == [(1, 1), (1, 2)]


def test_a_data_set_with_one_pair_weighs_as_one_pair():
    def side(score):
        return [*items(*[(10, 1)] * 9), scored(case("word", "z.png", "other"), {"accuracy": (score, 1)})]

    result = matched("prism", side(0), side(1))
    assert values(result.differences)["accuracy"] == values(result.before)["accuracy"] == approx(0.1)


def test_propositions_beyond_the_cut_are_not_counted():
    judge = Scripted(lambda ask: "No" if "ghost" in ask.text else "Yes")
    texts = ("A dog sits. A ghost waves. A ghost sings. A ghost flies.", "A dog sits. A ghost waves hard.")
    result = matched("hallucination", *(evaluation.hallucination([case(t)], judge, "", "sentences") for t in texts))
    assert values(result.first) == {"correct": 0.5, "correct_pooled": 0.5, "length": 6}
    assert values(result.differences) == {"correct": 0, "correct_pooled": 0, "length": 1}


@pytest.mark.parametrize(
    "looping",
    [
        "A dog sits. A ghost waves." + " A ghost waves." * 8,
        "A dog sits. A ghost waves. " + "A dog sits! " * 8,
        "A dog sits. A ghost waves." + "".join(f"\n{i}. A ghost waves." for i in range(1, 20)),
    ],
)
def test_a_caption_that_loops_keeps_its_propositions_where_it_made_them(looping):
    judge = Scripted(lambda ask: "No" if "ghost" in ask.text else "Yes")
    texts = (looping, "A dog sits. A ghost waves.")
    result = matched("hallucination", *(evaluation.hallucination([case(t)], judge, "", "sentences") for t in texts))
    assert values(result.differences) == {"correct": 0, "correct_pooled": 0, "length": 0}


def items(*lengths_and_scores):
    return [
        scored(case("word " * words, f"{i}.png"), {"accuracy": (score, 1)})
        for i, (words, score) in enumerate(lengths_and_scores)
    ]


def test_other_metrics_keep_the_pairs_of_about_equal_length():
    result = matched("prism", items((10, 0), (10, 0), (10, 1), (0, 0)), items((8, 1), (7, 1), (12, 1), (0, 1)))
    assert (result.method, result.pairs, result.of) == ("near", 2, 4)
    assert values(result.differences) == {"accuracy": 0.5, "length": 0}


def test_with_no_pair_the_table_says_what_to_do():
    both = compared("prism", items((50, 1)), items((5, 0)))
    text = matched_table(both, match_lengths(both)).text()
    assert "0 of 1 pairs" in text and "--max-new-tokens" in text and "accuracy" not in text


def test_one_greedy_caption_meets_every_sample():
    samples = [each for score in (0, 0, 1) for each in items((10, score))]
    assert values(matched("prism", items((10, 1)), samples).differences)["accuracy"] == approx(-2 / 3)


def test_samples_count_equally_whatever_their_numbers():
    def samples(*scores):
        return [each for score in scores for each in items((10, score))]

    alike = items((10, 1), (10, 1))[1:] * 3
    result = matched("prism", samples(1, 0) + alike, samples(0, 0, 0) + alike)
    assert result.differences["accuracy"].value == approx(3 / 6 - 4 / 5) == result.before["accuracy"].value


def test_a_gap_in_length_that_remains_is_pointed_out():
    def notes(words):
        both = compared("prism", items((50, 1)), items((words, 1)))
        return matched_table(both, match_lengths(both)).text()

    assert "still differ by 9.0 words" in notes(41) and "still differ" not in notes(49)


def test_results_without_captions_have_no_such_view_and_lost_verdicts_are_named():
    assert match_lengths(compared("judges", *[[Item("set", "a.png", {"chance": (1, 4)})]] * 2)) == []
    with pytest.raises(UserError, match=r"lacks the verdicts on '0\.png'"):
        matched("chair", items((3, 1)), items((3, 1)))


def test_first_words():
    assert [first_words("A red, big bus.", n) for n in (1, 2, 4, 9)] == ["A", "A red,", *["A red, big bus."] * 2]
    assert first_words("一只狗", 2) == "一只"
