"""The model that comes out is the model that was trained."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import grpo
from judges import Judges
from runtime.chat.weights import starting_model
from runtime.errors import UserError
from runtime.files import read_lines
from tests.helpers import VISION_FAMILIES, LetterJudge, final_weights, same_weights


@pytest.fixture
def s(settings):
    return replace(settings, alpha=1, sampler_start="uniform", steps=1)


@pytest.fixture
def base(s, tmp_path):
    return shutil.copytree(s.policy, tmp_path / "base")


def train(s, **changes):
    grpo.train(s := replace(s, **changes), Judges(LetterJudge()))
    return s


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loaded(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).state_dict()


def give_it_a_head(base):
    weights = load_file(base / "model.safetensors")
    (embeddings,) = [each for name, each in weights.items() if "embed_tokens" in name]
    head = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)) / 10
    save_file(weights | {"lm_head.weight": head}, base / "model.safetensors", {"format": "pt"})
    edit(base / "config.json", tie_word_embeddings=True)
    return head


@pytest.mark.parametrize(
    ("family", "saved_by", "changes"),
    [
        *((family, "5.19.0", {}) for family in VISION_FAMILIES),
        ("qwen3_vl", "4.57.0", {"activation_checkpointing": True}),
        ("qwen3_vl", "5.19.0", {"lora_rank": 4, "precision": "bf16", "activation_checkpointing": True}),
        pytest.param("qwen3_vl", "5.19.0", {"engine": "vllm"}, marks=pytest.mark.vllm),
    ],
    ids=str,
)
def test_at_lr_0_the_export_is_the_start_though_its_config_calls_its_own_head_tied(
    s, models, tmp_path, family, saved_by, changes
):
    head = give_it_a_head(base := shutil.copytree(models[family], tmp_path / "base"))
    edit(base / "config.json", transformers_version=saved_by)
    final = train(s, policy=str(base), lr=0, force=False, **changes).out / "final"
    assert same_weights(loaded(final), loaded(base)) and loaded(final)["lm_head.weight"].equal(head)
    assert json.loads((final / "config.json").read_text())["tie_word_embeddings"] is False


def test_adapters_over_a_rounded_base_are_merged_into_the_exact_one(s):
    import peft

    s = train(s, lora_rank=4, precision="bf16", activation_checkpointing=True)
    model = transformers.AutoModelForImageTextToText.from_pretrained(s.policy)
    wanted = peft.PeftModel.from_pretrained(model, s.out / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(loaded(s.out / "final"), dict(wanted), atol=1e-6, rtol=0)
    assert not same_weights(wanted, loaded(s.policy))


def test_generation_settings_that_transformers_wont_save_are_kept(s, base):
    given = {"do_sample": False, "temperature": 0.7, "top_p": 0.8, "eos_token_id": [258, 256]}
    (base / "generation_config.json").write_text(json.dumps(given))
    final = train(s, policy=str(base)).out / "final"
    assert json.loads((final / "generation_config.json").read_text()).items() >= given.items()


def test_a_model_that_cant_be_saved_is_refused_before_training(s, monkeypatch):
    def refuse(*_):
        raise ValueError("no way")

    monkeypatch.setattr(transformers.ProcessorMixin, "save_pretrained", refuse)
    with pytest.raises(UserError, match="could be trained but not saved again: no way"):
        train(s)
    assert [path.name for path in s.out.iterdir() if path.name != ".lock"] == []


def test_a_disk_without_room_for_the_run_is_refused_before_training(s, monkeypatch):
    s = replace(s, steps=4, save_every=2, export_every=4)
    needed = sum(path.stat().st_size for path in train(s, out=s.out / "roomy").out.rglob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.95 * needed))
    with pytest.raises(UserError, match=r"for its checkpoints and models.*add --force"):
        train(s, force=False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    train(s, force=False)


def test_best_holds_the_highest_held_out_reward_through_a_collapse_and_a_resume(s, held_out, monkeypatch):
    rewards, summary = iter([0.2, 0.7, 0.5, 0.6, 0.1]), grpo.Trainer._summary

    def scripted(trainer, records):
        return summary(trainer, records) | ({"reward": next(rewards)} if len(records) == 3 else {})

    monkeypatch.setattr(grpo.Trainer, "_summary", scripted)
    s = train(s, val_data=held_out, val_every=1, export_every=1, steps=2)
    train(s, steps=4)
    assert [line["reward"] for line in read_lines(s.out / "validation.jsonl")] == [0.2, 0.7, 0.5, 0.6, 0.1]
    assert json.loads((s.out / "best" / "best.json").read_text()) == {"step": 1, "reward": 0.7}
    best = load_file(s.out / "best" / "model.safetensors")
    assert same_weights(best, load_file(s.out / "exports/step-000001/model.safetensors"))
    assert not same_weights(best, final_weights(s.out))


def test_best_is_never_left_from_a_failed_try_with_another_model(s, models, held_out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(grpo.Trainer, "step", lambda *_: 1 / 0)
        train(s, val_data=held_out)
    summary = grpo.Trainer._summary
    monkeypatch.setattr(grpo.Trainer, "_summary", lambda *given: summary(*given) | {"reward": -9})
    train(s, val_data=held_out, policy=models["idefics3"])
    assert json.loads((s.out / "best" / "config.json").read_text())["model_type"] == "idefics3"


def test_a_users_own_best_folder_is_left_alone(s, held_out):
    shutil.copytree(train(s).out / "final", s.out / "best")
    with pytest.raises(UserError, match=r"best/config\.json wasn't written by this command"):
        train(s, steps=2, val_data=held_out)


def test_a_hub_model_is_pinned_to_its_commit(s, tmp_path, monkeypatch):
    repository, first, second = tmp_path / "hub" / "models--someone--model", "1" * 40, "2" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    shutil.copytree(s.policy, repository / "snapshots" / first)
    give_it_a_head(shutil.copytree(s.policy, repository / "snapshots" / second))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first)
    whole = train(s, steps=2, out=tmp_path / "whole")

    s = train(s, policy="someone/model")
    (repository / "refs" / "main").write_text(second)
    assert same_weights(final_weights(train(s, steps=2).out), final_weights(whole.out))
    assert json.loads((s.out / "config.json").read_text())["experiment"]["commits"] == {"someone/model": first}
    assert "lm_head.weight" in final_weights(train(s, out=tmp_path / "later").out)

    def start_of(run):  # for `eval.py caption --like`
        return starting_model(run, json.loads((run / "config.json").read_text()))

    assert (start_of(s.out), start_of(tmp_path / "later")) == (str(repository / "snapshots" / first), "someone/model")
