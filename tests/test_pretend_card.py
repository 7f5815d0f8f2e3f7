"""The `cuda` branches, on a pretend card where a tensor on the wrong device raises."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from pytest import approx

import grpo
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask, object_schema
from runtime.chat.local import LocalBackend
from runtime.cluster import Cluster
from runtime.cluster.placement import check_node
from runtime.engine import packing, segments, transformers_engine, vllm_engine
from runtime.errors import UserError
from runtime.files import read_lines
from studies.random_models import save_random_model
from tests.helpers import MAX_PIXELS, noise
from tests.pretend_card import CARD, HOST, on_card, pretend_card

WRONG_DEVICE = "same device.*cuda:0 and cpu"


@pytest.fixture
def s(settings, monkeypatch):
    monkeypatch.setattr(grpo, "probe", lambda *_: {})  # it asks the judges as a step does, but many times more
    sizes = {"limit": 2, "images_per_step": 2, "images_per_update": 1, "group_size": 2, "max_new_tokens": 3}
    return replace(settings, engine="transformers", steps=1, queries_per_image=1, sampler_tries=1, **sizes)


@pytest.fixture
def loaded(monkeypatch):
    """The models of each run."""
    runs, load = [], grpo.load_models
    monkeypatch.setattr(grpo, "load_models", lambda *more: runs.append(load(*more)) or runs[-1])
    return runs


def test_the_card_follows_cudas_rules():
    with pretend_card():
        card, host = torch.ones(3, device="cuda"), torch.ones(3)
        picks = torch.tensor([0, 2])
        for there in (card * 2, card[picks], card + torch.tensor(1.0), host.to(card), card.new_zeros(1), card.int()):
            assert there.device == CARD and there.is_cuda
        assert (host.device, card.cpu().device, host.copy_(card).device) == (HOST, HOST, HOST)
        for wrong in (
            lambda: card + host,
            lambda: torch.cat([card, host]),
            lambda: host[picks.to(CARD)],
            lambda: card.index_select(0, picks),
            lambda: card.__setitem__([0, 1, 2], host),
            lambda: torch.nn.Linear(3, 1)(card),
        ):
            with pytest.raises(RuntimeError, match=WRONG_DEVICE):
                wrong()
        with pytest.raises(TypeError, match="numpy"):
            card.numpy()
    assert not torch.cuda.is_available() and card.device == HOST


def test_the_papers_recipe_trains_resumes_and_exports(s, loaded, capsys):
    with pretend_card():
        grpo.train(s)
        grpo.train(replace(s, steps=2))
    models, _ = loaded[-1]
    assert models.policy.cluster.device == CARD and models.policy.sharded and models.policy.dtype == torch.bfloat16
    assert all(on_card(each) for engine in models.engines.values() for each in engine.model.parameters())
    first, second = read_lines(s.out / "metrics.jsonl")
    assert second["kl"] > 0 and first["grad_norm"] > 0 and max(first["logprob_gap"], second["logprob_gap"]) < 0.05
    assert "Memory plan for 1 x 79.0 GiB" in capsys.readouterr().out and (s.out / "final" / "config.json").exists()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2_5_vl", {"lora_rank": 4, "freeze_vision": True, "activation_checkpointing": True}),
        ("idefics3", {"precision": "fp32", "freeze_vision": True, "completeness_style": "cloze"}),
    ],
)
def test_the_other_presets_ways_train(s, models, loaded, family, changes):
    s = replace(s, policy=models[family], correctness_judge=models[family], completeness_judge=models["llama"])
    with pretend_card():
        grpo.train(replace(s, sampler_start="uniform", **changes))
    assert all(map(on_card, loaded[0][0].policy.model.parameters()))
    (step,) = read_lines(s.out / "metrics.jsonl")
    assert step["grad_norm"] > 0 and step["logprob_gap"] < 0.05


def test_a_run_keeps_the_precision_of_the_device_that_it_began_on(s):
    grpo.train(s)
    with pretend_card():
        assert grpo.resumed_settings(s, grpo.PRESETS).precision == "fp32"
        assert grpo.resumed_settings(replace(s, out=s.out / "new"), grpo.PRESETS).precision == "bf16"
    assert grpo.resumed_settings(replace(s, precision="fp32"), grpo.PRESETS).precision == "fp32"


def test_a_plan_that_doesnt_fit_stops_the_run_or_with_force_warns_once(s, capsys):
    def run(s):
        check_node(s, {s.preset: s})
        grpo.train(s)

    with pretend_card(total_gib=1):
        for refuses in (run, grpo.train):
            with pytest.raises(UserError, match=r"more than fits.*--force"):
                refuses(replace(s, force=False))
        run(s)
    assert "".join(capsys.readouterr()).count("more than fits. --force") == 1 and (s.out / "final").exists()


def test_vllm_is_the_default_and_gets_its_budget_its_graphs_and_the_timeout(s, monkeypatch):
    monkeypatch.setattr(vllm_engine, "start_llm", start := mock.Mock())
    with pretend_card():
        grpo.load_models(replace(s, engine=None, timeout_minutes=77), Cluster())
    options = [call.kwargs for call in start.call_args_list]
    assert len(options) == 3 and 0.8 < sum(each["gpu_memory_utilization"] for each in options) < 0.9
    for each in options:
        assert each["kv_cache_memory_bytes"] > 2**30 and not each["enforce_eager"]
        assert each["cpu_distributed_timeout_seconds"] == each["distributed_timeout_seconds"] == 77 * 60


def test_the_reward_alone_is_the_cpus(s):
    query = {"question": "Which?", "options": ["red", "blue"], "answer": "A"}
    s, arguments = replace(s, precision="fp32"), ([noise(0).image], ["A red cup stands on a table."], [[query]])
    (wanted,) = grpo.load_reward(s)(*arguments)
    with pretend_card():
        (score,) = grpo.load_reward(s)(*arguments)
    assert score.terms == approx(wanted.terms, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_evaluation_writes_chooses_and_follows_a_schema(tmp_path, dtype):
    name = save_random_model(tmp_path / "model", dtype=dtype, text={"initializer_range": 0.1})
    noise(0).image.save(photo := tmp_path / "photo.png")
    schema = object_schema(a={"type": "boolean"})
    asks = [Ask("Describe.", photo, max_new_tokens=3), Ask("Red?", photo, choices=("No", "Yes"))]
    asks.append(Ask("Red?", photo, schema, temperature=1.0))
    with pretend_card():
        backend = LocalBackend(name, "transformers", ChatSettings(max_pixels=MAX_PIXELS))
        written, chosen, held = backend.answer(asks)
        assert (backend.engine.model.device, backend.engine.model.dtype) == (CARD, dtype)
    assert written.text and sum(chosen.value) == approx(1) and set(held.value) == {"a"}


def test_a_fault_that_a_cpu_hides_is_caught_in_the_trainer(s, monkeypatch):
    monkeypatch.setattr(packing, "find_segments", lambda depths, _: segments.find_segments(depths, HOST))
    with pretend_card(), pytest.raises(RuntimeError, match="index_select got cuda:0 and cpu"):
        grpo.train(s)


def test_a_fault_that_a_cpu_hides_is_caught_in_a_judge(s, monkeypatch):
    score = transformers_engine._logprobs
    monkeypatch.setattr(transformers_engine, "_logprobs", lambda logits, tokens: score(logits, tokens.cpu()))
    query = {"question": "Which?", "options": ["red", "blue"], "answer": "A"}
    with pretend_card(), pytest.raises(RuntimeError, match=WRONG_DEVICE):
        grpo.load_reward(s)([noise(0).image], ["A red cup."], [[query]])
