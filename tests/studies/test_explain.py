"""The numbers that `make explain` shows, recomputed from the page."""

import html
import itertools
import math
import pkgutil
import re
import statistics
from dataclasses import replace

import pytest
from pytest import approx

import grpo
from runtime.engine.base import Engine
from runtime.errors import UserError
from studies.explain.__main__ import explain, main

# A random model writes no sentences, so its captions get these texts. Each is with whether it was cut off.
LONG = "There is a very long and winding road that leads up to the <b>old</b> hill. It is wet. A bus waits. It is red."
CAPTIONS = [(LONG, False), ("", False), ("A small dog sleeps on the green sofa today. It has", True), ("A", True)]
GOOD_SENTENCES = {"C1": (1, 4), "C2": (0, 0), "C3": (1, 2), "C4": (0, 1)}  # and all its sentences
DEPARTURES = {
    "soft_completeness": True,
    "sub_captions": "claims",
    "judge_threshold": 0.3,
    "error_cost": 0.2,
    "weights": {"form": 0.25},
    "normalise_terms": True,
    "epsilon_high": 0.28,
    "loss_norm": "token",
    "correctness_style": "score",
}
BARE = {"beta": 0, "divide_by_std": False, "loss_norm": "constant", "completeness_style": "letter"}
SMALL = {
    name: getattr(grpo.PRESETS["small"], name) for name in ("alpha", "soft_completeness", "sub_captions", "weights")
}
SMALL["max_sub_captions"] = 0  # the other cases draw three
NUMBER = r"-?\d+(?:\.\d+)?"


@pytest.fixture
def s(settings):
    sizes = {"images_per_step": 2, "images_per_update": 1, "micro_batch_tokens": 1, "group_size": 4}
    reward = {"soft_completeness": False, "completeness_style": "cloze", "correctness_style": "yesno"}
    return replace(settings, lr=0.002, beta=0.5, max_sub_captions=3, **sizes, **reward)


def tables(text):
    found = []
    for table in re.findall("<table>(.*?)</table>", text, re.DOTALL):
        header, *rows = (
            [html.unescape(cell).strip() for cell in re.split("<t[hd]>", row)[1:]] for row in table.split("<tr")[1:]
        )
        found.append([dict(zip(header, row, strict=True)) for row in rows])
    return found


def column(rows, name):
    return [float(re.match("[-+]?" + NUMBER, row[name])[0]) for row in rows]


def worked(page):
    """The result of each worked formula, once its arithmetic and the origin of its numbers are checked."""
    names = {"exp": math.exp, "sqrt": math.sqrt, "Var": lambda *x: statistics.pvariance(x)}
    names["clip"] = lambda x, low, high: min(max(x, low), high)
    results = {}
    for block in re.finditer("<pre>([^<]+)</pre>", page):
        above = page[: block.start()]
        for line in html.unescape(block[1]).split("\n"):
            if line.endswith(" = 0, as it has no sub-caption to judge"):
                results[line.split(" = ")[0]] = 0
                continue
            name, formula, result = line.rsplit(" = ", 2)
            known = [abs(float(each)) for each in re.findall(r"\d+\.\d+", above)]
            assert {float(each) for each in re.findall(r"\d+\.\d{4,}", formula)} <= {*known, 1e-6}, line
            for sign, python in {"×": "*", "−": "-", "^": "**", "²": "**2", "√": "sqrt"}.items():
                formula = formula.replace(sign, python)
            rounding = 2e-4 + sum(1e-4 / float(each) for each in re.findall(r"/ (0\.\d{6})", formula))
            assert eval(formula, names) == approx(float(result), abs=rounding, rel=2e-4), line
            above += " " + line
            results[name] = float(result)
    return results


def standardised(values, s):
    """The advantages, and how far the rounding of the values can move them."""
    std = max(statistics.stdev(values), 1e-6) if s.divide_by_std else 1
    return [(each - statistics.mean(values)) / std for each in values], 2e-4 / std * (len(set(values)) > 1) + 1e-4


@pytest.mark.parametrize("changes", [{}, SMALL, DEPARTURES, BARE], ids=["paper", "small", "departures", "bare"])
def test_each_number_follows_from_those_above_it(s, changes, capsys, monkeypatch):
    def generate(*arguments, real=Engine.generate):
        return [
            [replace(each, text=text, truncated=cut) for each, (text, cut) in zip(group, CAPTIONS, strict=True)]
            for group in real(*arguments)
        ]

    monkeypatch.setattr(Engine, "generate", generate)
    explain(s := replace(s, **changes))
    page, printed = (s.out / "step.html").read_text(), capsys.readouterr().out
    queries, captions, options, answers, grades, ratings, mix, *rest = tables(page)
    compared, followed, losses, *tokens, moved, sampler = rest
    result, names = worked(page), [row["caption"] for row in captions]
    assert [row["text"] for row in captions] == [text for text, _ in CAPTIONS] and "<b>old" not in page
    assert column(queries, "chance") == approx([2 / 3] * 3, abs=1e-4)

    # Completeness. The prompt that is shown is the first caption's, with the first query.
    drawn, (right, *answers) = [row for row in queries if row["drawn"]], answers
    prompts = [html.unescape(each) for each in re.findall("<samp>(.*?)</samp>", page, re.DOTALL)]
    assert LONG in prompts[0] and drawn[0]["question"] in prompts[0]
    chances = dict(zip("wxyz", column(options, "probability"), strict=True))
    assert sum(chances.values()) == approx(1, abs=3e-4)
    pick, answer = max(chances, key=chances.get), drawn[0]["answer"]
    first = f"{chances[answer]:.4f}" if s.soft_completeness else int(pick == answer)
    assert answers[0][drawn[0]["query"]] == f"{first} ({pick})"
    outcomes = {row["query"]: column(answers, row["query"]) for row in drawn}
    for query, (c, row) in itertools.product(drawn, enumerate(answers)):
        score, reason = outcomes[query["query"]][c], row[query["query"]].partition(" ")[2]
        assert right[query["query"]] == query["answer"]
        if c == 1 or (c == 3 and s.sub_captions != "sentences"):
            assert (score, reason) == (0, "(nothing to read)")
        elif not s.soft_completeness:
            assert reason[1:-1] in "wxyz" and score == (reason == f"({query['answer']})")
    terms = {"completeness": [statistics.mean(each) for each in zip(*outcomes.values(), strict=True)]}

    # Correctness
    judged = [row for row in ratings if row["score"] != "not drawn"]
    assert len(ratings) - len(judged) == bool(s.max_sub_captions) and prompts[1].endswith(judged[0]["sub-caption"])
    assert all(judged[0][f"P({row['option']})"] == row["probability"] for row in grades)
    assert result["the first score"] == float(judged[0]["score"])
    for row in judged:
        x = sum(i * float(row[f"P({grade['option']})"]) for i, grade in enumerate(grades)) / (len(grades) - 1)
        true, false = x / s.judge_threshold, (1 - x) / (1 - s.judge_threshold)
        assert float(row["score"]) == approx(true / (true + false), abs=4e-4)
    terms["correctness"] = []
    for name in names:
        own = [row for row in judged if row["caption"] == name]
        errors = sum(max(1, len(row["sub-caption"].split()) / 10) * (1 - float(row["score"])) for row in own)
        mean = statistics.mean(column(own, "score") or [0])
        terms["correctness"].append((1 - s.error_cost) ** errors if own and s.error_cost else mean)

    # The reward and the advantage
    if s.weights:
        for name, (good, sentences) in GOOD_SENTENCES.items():
            assert f"form({name}) = {good} / max(2, {sentences})" in page
        terms["form"] = [1 / 4, 0, 1 / 2 / 2, 0]
    weights = {"completeness": s.alpha, "correctness": 1 - s.alpha, **s.weights}
    terms["R"] = [sum(weight * terms[term][c] for term, weight in weights.items()) for c in range(4)]
    for term, values in terms.items():
        assert column(mix, term) == column(moved, term) == approx(values, abs=2e-4)
        assert column(mix, term) == [result[f"{term}({name})"] for name in names]
    mixed = weights if s.normalise_terms else {"R": 1}
    parts = [(weight, *standardised(column(mix, term), s)) for term, weight in mixed.items()]
    advantages = [result[f"A({name})"] for name in names]
    expected = [sum(weight * values[c] for weight, values, _ in parts) for c in range(4)]
    assert advantages == column(compared, "A") == column(moved, "A")
    assert advantages == approx(expected, abs=sum(rounding for *_, rounding in parts))

    # The loss, and what the update did
    lengths, high = column(captions, "tokens"), 1 + (s.epsilon_high or s.epsilon)
    spans = [re.findall(r'<span title="(.*?)"( class=clipped)?', each) for each in page.split("<p><b>C")[1:]]
    for c, (rows, advantage) in enumerate(zip(tokens, advantages, strict=True)):
        weight = 1 / {"caption": 4 * len(rows), "token": sum(lengths), "constant": 4 * s.max_new_tokens}[s.loss_norm]
        assert len(rows) == lengths[c] and float(losses[c]["weight"]) == approx(weight, abs=1e-6)
        for row, (_, underlined) in zip(rows, spans[c], strict=True):
            d = float(row["log π_old"]) - float(row["log π"])  # π_ref is π_old in the first step
            ratio, kl = math.exp(-d), math.exp(d) - d - 1
            gain = min(ratio * advantage, min(max(ratio, 1 - s.epsilon), high) * advantage)
            assert [float(row["ρ"]), float(row.get("KL", kl))] == approx([ratio, kl], abs=2e-4, rel=2e-4)
            assert float(row["loss"]) == approx(weight * (s.beta * kl - gain), abs=2e-5, rel=2e-4)
            assert bool(row["clipped"]) == bool(underlined) == (gain < ratio * advantage)
        assert losses[c]["clipped tokens"] == f"{sum(bool(row['clipped']) for row in rows)} of {len(rows)}"
        assert float(losses[c]["loss"]) == approx(sum(column(rows, "loss")), abs=1e-5)
        before, change = sum(column(rows, "log π")), sum(float(move) for move, _ in spans[c])
        shown = [float(moved[c][name]) for name in ("log π before", "log π after", "change")]
        assert shown == approx([before, before + change, change], abs=2e-3)
    assert followed == tokens[int(re.search(r"Follow C(\d)", page)[1]) - 1] and any(row["clipped"] for row in followed)
    assert result["loss"] == approx(sum(column(losses, "loss")), abs=1e-5) and f"{result['loss']:+.6f}" in printed

    # The sampler
    after = [1 + s.variance_weight * statistics.pvariance(outcomes.get(row["query"], [0])) for row in queries]
    assert column(sampler, "c before") == [1] * 3 and column(sampler, "c after") == approx(after, abs=2e-4)
    assert column(sampler, "next chance") == approx([2 * each / sum(after) for each in after], abs=2e-4)
    assert result["scale"] == approx(2 / sum(after), abs=2e-4)

    assert "data:image/jpeg" in page and "departs from the paper's in --alpha" in printed
    for name in ", ".join(re.findall("<code>(.*?)</code>", page)).split(", "):
        assert callable(pkgutil.resolve_name(name))


def test_the_default_reward_is_the_papers_whatever_small_is(monkeypatch):
    seen = []
    monkeypatch.setattr("studies.explain.__main__.explain", seen.append)
    main([])
    main(["--preset", "small"])
    (default, small), paper = seen, grpo.PRESETS["paper"]
    assert default.reward_rules == paper.reward_rules and small.reward_rules == grpo.PRESETS["small"].reward_rules
    assert (default.soft_completeness, default.judge_threshold, default.normalise_terms) == (False, 0.5, False)


def test_the_papers_models_are_refused_without_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("studies.explain.__main__.explain", pytest.fail)
    with pytest.raises(UserError, match="no GPU"):
        main(["--preset", "paper"])


def test_a_small_update_moves_the_captions_with_their_advantages(s):
    explain(replace(s, lr=2e-5))
    moved = tables((s.out / "step.html").read_text())[-2]
    assert statistics.correlation(column(moved, "A"), column(moved, "change")) > 0.5


def test_a_judge_that_has_no_room_is_the_reason_for_its_zeros(s, monkeypatch):
    monkeypatch.setattr(Engine, "choose", lambda _, prompts, options: [None] * len(prompts))
    explain(s)
    page = (s.out / "step.html").read_text()
    answers, ratings = tables(page)[2:4]
    cells = [cell for row in answers[1:] for cell in list(row.values())[1:]] + [row["score"] for row in ratings]
    assert set(cells) - {"not drawn"} == {"0 (too long for the judge)"} and "Ask the" not in page
    assert [worked(page)[f"A(C{c})"] for c in (1, 2, 3, 4)] == [0] * 4


def test_it_leaves_a_folder_of_other_files_alone(s):
    s.out.mkdir()
    (s.out / "step.html").write_text("mine")
    with pytest.raises(UserError, match="a folder of its own"):
        explain(s)


@pytest.mark.parametrize("words", ["--check", "--plan 8x80", "--steps 3", "--processes 2", "--shuffle-rewards"])
def test_a_flag_without_effect_is_refused(words, tmp_path):
    with pytest.raises(UserError, match=f"takes no {words.split()[0]}$"):
        main([*words.split(), "--out", str(tmp_path)])
