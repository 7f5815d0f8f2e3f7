"""The ways in which a hosted model fails, against a server on loopback, and stopping a command that waits for one."""

import json
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from runtime.chat import ChatSettings
from runtime.chat.asks import Ask
from runtime.chat.models import ChatModels
from runtime.errors import UserError
from runtime.files import read_lines
from studies.length.settings import Scoring
from tests.evaluation import Body, Endpoint, completion, paint, refusal, run, summary, write
from tests.helpers import ROOT, fresh_environment

NO_TEMPERATURE = Body(400, error={"message": "Only the default (1) value is supported.", "param": "temperature"})


def ask(folder, server, texts, **settings):
    with ChatModels(ChatSettings(**settings), folder / "replies.jsonl") as models:
        return models.ask(server.model, list(map(Ask, texts)))


@pytest.mark.parametrize(
    "body",
    [
        Body(choices=[]),
        Body(id="x"),
        Body(error={"message": "overloaded"}),
        Body(error={"message": "overloaded"}, **completion("half")),
        completion("half", "error"),
        completion("half", "abort"),
        completion("half", None),
        completion({"no": "text"}),
        Body(raw=""),
        Body(raw='{"choices": [{"message": {"content": "hal'),
    ],
)
def test_a_200_without_a_reply_is_retried_and_then_fails_the_job(body, tmp_path):
    failures = {"good": 0, "shaky": 2, "bad": 9}

    def script(text, _):
        failures[text] -= 1
        return body if failures[text] >= 0 else "fine"

    with Endpoint(script) as server:
        with pytest.raises(UserError, match="isn't finished: 1 of the replies never came") as error:
            ask(tmp_path, server, list(failures), retries=2)
        assert repr(dict(body) if body.raw is None else body.raw) in str(error.value)
        assert (len(server.requests), len(read_lines(tmp_path / "replies.jsonl"))) == (7, 2)
        failures["bad"] = 0
        assert [reply.text for reply in ask(tmp_path, server, list(failures))] == ["fine"] * 3
    assert len(server.requests) == 8


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (completion("", "content_filter"), "filtered"),
        (completion("A pho", "content_filter"), "filtered"),
        (completion(None, refusal="I can't."), "filtered"),
        (completion(" "), "no text"),
        (completion("", "length"), "--reasoning-tokens"),
        (completion(None, "length"), "--reasoning-tokens"),
        (completion("A pho", "length", reasoning_tokens=60), "--reasoning-tokens"),
        (completion("A pho", "length", reasoning_content="Hm."), "--reasoning-tokens"),
        (completion("<think>Let me", "length"), "--reasoning-tokens"),
        (Body(400, error={"message": "max_tokens or model output limit was reached"}), "--reasoning-tokens"),
        (Body(403, error="flagged for violence"), "filtered (403: {'error': 'flagged for violence'})"),
    ],
)
def test_a_filtered_or_empty_reply_is_asked_for_again(body, problem, tmp_path, capsys):
    with Endpoint(lambda text, _: body if text == "bad" else completion("A long", "length")) as server:
        assert problem in ask(tmp_path, server, ["good", "bad"])[1].problem
        assert problem in capsys.readouterr().err
        server.script = lambda *_: "<think>Hm.</think>\nlate"
        assert [reply.text for reply in ask(tmp_path, server, ["good", "bad"])] == ["A long", "late"]


def test_an_empty_reply_in_an_older_log_is_asked_for_again(tmp_path):
    with Endpoint(lambda *_: "fine") as server:
        ask(tmp_path, server, "ab", concurrency=1)
        first, second = read_lines(tmp_path / "replies.jsonl")
        write(tmp_path / "replies.jsonl", [first, second | {"text": "", "truncated": True}])
        for _ in range(2):
            assert [reply.text for reply in ask(tmp_path, server, "ab")] == ["fine"] * 2
    assert len(server.requests) == 3


@pytest.fixture
def prism(tmp_path):
    rows = [{"image": "a.png", "question": question, "options": ["x", "y"], "answer": "A"} for question in "PQ"]
    captions = write(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "x"}])
    return ["prism", "--data", write(tmp_path / "d.jsonl", rows), "--captions", captions, "--out", tmp_path / "out"]


def test_the_flag_that_is_named_for_reasoning_helps_and_keeps_saved_replies(prism, tmp_path):
    def script(text, _):
        thinks = "Question: Q" in text and server.requests[-1]["max_tokens"] < 500
        return completion("", "length") if thinks else "A"

    with Endpoint(lambda *_: completion("", "length")) as server:
        with pytest.raises(UserError, match=r"--scoring\.reasoning-tokens"), ChatModels(Scoring(), tmp_path / "r") as m:
            m.ask(server.model, [Ask("x")])
        advice = refusal(*prism, "--judge", server.model).split()[-2:]
        server.script = script
        assert "50.0% went unscored" in refusal(*prism, "--judge", server.model)
        server.requests.clear()
        run(*prism, "--judge", server.model, *advice)
    assert (summary(tmp_path / "out")["unparsed"], len(server.requests)) == (0, 1)


def test_a_model_that_refuses_a_temperature_is_asked_without(tmp_path, capsys):
    with Endpoint(lambda *_: NO_TEMPERATURE if "temperature" in server.requests[-1] else "fine") as server:
        assert [reply.text for reply in ask(tmp_path, server, "abc", concurrency=1)] == ["fine"] * 3
    assert len(server.requests) == 4 and capsys.readouterr().err.count("refuses temperature") == 1


def test_an_error_that_only_quotes_the_word_leaves_the_temperature(tmp_path):
    with Endpoint(lambda text, _: Body(400, error="too long: temperature") if text == "a" else "fine") as server:
        ask(tmp_path, server, "ab", concurrency=1)
    assert server.requests[-1]["temperature"] == 0


@pytest.mark.parametrize(
    ("refused", "error", "limit"),
    [
        (["seed"], Body(400, raw='[{"error": {"message": "Unknown name \\"%s\\""}}]'), "max_tokens"),
        (["seed", "max_completion_tokens"], Body(422, raw='{"detail": [{"loc": ["body", "%s"]}]}'), "max_tokens"),
        (["seed"], Body(400, raw='"unknown field `%s`, expected `max_tokens` or `temperature`"'), "max_tokens"),
        (["max_tokens", "temperature"], Body(400, raw='{"error": "%s is not supported"}'), "max_completion_tokens"),
    ],
)
def test_the_fields_that_a_server_refuses_are_left_out_and_no_others(refused, error, limit, tmp_path):
    def script(*_):
        sent = [name for name in refused if name in server.requests[-1]]
        return Body(error.status, error.raw % sent[0]) if sent else "fine"

    with Endpoint(script) as server:
        assert [reply.text for reply in ask(tmp_path, server, "ab", concurrency=1)] == ["fine"] * 2
    fields = [request.keys() - {"model", "messages"} for request in server.requests[-2:]]
    assert fields == [{limit, "seed", "temperature"} - set(refused)] * 2 and server.requests[-1][limit] == 64


@pytest.mark.parametrize("read", ["max_tokens", "max_completion_tokens", "neither"])
def test_the_token_limit_holds_under_either_name(read, tmp_path):
    def script(*_):
        tokens = server.requests[-1].get(read, 900)
        body = completion("word " * tokens, "length" if tokens < 900 else "stop")
        return Body(**body | {"usage": {"completion_tokens": tokens}})

    with Endpoint(script) as server:
        if read == "neither":
            with pytest.raises(UserError, match=r"ignores the token limit \(900 for 64\)"):
                ask(tmp_path, server, "a")
        else:
            assert [(len(each.text.split()), each.truncated) for each in ask(tmp_path, server, "a")] == [(64, True)]


@pytest.mark.parametrize("status", [401, 403, 404, 422, 503])
@pytest.mark.parametrize("raw", ['[{"message": "Why."}]', '{"detail": "Why."}', '{"error": "Why."}', "<p>Why.</p>"])
def test_the_servers_own_reason_is_shown(status, raw, tmp_path):
    with Endpoint(lambda *_: Body(status, raw)) as server, pytest.raises(UserError, match=rf"{status}: .*Why\."):
        ask(tmp_path, server, "a", retries=0)


def test_a_web_page_is_no_endpoint(tmp_path):
    with Endpoint(lambda *_: Body(raw="<html>Log in")) as server, pytest.raises(UserError, match=r"Log in.*/v1"):
        ask(tmp_path, server, "a")
    assert len(server.requests) == 1


@pytest.mark.parametrize("texts", ["abb", "bba", "bcd"])
def test_reasoning_that_the_template_opened_is_no_caption_when_it_is_cut_off(texts, tmp_path):
    def script(text, _):
        return completion("Hm, or", "length") if text in "bcd" else "Hm.</think>Red."

    with Endpoint(script) as server, ChatModels(ChatSettings(concurrency=1), tmp_path / "log") as models:
        try:
            replies = models.ask(server.model, list(map(Ask, texts)))
            assert [reply.text for reply in replies] == ["Red." * (text == "a") for text in texts]
        except UserError as error:
            assert "a" not in texts and "--reasoning-tokens" in str(error)
    assert [line["text"] for line in read_lines(tmp_path / "log")] == ["Red."] * texts.count("a")


def test_a_model_that_does_not_reason_is_tried_once_and_keeps_its_cut_replies(tmp_path):
    with Endpoint(lambda *_: completion("A long", "length")) as server:
        assert [reply.text for reply in ask(tmp_path, server, "abc", concurrency=1)] == ["A long"] * 3
    assert len(server.requests) == 4


def test_no_constrain_is_advised_only_where_it_is_off(prism):
    with Endpoint(lambda *_: 400) as server:
        assert "--no-constrain" in refusal(*prism, "--judge", server.model)
        assert "--no-constrain" not in refusal(*prism, "--judge", server.model, "--no-constrain")


@pytest.mark.parametrize(
    ("seconds", "headers", "most"),
    [(60, {}, 90), (60, {"Retry-After": "1"}, 90), (121, {"Retry-After": "121"}, 121), (999, {}, None)],
)
def test_a_rate_limit_is_waited_out_for_minutes(seconds, headers, most, tmp_path, monkeypatch):
    slept = []
    monkeypatch.setattr("runtime.chat.endpoint.time", SimpleNamespace(sleep=slept.append))
    with Endpoint(lambda *_: Body(429, "Slow down.", headers) if sum(slept) < seconds else "fine") as server:
        if most:
            assert ask(tmp_path, server, "a")[0].text == "fine" and sum(slept) <= most
        else:
            with pytest.raises(UserError, match=r"Slow down.*more --retries") as error:
                ask(tmp_path, server, "a")
            assert 270 <= sum(slept) <= 300 and "key" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("Maybe a flag, or a kite? No, only a square.\n</think>\n\nA red square.", "A red square."),
        (
            [{"type": "thinking"}, {"type": "text", "text": "A red"}, {"type": "text", "text": " square."}],
            "A red square.",
        ),
        ("A screen shows <think>Hm.</think> in red.", None),
        ('A screen shows "</think>" in red.', None),
    ],
)
def test_a_caption_is_the_replys_text_without_its_reasoning(content, text, tmp_path):
    with Endpoint(lambda *_: completion(content)) as server:
        assert ask(tmp_path, server, "a")[0].text == (text or content)


@pytest.mark.parametrize(
    ("content", "choice"),
    [
        *((each, 1) for each in ("**B**", "(B)", "b.", "**Answer:** B", '{"answer": "(B)"}')),
        ('The square is red.\n</think>\n\n{"answer": "B"}', 1),
        *((each, None) for each in ("A or B", "A bus", "Not B", "(D)", "**")),
    ],
)
def test_a_choice_is_read_through_its_decoration_even_from_an_older_log(content, choice, tmp_path):
    def choose():
        with ChatModels(ChatSettings(constrain=False), tmp_path / "log") as models:
            return models.ask(server.model, [Ask("Which?", choices=("A", "B", "C"))])[0].choice

    with Endpoint(lambda *_: content) as server:
        assert choose() == choice
    unparsed = {"text": content, "value": None, "problem": "the reply isn't JSON"}
    write(tmp_path / "log", [read_lines(tmp_path / "log")[0] | unparsed])
    assert choose() == choice


@pytest.fixture
def caption(tmp_path):
    """Of 25 images, so that one is within the share that may be missing. The first is blue."""
    for i in range(25):
        paint(tmp_path / "photos" / f"{i:02}.png", (200, i, 0) if i else "blue")
    return ["caption", "--data", tmp_path / "photos", "--out", tmp_path / "c.jsonl", "--concurrency", 1, "--model"]


@pytest.mark.parametrize(("status", "answered"), [(400, 2), (400, 24), (403, 24)])
def test_a_server_that_stops_answering_fails_the_job_however_late(status, answered, caption, tmp_path):
    with Endpoint(lambda *_: status if len(server.requests) > answered else "Fine.") as server:
        for _ in range(2):
            assert "has stopped answering" in refusal(*caption, server.model)
        assert not (tmp_path / "c.jsonl").exists()
        server.script, server.requests = lambda *_: "Fine.", []
        run(*caption, server.model)
    assert (len(server.requests), len(read_lines(tmp_path / "c.jsonl"))) == (25 - answered, 25)


def test_an_image_that_a_gateway_forbids_blocks_no_run_but_an_aborted_one_fails_it(caption, tmp_path, capsys):
    with Endpoint(lambda _, colour: 403 if colour == "blue" else "Fine.") as server:
        for _ in range(2):
            run(*caption, server.model)
            assert len(read_lines(tmp_path / "c.jsonl")) == 24 and "filtered" in capsys.readouterr().err
            assert [row["image"] for row in read_lines(tmp_path / "c.jsonl.missing")] == ["photos/00.png"]
        server.script = lambda *_: completion("A bl", "abort")
        assert "isn't finished" in refusal(*caption, server.model)
        assert len(read_lines(tmp_path / "c.jsonl")) == 24
        server.script = lambda *_: "Fine."
        run(*caption, server.model)
    assert not (tmp_path / "c.jsonl.missing").exists()


def test_a_server_that_refuses_everything_is_not_sent_everything(tmp_path):
    with Endpoint(lambda *_: 403) as server, pytest.raises(UserError, match="answered nothing"):
        ask(tmp_path, server, list(map(str, range(500))), concurrency=2)
    assert len(server.requests) < 25


def test_with_no_usable_reply_there_is_no_score(prism, tmp_path):
    with Endpoint(lambda *_: "Who knows?") as server:
        for _ in range(2):  # the second time from saved replies
            assert "2 replies couldn't be used, since the reply isn't JSON" in refusal(*prism, "--judge", server.model)
    paint(tmp_path / "a.png")
    with Endpoint(lambda _, colour: "Who knows?" if colour else {"propositions": ["x"]}) as server:
        assert "Nothing could be scored" in refusal("hallucination", *prism[1:], "--judge", server.model)
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["replies.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", ["eval", "cccaption"])
def test_a_signal_ends_a_command_whose_requests_hang_and_replies_are_kept(command, stop, tmp_path):
    for colour in ("red", "green", "blue"):
        paint(tmp_path / "photos" / f"{colour}.png", colour)
    write(tmp_path / "sentence_transformers.py", "def SentenceTransformer(*_, **__): pass")
    released = threading.Event()

    def script(_, colour):
        if colour == "blue":
            server.lock.release()
            released.wait()
            server.lock.acquire()
        return colour

    with Endpoint(script) as server:
        words, log = f"caption --data photos --model {server.model}", tmp_path / "out.replies"
        if command == "cccaption":
            words = f"photos --min-side 8 --generators {server.model} --judge {server.model}"
            log = tmp_path / "out.work/replies.jsonl"
        process = subprocess.Popen(
            [sys.executable, ROOT / f"{command}.py", *words.split(), "--out", "out"],
            cwd=tmp_path,
            env=fresh_environment(PYTHONPATH=str(tmp_path)),
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job's is ignored
        )
        try:
            while process.poll() is None and (len(server.requests), len(read_lines(log))) != (3, 2):
                time.sleep(0.05)
            process.send_signal(stop)
            errors = process.communicate(timeout=30)[1]  # a request would wait for 300 seconds
        finally:
            process.kill()
            released.set()
    assert process.returncode in (128 + stop, -stop) and b"Traceback" not in errors
    assert sorted(json.loads(line)["text"] for line in log.read_text().splitlines()) == ["green", "red"]
