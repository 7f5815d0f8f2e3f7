"""The ways in which a hosted model fails, against a server on loopback, and stopping a command that waits for one."""

import json
import signal
import subprocess
import sys
import threading
import time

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
    ],
)
def test_a_200_without_a_reply_is_retried_and_then_fails_alone(body, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.chat.endpoint._FIRST_DELAY", 0, raising=False)
    failures = {"good": 0, "shaky": 2, "bad": 9}

    def script(text, _):
        failures[text] -= 1
        return body if failures[text] >= 0 else "fine"

    with Endpoint(script) as server:
        replies = ask(tmp_path, server, list(failures), retries=2)
    assert [reply.text for reply in replies] == ["fine", "fine", ""] and "gave no reply" in replies[2].problem
    assert (len(server.requests), len(read_lines(tmp_path / "replies.jsonl"))) == (7, 2)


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
        thinks = "Question: Q" in text and server.requests[-1]["max_completion_tokens"] < 500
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
