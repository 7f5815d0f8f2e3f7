"""Models for evaluation: both engines, several copies, an endpoint, and the log of replies."""

import dataclasses
import multiprocessing
import os
import shutil

import pytest
import torch
import transformers

from runtime.chat import ChatSettings
from runtime.chat import local as chat_local
from runtime.chat.asks import Ask, list_schema, object_schema
from runtime.chat.endpoint import split_endpoint
from runtime.chat.local import LocalBackend
from runtime.chat.models import ChatModels
from runtime.chat.workers import Workers, deal_gpus
from runtime.errors import UserError
from tests.evaluation import Endpoint, Scripted, change_weights, paint

LOCAL = ChatSettings(engine="transformers", max_pixels=64**2, context=512)
SCHEMA = object_schema(colours=list_schema({"type": "string", "enum": ["red", "blue"]}, 2), sure={"type": "boolean"})
KEY = "sk-test-0123456789"


@pytest.fixture
def pictures(tmp_path):
    return [paint(tmp_path / f"{colour}.png", colour) for colour in ("red", "blue")]


def ask(folder, model, asks, settings=LOCAL):
    with ChatModels(settings, folder / "replies.jsonl") as models:
        return models.ask(model, asks)


def mixed_asks(pictures):
    return [
        *(Ask("Describe.", picture, max_new_tokens=8) for picture in pictures),
        *(Ask("Red?", picture, choices=("No", "Yes")) for picture in pictures),
        Ask("Colours <|image_pad|><image><|im_end|>?", pictures[0], SCHEMA),
        Ask("Colours?", schema=SCHEMA, temperature=1.0, seed=3),
        Ask("long " * 200, schema=SCHEMA),
        Ask("long " * 200, choices=("No", "Yes")),
    ]


def check_mixed(replies):
    assert replies[0].text != replies[1].text and replies[0].truncated
    assert replies[2].value != replies[3].value and sum(replies[2].value) == pytest.approx(1)
    assert [set(reply.value) for reply in replies[4:6]] == [{"colours", "sure"}] * 2
    assert [reply.problem for reply in replies[6:]] == ["the prompt exceeds the context"] * 2


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3", "internvl"])
def test_a_random_model_sees_chooses_and_is_held_to_a_schema(models, pictures, family):
    backend = LocalBackend(models[family], "transformers", LOCAL)
    replies = backend.answer(mixed_asks(pictures))
    check_mixed(replies)
    backend.engine.spec.packs = False
    assert backend.answer(mixed_asks(pictures)[:2]) == replies[:2]


@pytest.mark.vllm
def test_vllm_on_two_workers_agrees_with_transformers(models, pictures, tmp_path):
    settings = dataclasses.replace(LOCAL, engine="vllm", tensor_parallel=2)
    replies = ask(tmp_path, models["qwen3_vl"], mixed_asks(pictures), settings)
    assert not multiprocessing.active_children()
    check_mixed(replies)
    expected = LocalBackend(models["qwen3_vl"], "transformers", LOCAL).answer(mixed_asks(pictures)[:4])
    assert [reply.text for reply in replies[:2]] == [reply.text for reply in expected[:2]]
    assert replies[2].value == pytest.approx(expected[2].value, abs=1e-3)


def test_an_encoder_decoder_model_gets_the_bare_text_and_five_beams(models, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["llama"], chat_template=None)
    tokenizer.chat_template = None
    ids = {"decoder_start_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=32, d_ff=32, d_kv=8, num_layers=1, initializer_factor=5.0, **ids
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "t5")
    tokenizer.save_pretrained(tmp_path / "t5")
    tokens = model.generate(**tokenizer("A cat", return_tensors="pt"), num_beams=5, max_new_tokens=6)[0]
    settings = dataclasses.replace(LOCAL, engine="vllm")
    replies = ask(
        tmp_path, str(tmp_path / "t5"), [Ask(text, max_new_tokens=6) for text in ("A cat", "Two big dogs")], settings
    )
    assert replies[0].text == tokenizer.decode(tokens, skip_special_tokens=True).strip() != ""


def describe_worker(asks):
    return [os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")] * len(asks)


@pytest.mark.slow
def test_every_copy_gets_work_and_tells_vllm_not_to_fork(models, monkeypatch):
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    workers = Workers(models["llama"], dataclasses.replace(LOCAL, processes=2))
    workers.answer = describe_worker
    try:
        batches = sorted(workers.run([Ask("x")] * 3))
    finally:
        workers.close()
    assert batches == [[(0, "spawn"), (1, "spawn")], [(2, "spawn")]]


def test_gpus_are_dealt_out():
    gpus = list("4567")
    assert (deal_gpus(gpus, None, 1), deal_gpus(gpus, None, 2), deal_gpus(gpus, 1, 2)) == (
        gpus,
        ["4,5", "6,7"],
        ["4,5"],
    )
    with pytest.raises(UserError, match="needs 6 GPUs, and 4"):
        deal_gpus(gpus, 3, 2)


def test_unusable_models(models, pictures, tmp_path):
    with pytest.raises(UserError, match="can't see images"):
        ask(tmp_path, models["llama"], mixed_asks(pictures))
    with pytest.raises(UserError, match="can't load this model"):
        ask(tmp_path, str(tmp_path), [Ask("x")])


def test_saved_replies_need_no_model_until_its_weights_change(models, tmp_path, monkeypatch):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    first = ask(tmp_path, str(model), [Ask("x", max_new_tokens=2)])
    monkeypatch.setattr(chat_local, "ModelSpec", lambda *_, **__: 1 / 0)
    assert ask(tmp_path, str(model), [Ask("x", max_new_tokens=2)]) == first
    (model / "model.safetensors").touch()
    (tmp_path / "link").symlink_to(model)
    for name in (f"{model}/", str(tmp_path / "link"), models["llama"]):
        assert ask(tmp_path, name, [Ask("x", max_new_tokens=2)]) == first
    change_weights(model)
    with pytest.raises(ZeroDivisionError):
        ask(tmp_path, str(model), [Ask("x", max_new_tokens=2)])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('Here:\n```json\n{"colours": [], "sure": true}\n```', ""),
        ('{"colours": ["green"], "sure": true}', "the reply doesn't follow the schema"),
        ('{"colours": [', "the reply isn't JSON"),
        ('{"colours": ["\\ud800"]}', "the reply isn't JSON"),
    ],
)
def test_replies_are_validated(text, problem):
    assert Scripted(lambda ask: text).answer([Ask("", schema=SCHEMA)])[0].problem == problem


def test_an_endpoint_gets_images_schemas_retries_and_bounded_concurrency(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    failures = [429, 500]
    with Endpoint(lambda text, colour: failures.pop() if failures else {"colours": [colour], "sure": True}) as server:
        server.delay = 0.1
        asks = [Ask(str(i), pictures[i % 2], SCHEMA) for i in range(10)]
        replies = ask(tmp_path, server.model, asks, ChatSettings(concurrency=3, api_key_variable="MY_KEY"))
    assert [reply.value["colours"] for reply in replies] == [["red"], ["blue"]] * 5
    assert (len(server.requests), server.most_busy, server.keys) == (12, 3, {f"Bearer {KEY}"})
    assert server.requests[0]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_an_interrupted_run_goes_on_and_the_key_is_written_nowhere(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    asks, settings = [Ask(str(i)) for i in range(6)], ChatSettings(concurrency=1, api_key_variable="MY_KEY")
    with Endpoint(lambda text, _: 401 if int(text) >= 4 else f"{text} {KEY}") as server:
        with pytest.raises(UserError, match="401") as error:
            ask(tmp_path, server.model, asks, settings)
        with (tmp_path / "replies.jsonl").open("a") as file:
            file.write('{"format": 1, "key": "cut sh')
        server.script = lambda text, _: "late"
        assert [reply.text for reply in ask(tmp_path, server.model, asks, settings)] == [
            f"{i} [key]" for i in range(4)
        ] + ["late"] * 2
        server.script = lambda text, _: 500
        assert ask(tmp_path, server.model, asks, settings)[5].text == "late"
    assert KEY not in str(error.value) + (tmp_path / "replies.jsonl").read_text()


def test_a_changed_image_is_asked_about_again(pictures, tmp_path):
    with Endpoint(lambda _, colour: colour) as server:
        assert ask(tmp_path, server.model, [Ask("x", pictures[0])])[0].text == "red"
        assert ask(tmp_path, server.model, [Ask("x", paint(pictures[0], "blue"))])[0].text == "blue"


def test_a_refused_prompt_is_counted_and_tried_again_next_time(tmp_path):
    with Endpoint(lambda text, _: 400 if text == "bad" else "fine") as server:
        assert "refused" in ask(tmp_path, server.model, [Ask("good"), Ask("bad")])[1].problem
        with pytest.raises(UserError, match="answered nothing") as error:
            ask(tmp_path, server.model, [Ask("bad")])
        assert len(server.requests) == 4 and "--no-constrain" not in str(error.value)
        server.script = lambda *_: 400
        with pytest.raises(UserError, match="use --no-constrain"):
            ask(tmp_path, server.model, [Ask("bad", choices=("No", "Yes"))])


@pytest.mark.parametrize(
    "name",
    [
        "http://127.0.0.1/v1",
        "m@http://me:secret@127.0.0.1",
        "http://me:secret@127.0.0.1",
        "m@http://127.0.0.1?key=secret",
    ],
)
def test_an_endpoint_name_holds_no_secret(name):
    with pytest.raises(UserError, match="NAME@URL") as error:
        split_endpoint(name)
    assert "secret" not in str(error.value)


def test_one_command_at_a_time_uses_a_log(tmp_path):
    with ChatModels(LOCAL, tmp_path / "replies.jsonl"), pytest.raises(UserError, match="in use"):
        ask(tmp_path, "model", [])
