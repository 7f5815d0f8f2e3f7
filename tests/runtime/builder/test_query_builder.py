import base64
import json
import os
import re
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance
from pytest import approx

import cccaption
from cccaption import _Candidate, _flaw, _QuerySet, diversity, least_contributing
from judges import PROMPTS
from runtime.builder.interviews import INTERVIEW_PROMPTS, hold_interviews
from runtime.builder.photos import select_photos
from runtime.builder.quizzes import Order, read_quiz
from runtime.chat.asks import Reply
from runtime.chat.models import ChatModels
from runtime.data import load_dataset
from runtime.data.copies import Gallery, take_fingerprint
from runtime.data.images import load_image
from runtime.data.prompts import read_prompts
from runtime.data.queries import Query
from runtime.data.splits import captioned_examples
from runtime.files import read_lines
from runtime.seeds import random_stream
from tests.evaluation import Endpoint, paint, summary, write
from tests.runtime.builder.pictures import copied, draw, numbers

X, Y, Z = np.eye(3)
NEAR_X = np.array([0.8, 0.6, 0])  # its cosines with X, Y and Z


def test_diversity_by_hand():
    assert diversity(np.eye(10)) == 0
    assert diversity(np.array([X, Y, NEAR_X])) == approx((0 + 0.64 + 0.36) / 3 - (1.4 / 3) ** 2)
    assert diversity(np.array([X])) == diversity(np.array([])) == diversity(np.array([X, NEAR_X])) == 0


def test_duplicates_raise_diversity():
    assert diversity(np.array([X] * 5 + [Y] * 5)) == approx(20 / 45 * 25 / 45) == approx(0.247, abs=1e-3)


def test_the_least_contributing_query_by_hand():
    # Without each in turn, the cosines are (0, 0.6, 0), (0, 0.8, 0), (0, 0.8, 0.6) and (0, 0, 0).
    rows = np.array([X, Y, Z, NEAR_X])
    assert [diversity(np.delete(rows, i, 0)) for i in range(4)] == approx([0.08, 0.1422, 0.1156, 0], abs=1e-4)
    assert least_contributing(rows) == 1


EMBEDDINGS = {}


def candidates(**rows):
    made = {_Candidate(Query(name, tuple("wxyz"), 0), "g"): row for name, row in rows.items()}
    EMBEDDINGS.update(made)
    return list(made)


def names(own):
    return "".join(each.query.question for each in own)


def test_the_loop_by_hand():
    state = _QuerySet("image", held=candidates(x=X, y=Y))
    state.settle(EMBEDDINGS, 3, 0.1)
    assert (names(state.held), names(state.best), state.finished) == ("xy", "xy", False)
    state.held += candidates(z=Z)
    state.settle(EMBEDDINGS, 3, 0.1)  # full, with V = 0
    assert (names(state.held), names(state.best), state.finished) == ("yz", "xyz", False)
    state.held += candidates(x=X, n=NEAR_X)
    state.settle(EMBEDDINGS, 3, 0.1)  # y goes, which leaves V = 0.142
    assert (names(state.held), names(state.best), state.finished) == ("zxn", "zxn", True)


def test_a_missed_threshold_keeps_the_best_set_seen():
    state = _QuerySet("image", held=candidates(x=X, z=Z, n=NEAR_X))
    state.settle(EMBEDDINGS, 3, 0.2)
    state.held += candidates(y=Y)
    state.settle(EMBEDDINGS, 3, 0.2)  # V falls from 0.142 to 0.08
    assert (names(state.best), state.finished) == ("xzn", False)


def test_a_repeat_is_close_in_meaning_or_the_same_question():
    state = _QuerySet("image", held=candidates(x=X))
    assert [state.repeats(each, EMBEDDINGS, 0.9) for each in candidates(n=NEAR_X, same=X, X=Y)] == [False, True, True]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("red|blue|green|black and white", ""),
        ("red|blue|green", "not four distinct options"),
        ("red|blue|Blue.|green", "not four distinct options"),
        ("red|blue|green|None of the above", "it depends on the options' order"),
        ("red|blue|green|Both A and B", "it depends on the options' order"),
        ("red|blue|green|(a) and (b)", "it depends on the options' order"),
        ("red|blue|green|All the above", "it depends on the options' order"),
        ("red|blue|green|Options 1 and 2", "it depends on the options' order"),
        ("red|blue|green|" + "very " * 200, "too long"),
    ],
)
def test_validity(options, reason):
    assert _flaw(Query("Colour?", tuple(options.split("|")), 0)) == reason


ENTRY = '{"question": "Who?", "options": {"A": "a cat", "B": "a dog", "C": "a cow", "D": "a hen"}, "answer": "B"}'
WHO = Query("Who?", ("a cat", "a dog", "a cow", "a hen"), 1)


@pytest.mark.parametrize(
    "text",
    [
        f'{{"questions": [{ENTRY}]}}',
        f"Here you are:\n```json\n[{ENTRY},]\n```\nEnjoy!",
        f"[{ENTRY}]".replace('"', "'"),
        f"[{ENTRY}",
        re.sub(r'"([A-D])": "', r'"\1": "\1. ', ENTRY),
        ENTRY.replace("Who?", "Who? A) A cat B) A dog C) A cow D) A hen"),
        f'<think>{{"question": "no"}}</think>{ENTRY.replace("question", "Question")}',
        '[{question: "Who?", options: ["A. a cat", "B. a dog", "C. a cow", "D. a hen"], answer: "a dog"}]',
    ],
)
def test_slightly_broken_json_is_read(text):
    assert read_quiz(Reply(text, problem="the reply isn't JSON")) == [WHO]


def test_what_cant_be_read_is_named_and_the_rest_is_kept():
    two_answers = ENTRY.replace('"answer": "B"', '"answer": ["A", "B"]')
    cut = '{"answer": "D", "question": "Who?", "options": {"A": "a cat", "B": "a dog", "C": "a cow", "D": "a h'
    reply = Reply(f"[{ENTRY}, {two_answers}, {cut}", truncated=True, problem="the reply was cut off")
    assert read_quiz(reply) == [WHO, "no readable question, options and single answer", "the reply was cut off"]
    assert read_quiz(Reply("A nice photo.", problem="the reply isn't JSON")) == ["the reply isn't JSON"]
    assert read_quiz(Reply("[" * 5000, problem="the reply isn't JSON")) == ["the reply isn't JSON"]


def interview(yes, seen, written="Okapi.", held=(), seed=0, prompts=INTERVIEW_PROMPTS, texts=None):
    """The queries of a model that gives these words their P(yes) and weights. Blind, it prefers earlier words."""

    def reply(ask):
        if ask.choices == ("No", "Yes"):
            p = next((p for words, p in yes.items() if re.search(words, ask.text)), 0)
            return Reply(problem="too long") if p is None else Reply(value=[1 - p, p])
        if not ask.choices:
            return Reply(written)
        weights = np.array([seen.get(word, 1) if ask.image else 0.9**i for i, word in enumerate(ask.choices)])
        return Reply(value=list(weights / weights.sum()))

    def ask(_, asks):
        (texts if texts is not None else []).extend(each.text for each in asks)
        return list(map(reply, asks))

    (proposals,) = hold_interviews(mock.Mock(ask=ask), "model", [Order(Path("a.png"), list(held), seed)], prompts)
    return {each.question: each for each in proposals if isinstance(each, Query)}


VEHICLE = "What vehicle is in the picture?"


def test_an_interview_keeps_an_answer_that_is_affirmed_with_three_rivals_that_are_denied():
    yes, seen, wrong = {"a vehicle|any bicycle": 1, "any bus": 0.3, "any car": None}, {"Bicycle": 99}, set()
    for seed in range(10):
        ((question, query),) = interview(yes, seen, seed=seed).items()
        assert (question, query.options[query.answer]) == (VEHICLE, "bicycle") and not _flaw(query)
        wrong |= set(query.options[1:])
    assert wrong == {"truck", "train", "boat", "airplane"}  # the others that are likelier blind, and no word that isn't
    assert not interview({"any bicycle": 1}, seen)  # the condition fails
    assert not interview({"any bicycle": 0.9} | yes, seen)
    assert not interview(yes | {"any (train|boat|motorcycle|tractor)": 0.2}, seen)
    assert not interview(yes, {"Bicycle": 99, "Motorcycle": 90})


def test_an_interview_takes_the_models_own_words_follows_them_up_and_asks_a_fact_once():
    yes, seen = {"an animal|any okapi|the okapi brown": 1}, {"Okapi": 999, "Brown": 99}
    queries = interview(yes, seen, "An okapi.")  # it is the main object too
    answers = {question: query.options[query.answer] for question, query in queries.items()}
    assert answers == {"What animal is in the picture?": "okapi", "What colour is the okapi?": "brown"}
    assert not interview(yes, seen, held=queries.values())
    assert not interview(yes, seen, "Okapi, I would think.")
    sport = interview({"a person|surf": 1}, {"Surfing": 99, "Surfboard": 99})
    assert list(sport) == ["What is someone doing?"]


def test_photos_are_found_and_the_useless_ones_listed(tmp_path):
    first, second = (load_image(example.image) for example, _ in captioned_examples()[:2])
    (tmp_path / "trip" / ".thumbs").mkdir(parents=True)
    (tmp_path / "album.jpg").mkdir()
    first.save(tmp_path / "trip" / "one.JPG")
    second.save(tmp_path / "två.png")
    shutil.copy(tmp_path / "två.png", tmp_path / "z copy.png")
    ImageEnhance.Brightness(first.reduce(2)).enhance(1.1).save(tmp_path / "a smaller.jpeg", quality=50)
    first.resize((200, 63)).save(tmp_path / "thin.png")
    for name in ("broken.jpg", "phone.HEIC", "notes.txt", ".hidden.jpg", "trip/.thumbs/x.jpg"):
        (tmp_path / name).write_text("no picture")
    for name in ("back\\slash.png", os.fsdecode(b"latin\xe9.png")):
        paint(tmp_path / name)

    selection = select_photos(tmp_path, 64, keep_similar=False)
    assert selection.images == ["trip/one.JPG", "två.png"]
    assert {each.image: each.reason for each in selection.left_out} == {
        "a smaller.jpeg": "near-duplicate",
        "z copy.png": "duplicate",
        "thin.png": "too small",
    } | dict.fromkeys(["broken.jpg", "phone.HEIC", "back\\slash.png", "latin\\udce9.png"], "unreadable")
    assert select_photos(tmp_path, 64, keep_similar=True).images == ["a smaller.jpeg", *selection.images]


def test_charts_of_one_layout_are_not_near_duplicates(tmp_path):
    for number in range(20):
        pen = ImageDraw.Draw(chart := Image.new("RGB", (320, 240), "white"))
        for bar, height in enumerate(random_stream(number).integers(20, 200, 6).tolist()):
            pen.rectangle((20 + 48 * bar, 220 - height, 56 + 48 * bar, 220), "steelblue")
        chart.save(tmp_path / f"{number}.png")
    assert len(select_photos(tmp_path, 64, keep_similar=False).images) == 20


def test_tables_of_one_layout_are_all_kept_and_their_copies_are_not(tmp_path):
    for number in range(40):
        own = numbers(number) if number < 30 else [*numbers(number)[:1], *numbers(0)[1:]]  # or all but one are shared
        draw("table", 27, own).save(tmp_path / f"{number}.png", compress_level=1)
    for number, method in enumerate(map(Image.Resampling, range(6)), 20):  # nearest, Lanczos, bilinear...
        copied(load_image(tmp_path / f"{number}.png"), 0.7, None, method).save(tmp_path / f"copy of {number}.jpg")
    selection = select_photos(tmp_path, 64, keep_similar=False)
    assert selection.images == sorted(f"{number}.png" for number in range(40))
    assert [each.detail for each in selection.left_out] == [f"it looks like {number}.png" for number in range(20, 26)]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_table_that_pytorch_resized_is_a_copy(tmp_path, mode):
    (table := draw("table", 27, numbers(0))).save(tmp_path / "large.bmp")
    pixels = torch.tensor(np.array(table)).permute(2, 0, 1)[None]
    small = torch.nn.functional.interpolate(pixels, (151, 223), mode=mode)[0].permute(1, 2, 0)
    Image.fromarray(small.numpy()).save(tmp_path / "small.jpg")
    assert select_photos(tmp_path, 64, keep_similar=False).images == ["large.bmp"]


def test_a_crowd_of_look_alikes_costs_each_image_few_comparisons(tmp_path):
    crowd = [take_fingerprint("red", paint(tmp_path / "red.png"))] * 1000
    with mock.patch("runtime.data.copies.are_copies", return_value=False) as compare:
        assert Gallery(crowd).original_of(crowd[0]) is None
    assert compare.call_count == 4


def test_a_slow_change_is_not_one_long_chain_of_copies(tmp_path):
    for frame in range(4):
        image = load_image(captioned_examples()[0][0].image).resize((128, 128))
        image.paste((20 * frame,) * 3, (60, 60, 70, 70))
        image.save(tmp_path / f"{frame}.png")
    selection = select_photos(tmp_path, 64, keep_similar=False)
    assert selection.images == ["0.png", "2.png"] and set(selection.families.values()) == {"0.png"}


def run(*words):
    with mock.patch.object(sys, "argv", ["cccaption.py", *map(str, words)]):
        cccaption.main()


def embed(texts):
    """Unrelated directions, except that a question's last word is all that it means."""
    rows = np.array([random_stream(text.partition("?")[0].split()[-1]).normal(size=32) for text in texts])
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def quiz_master(text, colour):
    """As a generator it writes two good questions and one for each filter. As a judge it knows the `right` option."""
    if text.startswith("Write"):
        held = text.count("\n- ")
        questions = [f"<b>{colour}</b> {held}a?", f"{colour} {held}b?", f"In other words {held}b?", "unseen?"]
        entries = [{"question": each, "options": ["right", "x", "y", "z"], "answer": "right"} for each in questions]
        entries += [entries[0] | {"question": f"obvious {held}c?"}, entries[0] | {"options": ["right", "x", "x", "z"]}]
        return f"Sure!\n```json\n{json.dumps(entries)}\n```"
    knows = "obvious" in text or (colour and "unseen" not in text)
    return re.search(r"([A-D])\. right", text)[1] if knows else "A"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """An endpoint, and a command line that uses it as two generators and the judge."""
    monkeypatch.setattr(cccaption, "load_embedder", lambda *_: embed)
    for colour in ("red", "green", "blue"):
        paint(tmp_path / "photos" / f"{colour}.png", colour)
    with Endpoint(quiz_master) as server:
        generators = [server.model.replace("judge", name) for name in ("one", "two")]
        words = [tmp_path / "photos", "--out", tmp_path / "sets" / "train.jsonl", "--judge", server.model]
        words += ["--set-size", 5, "--min-diversity", 0, "--min-side", 8, "--blind-test", "--generators", *generators]
        yield server, words, tmp_path / "sets"


def test_a_folder_becomes_a_training_set_with_every_proposal_accounted_for(job):
    server, words, sets = job
    run(*words, "--val-out", sets / "val.jsonl")
    train, val = (load_dataset(sets / name) for name in ("train.jsonl", "val.jsonl"))
    assert (len(train.examples), len(val.examples)) == (2, 1)
    assert sorted(each.image.stem for each in train.examples + val.examples) == ["blue", "green", "red"]
    assert sorted(train.summary()["answers"].values()) == [2, 2, 3, 3]
    for example, row in zip(train.examples, read_lines(sets / "train.jsonl"), strict=True):
        assert all(example.image.stem in q.question and q.options[q.answer] == "right" for q in example.queries)
        assert row["diversity"] == approx(diversity(embed([query.question for query in example.queries])), abs=1e-5)
        assert row["labels"] == "model-labelled" and all(q["generator"][:4] in ("one@", "two@") for q in row["queries"])

    yields = summary(sets / "train.jsonl.work")["generators"]
    assert len(yields) == 2 and sum(map(Counter, yields.values()), Counter()) == {
        "proposed": 54,  # three rounds of three images
        "invalid: not four distinct options": 9,
        "unrelated": 9,
        "answered blind": 9,
        "near-duplicate": 9,
        "dropped for diversity": 3,
        "kept": 15,
    }
    calls = [each for each in server.requests if each["model"] != "judge"]
    assert all(each["response_format"]["type"] == "json_schema" for each in calls)
    assert sum("- red 0b?\n" in each["messages"][0]["content"][1]["text"] for each in calls) == 2
    page = (sets / "train.jsonl.work" / "report.html").read_text()
    assert page.count("data:image/jpeg") == 3 and "&lt;b&gt;" in page and "<b>red</b>" not in page


def test_an_unreachable_threshold_ends_at_the_attempt_limit(job):
    _, words, sets = job
    run(*words, "--min-diversity", 1, "--attempts", 4)
    figures = summary(sets / "train.jsonl.work")
    assert sum(each["proposed"] for each in figures["generators"].values()) == 4 * 3 * 6
    assert (figures["queries"], figures["diversity"]["images_at_threshold"]) == (15, 0)


def test_it_resumes_without_asking_again_and_gives_the_same_file(job):
    server, words, sets = job
    words += ["--concurrency", 1, "--retries", 0]
    run(*words, "--out", sets / "whole.jsonl")
    needed = len(server.requests)
    server.script = lambda *ask: quiz_master(*ask) if len(server.requests) <= needed + 150 else 500
    with pytest.raises(SystemExit, match="Replies so far are saved"):
        run(*words)
    assert not (sets / "train.jsonl").exists()
    with (sets / "train.jsonl.work" / "replies.jsonl").open("a") as journal:
        journal.write('{"format": 1, "ke')  # as a kill leaves it
    server.script, server.requests = quiz_master, []
    run(*words)
    assert needed - 150 <= len(server.requests) <= needed - 148  # one may have been in flight
    assert (sets / "train.jsonl").read_text() == (sets / "whole.jsonl").read_text()


def test_images_are_worked_on_in_parts_with_the_same_output_and_replies(job, monkeypatch):
    _, words, sets = job
    run(*words, "--out", sets / "whole.jsonl")
    for module in ("cccaption", "runtime.builder.quizzes"):
        monkeypatch.setattr(f"{module}.IMAGES_AT_ONCE", 1)
    images, ask = [], ChatModels.ask
    monkeypatch.setattr(ChatModels, "ask", lambda *a: images.append({each.image for each in a[2]}) or ask(*a))
    run(*words)
    assert max(map(len, images)) == 1
    assert (sets / "train.jsonl").read_text() == (sets / "whole.jsonl").read_text()
    logs = [(sets / f"{name}.jsonl.work/replies.jsonl").read_text().splitlines() for name in ("train", "whole")]
    assert sorted(logs[0]) == sorted(logs[1])


def test_one_file_rewords_the_generators_and_the_judge_and_serves_training_too(job, tmp_path):
    server, words, _ = job
    text = 'look = "Mine: {question} {options}"\n[queries]\nquiz = "Write mine: {count} {held}"\n'
    run(*words, "--attempts", 1, "--no-blind-test", "--prompts", path := write(tmp_path / "p.toml", text))
    texts = [each["messages"][0]["content"][1]["text"] for each in server.requests]
    assert {text.partition(":")[0] for text in texts} == {"Write mine", "Mine"}
    assert read_prompts(path, PROMPTS) == PROMPTS | {"look": "Mine: {question} {options}"}
    for entry, message in [('qiuz = ""', "'qiuz' isn't a prompt under"), ('"What room is this?" = "{"', "no slot")]:
        with pytest.raises(SystemExit, match=message):
            run(*words, "--prompts", write(path, text + entry))


def test_every_word_of_an_interview_can_be_replaced():
    prompts = {name: f"q{i} " + " ".join(re.findall("{.*?}", name)) for i, name in enumerate(INTERVIEW_PROMPTS)}
    prompts |= {"condition": "{question} ja?", "briefly": "{question} kurz"}
    yes = {r"q\d+ +ja|bicycle (red )?ja": 1}
    queries = interview(yes, {"Bicycle": 99, "Red": 99}, prompts=prompts, texts=(texts := []))
    assert all(re.fullmatch(r"q\d+ [a-z ]*(ja\?|kurz)", text) for text in texts)
    assert list(queries) == [prompts[VEHICLE], prompts["What colour is the {thing}?"].format(thing="bicycle")]


@pytest.mark.parametrize("name", ["summary.json", "report.html", "replies.jsonl", ".written.jsonl"])
def test_someone_elses_file_in_the_work_folder_is_kept(job, name):
    server, words, sets = job
    path = sets / "train.jsonl.work" / name
    with pytest.raises(SystemExit, match="another --val-out"):
        run(*words, "--val-out", path)
    write(path, text := '{"note": 1}\n')
    with pytest.raises(SystemExit, match=name):
        run(*words)
    assert path.read_text() == text and not server.requests


def lines_of(path):
    return {Path(json.loads(line)["image"]).stem: line for line in path.read_text().splitlines()}


def corrected(line):
    """With another answer, and spaced as we wouldn't."""
    return re.sub(r'"answer": "(.)"', lambda old: f'"answer":"{"B" if old[1] == "A" else "A"}"', line, count=1)


@pytest.fixture
def built(job):
    """A training file of three photos, its lines, and a function that builds it again and gives the new lines."""
    server, words, sets = job

    def build(*flags):
        server.requests.clear()
        run(*words, "--attempts", 1, "--no-blind-test", "--set-size", 3, *flags)
        return lines_of(sets / "train.jsonl")

    return sets / "train.jsonl", build(), build


def test_corrections_last_while_photos_are_added_and_settings_change(job, built):
    (server, (photos, *_), sets), (path, first, build) = job, built
    write(path, text := f"{first['blue']}\n{(red := corrected(first['red']))}\n")
    build()
    assert path.read_text() == text and not server.requests
    add_noise_photos(photos, 1)
    lines = build()
    assert lines == {"0": lines["0"], "blue": first["blue"], "red": red}
    lines = build("--set-size", 2, "--seed", 1, "--max-pixels", 4096)
    assert lines.keys() == {"0", "blue", "red"} and lines["red"] == red
    assert [len(each.queries) for each in load_dataset(path).examples] == [2, 2, 3]
    assert sum(each["model"] != "judge" for each in server.requests) == 2
    figures = summary(sets / "train.jsonl.work")
    assert (figures["edited"], figures["photos"]["deleted"]) == (["red.png"], 1)

    write(path, "\n".join([lines["blue"], first["green"], first["red"]]))  # both are undone, and another row goes
    assert [len(json.loads(line)["queries"]) for line in build("--set-size", 2).values()] == [2, 2, 2]
    path.unlink()
    assert build().keys() == {"0", "blue", "green", "red"}


def test_rows_that_the_builder_dropped_come_back_and_letters_stay_even(job, built):
    path, first, build = built
    for limit in (1, 2, 3):
        assert len(build("--limit", limit)) == limit
        letters = load_dataset(path).summary()["answers"].values()
        assert limit == 1 or max(letters) - min(letters) <= 1
    job[1][0] = job[1][0].rename(job[1][0].with_name("renamed"))
    assert build().keys() == first.keys() and len(load_dataset(path).examples) == 3


def test_a_row_stays_if_it_was_added_or_moved_or_its_photo_is_gone(job, built, capsys):
    (_, (photos, *_), sets), (path, _, build) = job, built
    flags = ["--val-out", val := sets / "val.jsonl"]
    (one, first), (_, second) = build(*flags).items()
    ((name, moved),) = lines_of(val).items()
    write(path, text := "\n".join([first, corrected(first), corrected(second), moved]))
    write(val, "")
    (photos / f"{one}.png").unlink()
    assert name in build(*flags, "--set-size", 2) and not val.read_text()
    assert sorted(path.read_text().splitlines()) == sorted(text.splitlines())
    assert f"the edited row of {one}.png stays" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_saving_the_file_another_way_is_no_edit(built, encoding, indent):
    path, first, build = built
    rows = [json.loads(line) for line in (corrected(first["red"]), first["green"], first["blue"])]
    path.write_text(
        "\n\n".join(json.dumps(row, indent=indent, sort_keys=True) for row in rows), encoding, newline="\r\n"
    )
    blue, green, red = map(json.loads, build("--set-size", 2).values())
    assert (len(blue["queries"]), len(green["queries"]), red) == (2, 2, rows[0])


def test_an_edit_made_while_the_models_work_is_kept(job, built):
    path, first, build = built
    job[0].script = lambda *ask: write(path, corrected(first["red"])) and quiz_master(*ask)
    assert build("--max-pixels", 4096) == {"red": corrected(first["red"])}


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_kill_during_the_write_is_taken_for_no_correction(job, built, has_moved):
    path, first, build = built
    add_noise_photos(job[1][0], 1)

    def killed(scratch, path):
        if has_moved:
            scratch.replace(path)
        raise KeyboardInterrupt

    with mock.patch("runtime.files.move", killed), pytest.raises(SystemExit):
        build("--limit", 2, "--set-size", 2)
    assert len(lines_of(path)) == (2 if has_moved else 3)
    assert build().keys() == {"0", *first} and not summary(path.with_name("train.jsonl.work"))["edited"]


def test_another_programs_file_or_a_broken_row_is_refused_and_kept(job, built):
    path, first, build = built
    theirs = json.dumps({"image": "../photos/red.png", "queries": json.loads(first["red"])["queries"]})
    for out, text, message in [
        (path, theirs, "wasn't written by this command"),
        (path.with_name("copy.jsonl"), first["red"], "wasn't written by this command"),
        (path, f"{first['red']}\n{first['blue'][:-1]}", "train.jsonl:2: invalid JSON"),
    ]:
        with pytest.raises(SystemExit, match=message):
            build("--out", write(out, text), "--max-pixels", 4096)
        assert out.read_text() == text and not job[0].requests


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-side", 100], "red.png: it is 48 × 48"),
        (["--limit", 0], "--limit must be at least 1"),
        (["--exclude", "misspelt.tsv"], "misspelt.tsv: can't be read"),
        (["--val-share", 1], "--val-share must be"),
        (["--val-share", 0.3], "needs --val-out"),
        (["--out", "."], "is a folder"),
        (["--judge", cccaption.Settings.judge], "needs a GPU"),
        (["--judge", "./misspelt"], "can't load this model"),
        (["--generator-style", "interview"], "use --generator-style quiz"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_asked(job, flags, message):
    server, words, _ = job
    with pytest.raises(SystemExit, match=message):
        run(*words, *flags)
    assert not server.requests


@pytest.mark.parametrize(
    ("seeing", "blind", "outcome"),
    [(3, 1, "kept"), (2, 1, "unrelated"), (4, 2, "answered blind"), (4, None, "the judge gave no verdict")],
)
def test_the_judge_must_be_right_in_three_orders_seeing_and_at_most_one_blind(job, seeing, blind, outcome):
    def script(text, colour):
        if text.startswith("Write"):
            return ENTRY
        place, times = "ABCD".index(re.search(r"([A-D])\. a dog", text)[1]), seeing if colour else blind
        return "I can't see it." if times is None else "ABCD"[place if place < times else place - 1]

    server, words, sets = job
    server.script = script
    if outcome == "kept":
        run(*words, "--attempts", 1)
        assert summary(sets / "train.jsonl.work")["queries"] == 3
    else:
        with pytest.raises(SystemExit, match=rf"\n{outcome} +[1-3]"):
            run(*words, "--attempts", 1)


def test_a_photo_that_the_endpoint_refuses_is_listed_and_the_rest_go_on(job):
    server, words, sets = job
    server.script = lambda text, colour: 400 if colour == "blue" else quiz_master(text, colour)
    with pytest.raises(SystemExit, match="is incomplete"):  # it is one of only three
        run(*words[:-1], "--attempts", 4)
    figures = summary(sets / "train.jsonl.work")
    assert figures["images"] == 2 and [each["image"] for each in figures["left_out"]] == ["blue.png"]


def test_an_earlier_validation_file_never_comes_to_overlap_the_training_file(job):
    _, words, sets = job
    run(*words, "--attempts", 1, "--val-out", sets / "val.jsonl")
    with pytest.raises(SystemExit, match="would now overlap"):
        run(*words, "--attempts", 1)


def images_in(path):
    return {Path(row["image"]).name for row in read_lines(path)}


def add_noise_photos(folder, count):
    for number in range(count):
        Image.frombytes("L", (8, 8), random_stream(number).bytes(64)).resize((64, 64)).save(folder / f"{number}.png")


def test_a_limit_pays_for_its_photos_alone_and_a_higher_one_keeps_them(job):
    server, words, sets = job
    server.script = lambda text, _: ENTRY if text.startswith("Write") else re.search(r"([A-D])\. a dog", text)[1]
    add_noise_photos(words[0], 9)
    shutil.copytree(words[0], words[0] / "copies")
    words += ["--attempts", 1, "--no-blind-test", "--val-out", sets / "val.jsonl", "--val-share", 0.4]
    trained, labelled = set(), set()
    for limit in (3, 4, 8, 100):
        run(*words, "--limit", limit)
        train, val = images_in(sets / "train.jsonl"), images_in(sets / "val.jsonl")
        assert trained <= train and labelled < train | val and not train & val
        trained, labelled = train, train | val
        assert len(labelled) == min(limit, 12) and len(server.requests) == 5 * len(labelled)  # a quiz and four orders
    counts = {"found": 24, "usable": 12, "chosen": 12, "benchmark_images": 0, "duplicate": 12}
    assert summary(sets / "train.jsonl.work")["photos"] == counts
    assert len({tuple(select_photos(words[0], 8, False, limit=3, seed=seed).images) for seed in range(3)}) == 3


def test_a_photo_keeps_its_side_of_the_split_until_another_split_is_asked_for(job):
    server, words, sets = job
    server.script = lambda text, _: ENTRY if text.startswith("Write") else re.search(r"([A-D])\. a dog", text)[1]

    def build(*flags):
        run(*words, "--attempts", 1, "--no-blind-test", "--val-out", sets / "val.jsonl", "--val-share", 0.4, *flags)
        return images_in(sets / "train.jsonl"), images_in(sets / "val.jsonl")

    train, val = build()
    for count in (1, 3, 5, 7):
        add_noise_photos(words[0], count)
        (trained, held_out), (train, val) = (train, val), build()
        assert trained <= train and held_out <= val and len(val) == round(0.4 * (3 + count))
    for name in sorted(val)[1:]:
        (words[0] / name).unlink()
    assert build() == (train, {min(val)})
    assert len(build("--val-share", 0.7)[1]) == 5
    assert build("--val-share", 0.7) != build("--val-share", 0.7, "--seed", 2)


def test_similar_photos_that_are_kept_stay_on_one_side_of_the_split(job):
    _, words, sets = job
    for colour in ("red", "green", "blue"):
        load_image(words[0] / f"{colour}.png").resize((40, 40)).save(words[0] / f"{colour}.bmp")
    run(*words, "--attempts", 1, "--keep-similar", "--val-out", sets / "val.jsonl", "--val-share", 0.5)
    train, val = ([Path(name).stem for name in images_in(sets / f"{part}.jsonl")] for part in ("train", "val"))
    assert len(train + val) == 6 and not set(train) & set(val)


@pytest.fixture
def benchmarks(tmp_path):
    """Settings for three tables of one layout and a photo, and files that hold altered copies of a table and it."""
    images = [draw("table", 27, numbers(seed)) for seed in range(3)] + [load_image(captioned_examples()[0][0].image)]
    for folder in ("photos", "bench/images", "tsv", "hub/data", "empty"):
        (tmp_path / folder).mkdir(parents=True)
    for number, image in enumerate(images):
        image.save(tmp_path / "photos" / f"{number}.jpg", quality=95)
    names = ["images/a.jpg", "images/b.jpg"]
    copied(images[1], 0.6).save(tmp_path / "bench" / names[0], quality=60)
    images[3].resize((600, 700)).save(tmp_path / "bench" / names[1], quality=40)
    files = [(tmp_path / "bench" / name).read_bytes() for name in names]
    cells = [base64.b64encode(each).decode() for each in files]
    write(tmp_path / "tsv/set.tsv", f"index\timage\tquestion\n0\t{cells[0]}\tWhat?\n1\t0\tWhy?\n2\t{cells[1]}\tWho?\n")
    write(tmp_path / "several.tsv", f"index\timage\tquestion\n0\t{cells}\tWhich?\n1\t\tNo image?\n")
    columns = {f"image_{number}": [{"bytes": file}] for number, file in enumerate(files, 1)}  # as MMMU has them
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "several.parquet")
    for split, file in zip(("test", "val"), files, strict=True):
        table = pyarrow.table({"image": [{"bytes": file, "path": None}]})
        pyarrow.parquet.write_table(table, tmp_path / f"hub/data/{split}-00000-of-00001.parquet")
    write(tmp_path / "bench/rows.jsonl", [{"image": name} for name in names])
    arena = {name: {"ref_model": "m", "captions": {"m": "A thing."}} for name in names}
    for folder in ("bench", "tsv"):
        write(tmp_path / folder / "arena.json", json.dumps(arena))
    return lambda *paths: cccaption.Settings(photos=tmp_path / "photos", exclude=tuple(tmp_path / p for p in paths))


def test_copies_of_a_benchmarks_images_are_excluded_whatever_holds_them(benchmarks):
    shards = " ".join(f"hub/data/{split}-00000-of-00001.parquet" for split in ("test", "val"))
    files = ("tsv/set.tsv", "several.tsv", "several.parquet", "bench/rows.jsonl", "bench/arena.json")
    for paths in ("bench", "tsv", "hub", shards, *files):
        selection = cccaption._select_photos(replace(benchmarks(*paths.split()), limit=2))
        assert selection.images == ["0.jpg", "2.jpg"], paths
        assert [(each.image, each.reason) for each in selection.left_out] == [(f"{n}.jpg", "excluded") for n in (1, 3)]
        assert selection.counts == {"found": 4, "usable": 2, "chosen": 2, "benchmark_images": 2}


def test_a_benchmarks_damaged_image_is_named_and_the_rest_are_excluded(benchmarks, tmp_path, capsys):
    write(tmp_path / "bench/damaged.jpg", "no picture")
    assert cccaption._select_photos(benchmarks("bench")).images == ["0.jpg", "2.jpg"]
    assert "damaged.jpg: it isn't an image" in capsys.readouterr().err


def test_a_path_that_would_exclude_nothing_or_everything_is_an_error(benchmarks, tmp_path):
    write(tmp_path / "damaged/a.jpg", "no picture")
    for path, message in [
        ("empty", "empty gives no image"),
        ("damaged", "damaged gives no image"),
        ("tsv/arena.json", "(?s)a.jpg doesn't exist.*the folder that holds"),
        ("photos", "No photo is usable"),
    ]:
        with pytest.raises(cccaption.UserError, match=message):
            cccaption._select_photos(benchmarks("bench", path))


def test_the_small_preset_interviews_a_local_model(models, tmp_path, monkeypatch):
    monkeypatch.setattr(cccaption, "load_embedder", lambda *_: lambda texts: np.eye(32)[: len(texts)])
    for name, value in {"_SURE": 0, "_TRUE": 0, "_FALSE": 1, "_APPLIES": 2}.items():  # random weights know nothing
        monkeypatch.setattr(f"runtime.builder.interviews.{name}", value)
    paint(tmp_path / "photos" / "red.png")
    tiny = ["--generators", models["idefics3"], "--judge", models["idefics3"], "--min-side", 8, "--set-size", 4]
    judged, judge = [], cccaption._Builder._judge
    monkeypatch.setattr(cccaption._Builder, "_judge", lambda *a, blind: judged.append(blind) or judge(*a, blind))
    words = [tmp_path / "photos", "--preset", "small", "--out", tmp_path / "train.jsonl", *tiny]
    run(*words)
    assert load_dataset(tmp_path / "train.jsonl").summary()["answers"] == dict.fromkeys("ABCD", 1)
    (counts,) = summary(tmp_path / "train.jsonl.work")["generators"].values()
    assert counts["kept"] == 4 and not judged  # it would only agree with itself
    run(*words, "--judge", shutil.copytree(models["idefics3"], tmp_path / "another"))
    assert judged == [False]


def test_a_generator_that_writes_nothing_usable_is_an_error_with_the_counts(job):
    server, words, sets = job
    server.script = lambda *_: "A nice photo."
    with pytest.raises(SystemExit, match=r"(?s)isn't JSON.*--generator-style interview"):
        run(*words)
    assert not (sets / "train.jsonl").exists()


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_local_generators_are_held_to_the_schema(models, tmp_path, monkeypatch, engine):
    monkeypatch.setattr("runtime.builder.quizzes._TOKENS_PER_CALL", 40)
    monkeypatch.setattr(cccaption, "load_embedder", lambda *_: embed)
    paint(tmp_path / "photos" / "red.png")
    s = cccaption.Settings(photos=tmp_path / "photos", out=tmp_path / "train.jsonl", engine=engine, min_side=8)
    s = replace(s, generators=(models["qwen3_vl"],), judge=models["qwen3_vl"], tensor_parallel=1, attempts=2)
    with pytest.raises(cccaption.UserError, match="No query passed"):  # random weights never finish a question
        cccaption.build_training_set(replace(s, max_pixels=64**2, context=1024))
    replies = read_lines(tmp_path / "train.jsonl.work" / "replies.jsonl")
    assert len(replies) == 2 and all(re.match(r'\{"questions": ?\[', each["text"]) for each in replies)
