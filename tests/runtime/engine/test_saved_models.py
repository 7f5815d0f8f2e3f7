"""Models as other tools save them: adapters, templates that think, altered processors and damaged weights."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import grpo
from judges import Judges
from runtime.data.images import Picture
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.vllm_engine import VllmEngine
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.identity import model_identity
from tests.evaluation import change_weights, run
from tests.helpers import MAX_PIXELS, LetterJudge, noise, plain_logprobs

load = transformers.AutoModelForImageTextToText.from_pretrained


@pytest.fixture
def base(models, tmp_path):
    return shutil.copytree(models["qwen3_vl"], tmp_path / "base")


def train(settings, policy, **changes):
    s = replace(settings, policy=str(policy), alpha=1, sampler_start="uniform", steps=1, **changes)
    grpo.train(s, Judges(LetterJudge()))
    return s.out


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_adapter(base, folder, **options):
    """Returns the model that it makes, not merged."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options)
    model = peft.get_peft_model(load(base), config)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.mul_(1.5)
    model.save_pretrained(folder)
    return model


def logprobs(base, model):
    return plain_logprobs(ModelSpec(str(base), MAX_PIXELS), model, noise(0), "Hi", [5, 6, 7]).tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, of adapters on a tied head
@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("adapter", {}),
        ("base", {"use_dora": True}),
        ("adapter", {"modules_to_save": ["lm_head"]}),
        ("adapter", {"target_modules": ["lm_head"]}),
    ],
    ids=str,
)
def test_an_adapter_is_merged_into_its_base_and_exported(settings, models, base, tmp_path, place, options):
    wanted = logprobs(base, save_adapter(base, tmp_path / place, **options))
    final = train(settings, tmp_path / place, lr=0) / "final"
    assert logprobs(base, load(final)) == approx(wanted, abs=1e-4) != logprobs(base, load(models["qwen3_vl"]))
    assert not list(final.glob("adapter*"))


def test_an_adapter_trained_on_an_adapter_holds_both_from_any_directory(settings, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train(settings, "base", lora_rank=2, out=tmp_path / "first")
    second = train(settings, "first/adapter", lora_rank=2, precision="bf16", activation_checkpointing=True)
    monkeypatch.chdir("/")
    for out in (first, second):
        merged = ModelSpec(str(out / "adapter")).load(torch.float32)
        assert_close(merged.state_dict(), load(out / "final").state_dict(), atol=1e-6, rtol=0)


def test_an_adapter_captions_as_its_merged_model_does_and_follows_its_base(base, data, tmp_path):
    save_adapter(base, tmp_path / "adapter").merge_and_unload().save_pretrained(shutil.copytree(base, tmp_path / "all"))
    captions = []
    for name in ("adapter", "all", "base"):
        out = tmp_path / f"{name}.jsonl"
        run("caption", "--data", data, "--limit", 1, "--max-new-tokens", 8, "--model", tmp_path / name, "--out", out)
        captions.append(read_lines(out)[0]["caption"])
    adapted, merged, before = captions
    assert adapted == merged != before
    identity = model_identity(str(tmp_path / "adapter"))
    change_weights(base)
    assert model_identity(str(tmp_path / "adapter")) != identity


@pytest.mark.vllm
def test_vllm_runs_an_adapter_that_lies_in_its_bases_folder(base, cluster):
    model = save_adapter(base, base)
    spec = ModelSpec(str(base), MAX_PIXELS)
    ((sample,),) = VllmEngine(spec, 512, torch.float32).generate([Prompt("Hi", noise(0))], [0], 1, 4)
    assert sample.logprobs == approx(plain_logprobs(spec, model, noise(0), "Hi", sample.tokens).tolist(), abs=2e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_unties_its_bases_head_is_refused_before_vllm_starts(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", modules_to_save=["lm_head"])
    with pytest.raises(UserError, match="adapter changes the output head"):
        VllmEngine(ModelSpec(str(tmp_path / "adapter")), 512, torch.float32)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda folder: edit(folder / "adapter_config.json", base_model_name_or_path="/gone"), "names, /gone"),
        (lambda folder: edit(folder / "adapter_config.json", base_model_name_or_path=None), "give the adapter's base"),
        (lambda folder: edit(folder / "adapter_config.json", r=8), "can't merge it"),
        (lambda folder: edit(folder / "adapter_config.json", target_modules=["k_proj"]), "missing adapter keys"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "not .bin"),
    ],
)
def test_an_adapter_that_doesnt_fit_is_refused(base, tmp_path, damage, problem):
    save_adapter(base, tmp_path / "adapter")
    damage(tmp_path / "adapter")
    with pytest.raises(UserError, match=problem):
        ModelSpec(str(tmp_path / "adapter")).load(torch.float32)


def test_thinking_is_turned_off_or_the_model_is_refused(settings, models, tmp_path):
    spec = ModelSpec(models["qwen3_5"], MAX_PIXELS)
    for ids in spec.encode([Prompt("Describe.", noise(0)), Prompt("Which?")]):
        assert spec.tokenizer.decode(ids).endswith("assistant\n<think>\n\n</think>\n\n")
    template = shutil.copytree(models["qwen3_5"], tmp_path / "thinker") / "chat_template.jinja"
    template.write_text(template.read_text().replace("enable_thinking is false", "false"))
    for role in ("policy", "completeness_judge", "correctness_judge"):
        with pytest.raises(UserError, match="thinker always thinks"):
            grpo.train(replace(settings, **{role: str(template.parent)}))


def test_a_quantised_model_cant_be_trained(settings, base):
    edit(base / "config.json", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    with pytest.raises(UserError, match="quantised models can't be trained"):
        train(settings, base)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_a_processor_that_was_saved_with_resizing_off_keeps_to_the_pixel_limit(models, tmp_path, kind):
    path = shutil.copytree(models[kind], tmp_path / "tuned") / "processor_config.json"
    edit(path, image_processor=json.loads(path.read_text())["image_processor"] | {"do_resize": False})
    spec = ModelSpec(str(path.parent), 4096)
    for size in [(100, 75), (640, 640)]:
        (ids,) = spec.encode([Prompt("", Picture(noise(0, size).image))])
        assert 1 <= ids.count(spec.config.image_token_id) <= 4


def test_a_chat_template_that_only_the_tokenizer_has_is_used(models, base):
    edit(base / "tokenizer_config.json", chat_template=(base / "chat_template.jinja").read_text())
    (base / "chat_template.jinja").unlink()
    assert ModelSpec(str(base)).template(True) == ModelSpec(models["qwen3_vl"]).template(True)


def test_a_weight_that_was_never_gathered_is_named_in_one_line(base, caplog):
    weights, name = load_file(base / "model.safetensors"), "model.language_model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: torch.zeros(0)}, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=rf"its weight {name} has the shape \[0\]") as error:
        ModelSpec(str(base)).load(torch.float32)
    assert "\n" not in str(error.value) and not caplog.text
