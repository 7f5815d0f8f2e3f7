"""What a command finds in `--out`: someone else's files, its own, and the work of a model that has moved or changed."""

import hashlib
import json
import shutil

import filelock
import pytest

from runtime.chat import ChatSettings
from runtime.chat.asks import Ask
from runtime.chat.models import ChatModels
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.identity import model_identity
from studies.folders import study_folder
from tests.evaluation import Endpoint, change_weights, coco, paint, refusal, run, summary, write

NOTES = ["my notes", '{"note": 1}\n{"note": 2}', '{"image": "red.png", "caption": "By me."}\n']


@pytest.fixture
def caption(tmp_path):
    with Endpoint(lambda text, _: f"{text}!") as server:
        images = paint(tmp_path / "images" / "red.png").parent
        yield server, ["caption", "--model", server.model, "--data", images, "--out", tmp_path / "notes.jsonl"]


@pytest.mark.parametrize("text", NOTES)
@pytest.mark.parametrize("name", ["notes.jsonl", "notes.jsonl.replies"])
def test_caption_keeps_a_file_that_is_not_its_own(caption, name, text, tmp_path):
    server, command = caption
    write(tmp_path / name, text)
    assert name in refusal(*command)
    assert (tmp_path / name).read_text() == text and not server.requests


def test_caption_replaces_its_own_file_unless_that_would_lose_captions(caption, tmp_path):
    (_, command), out = caption, tmp_path / "notes.jsonl"
    run(*command, "--prompt", "One")
    run(*command, "--prompt", "Two")
    (manifest := tmp_path / ".notes.jsonl.written.jsonl").unlink()  # as an earlier release left it
    run(*command, "--prompt", "Three")
    write(out, out.read_text().replace("Three!", "Corrected."))
    assert "edited since" in refusal(*command)
    manifest.unlink()
    assert "edited since" in refusal(*command)
    assert read_lines(out)[0]["caption"] == "Corrected."


@pytest.fixture
def chair(tmp_path):
    captions = write(tmp_path / "c.jsonl", [{"image": "red.png", "caption": "A dog."}])
    return ["chair", "--captions", captions, "--data", write(tmp_path / "i.json", coco({"red.png": ["dog"]})), "--out"]


@pytest.mark.parametrize("name", ["summary.json", "items.jsonl", "report.html", "replies.jsonl"])
def test_an_evaluation_keeps_a_file_that_is_not_its_own(chair, name, tmp_path):
    path = write(tmp_path / "out" / name, '{"format": 1}')
    assert name in refusal(*chair, tmp_path / "out")
    assert path.read_text() == '{"format": 1}'


def test_a_rerun_keeps_the_users_files_and_edits_even_in_a_result_with_no_manifest(chair, tmp_path):
    run(*chair, out := tmp_path / "out")
    (out / ".written.jsonl").unlink()
    mine = write(out / "pictures" / "mine.jpg", "mine")
    run(*chair, out)
    write(out / "items.jsonl", edited := (out / "items.jsonl").read_text().replace("A dog.", "Checked."))
    assert "items.jsonl wasn't written by this command, or was edited" in refusal(*chair, out)
    assert (mine.read_text(), (out / "items.jsonl").read_text()) == ("mine", edited)


def test_a_command_that_waited_for_the_folder_sees_the_result_that_came_meanwhile(chair, tmp_path, monkeypatch):
    acquire = filelock.FileLock.acquire

    def after_chair(lock, *arguments, **options):
        monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
        run(*chair, tmp_path / "out")
        return acquire(lock, *arguments, **options)

    monkeypatch.setattr(filelock.FileLock, "acquire", after_chair)
    assert "another command's" in refusal("prism", *chair[1:], tmp_path / "out", "--preset", "small")
    assert summary(tmp_path / "out")["command"] == "chair"


def test_compare_refuses_a_result_from_before_a_correction(chair, tmp_path):
    old, new, out = tmp_path / "old", tmp_path / "new", ["--out", tmp_path / "compared"]
    for folder in (old, new):
        run(*chair, folder)
    write(old / "summary.json", {key: value for key, value in summary(old).items() if key != "revision"})
    for pair in ((old, new), (new, old)):
        assert f"{old} was scored under revision 0 of `chair`" in refusal("compare", *pair, *out)
        run("compare", *pair, *out, "--allow-mismatch")
    run("compare", old, old, *out)


def test_commands_keep_out_of_each_others_folders_and_rerun_in_their_own(chair, tmp_path):
    a, both = tmp_path / "a", tmp_path / "both"
    for _ in range(2):
        run(*chair, a)
        run("compare", a, a, "--out", both)
    assert "a comparison" in refusal(*chair, both)
    assert "another command's" in refusal("prism", *chair[1:], a, "--preset", "small")
    for name in ("compare.json", "compare.md", "report.html"):
        path = write(tmp_path / name[-2:] / name, "## my notes")
        assert name in refusal("compare", a, a, "--out", path.parent)
        assert path.read_text() == "## my notes"


@pytest.fixture
def copies(models, tmp_path):
    return [shutil.copytree(models["llama"], tmp_path / name) for name in ("model", "copy")]


def test_compare_knows_a_judge_by_its_weights(copies, tmp_path):
    data = write(tmp_path / "d.jsonl", [{"image": "a.png", "question": "Q?", "options": ["x", "y"], "answer": "A"}])
    command = ["prism", "--data", data, "--captions", write(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "x"}])]
    run(*command, "--judge", copies[0], "--out", tmp_path / "a")
    run(*command, "--judge", f"{copies[1]}/", "--out", tmp_path / "b")
    older = summary(shutil.copytree(tmp_path / "a", tmp_path / "older"))
    older["judge"].pop("judge_digest", None)
    write(tmp_path / "older/summary.json", older)
    for names in (["a", "b", "older"], ["older", "a", "b"]):
        run("compare", *(tmp_path / name for name in names), "--out", tmp_path / "both")
    change_weights(copies[0])
    run(*command, "--judge", copies[0], "--out", tmp_path / "c")
    assert "judged differently" in refusal("compare", tmp_path / "a", tmp_path / "c", "--out", tmp_path / "both")


def test_a_study_knows_a_model_by_its_weights(copies, tmp_path):
    def begin(model):
        with study_folder(tmp_path / "study", "length", {"language": str(model)}):
            pass

    write(tmp_path / "study/study.json", {"format": 1, "study": "length", "language": str(copies[0])})  # an older one
    for model in (f"{copies[0]}/", copies[1], copies[0]):
        begin(model)
    change_weights(copies[0])
    with pytest.raises(UserError, match="--language: its content differs"):
        begin(copies[0])
    begin(copies[1])


def test_a_reply_in_an_older_log_follows_the_weights_once_it_is_found(copies, tmp_path):
    question, log = Ask("x", max_new_tokens=2), tmp_path / "replies.jsonl"
    listing = [[each.name, each.stat().st_size, each.stat().st_mtime_ns] for each in sorted(copies[0].iterdir())]
    setup = [[*listing, str(copies[0].resolve())], "transformers", 1024**2, 16384, True]
    key = hashlib.sha256(json.dumps([setup, vars(question)]).encode()).hexdigest()[:32]
    write(log, [{"format": 1, "key": key, "text": "saved", "value": None, "truncated": False, "problem": ""}])

    def reply(model):
        with ChatModels(ChatSettings(), log) as models:
            return models.ask(str(model), [question])[0].text

    assert [reply(model) for model in copies] == ["saved", "saved"]
    change_weights(copies[0])
    assert reply(copies[0]) != "saved"


@pytest.mark.parametrize(("switch", "is_reused"), [("is false", False), ("is not true", True)])
def test_an_older_reply_is_asked_for_again_if_it_was_made_with_thinking_on(models, tmp_path, switch, is_reused):
    model, log = str(shutil.copytree(models["qwen3_5"], tmp_path / "model")), tmp_path / "replies.jsonl"
    template = tmp_path / "model" / "chat_template.jinja"
    text = template.read_text().replace("enable_thinking is defined and ", "")
    template.write_text(text.replace("enable_thinking is false", f"enable_thinking {switch}"))
    asks = [Ask("x", max_new_tokens=2), Ask("x", max_new_tokens=2, chat=False)]  # the second has no template
    setup = [[model_identity(model)], "transformers", 1024**2, 16384, True]
    keys = [hashlib.sha256(json.dumps([setup, vars(ask)]).encode()).hexdigest()[:32] for ask in asks]
    saved = {"format": 1, "text": "saved", "value": None, "truncated": False, "problem": ""}
    write(log, [saved | {"key": key} for key in keys])
    with ChatModels(ChatSettings(), log) as chat:
        assert [reply.text == "saved" for reply in chat.ask(model, asks)] == [is_reused, True]
