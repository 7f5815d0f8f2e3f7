"""Models with no family, and --no-packing. test_engines.py holds their engine to the common contract."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

import grpo
from judges import Judges
from runtime.cluster.policy import Policy
from runtime.data.images import Picture
from runtime.engine import Completion
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.vllm_engine import Budget, VllmEngine
from runtime.errors import UserError
from runtime.files import read_lines
from tests.helpers import (
    MAX_PIXELS,
    LetterJudge,
    final_weights,
    finish,
    flags,
    noise,
    plain_logprobs,
    same_weights,
    start,
)
from tests.other_models import OTHERS, save_other_model

# Runs the command lines in its argument in turn, so that the ranks start only once.
SEVERAL_RUNS = """
import json, sys, grpo
from runtime.cluster.launch import launch
from runtime.run.config import read_command_line
runs = json.loads(sys.argv[1])
def work():
    for words in runs:
        grpo.train(read_command_line(grpo._defaults, "", words)[0])
launch(work, 2, str)
"""


def all_roles(settings, name, **changes):
    roles = dict.fromkeys(["policy", "completeness_judge", "correctness_judge"], name)
    return replace(settings, **roles, sub_captions="sentences", sampler_start="uniform", lr=3e-3, **changes)


def loaded(folder):
    model, found = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return model


@pytest.mark.parametrize("kind", OTHERS)
def test_the_trainers_logprobs_are_the_models_own_in_passes_of_any_size(models, cluster, kind):
    spec = ModelSpec(models[kind], MAX_PIXELS)
    policy, captions = Policy(spec, cluster), []
    for image in (noise(0, (128, 64)), noise(1)):
        (context,) = spec.encode([Prompt("Describe.", image)])
        captions += [Completion(image, context, tokens, "", [], False) for tokens in ([5, 6, 7], [8], [9, 10])]
    wanted = [plain_logprobs(spec, policy.model, each.picture, "Describe.", each.tokens) for each in captions]
    wanted, mask = torch.nn.utils.rnn.pad_sequence(wanted, batch_first=True), grpo.token_mask(captions, "cpu")
    assert (wanted[:3] - wanted[3:]).abs().max() > 1e-3  # the image matters
    for budget, passes in [(1, 6), (10_000, 2)]:
        batches = policy.micro_batches(captions, budget)
        found = torch.cat([grpo.batch_logprobs(policy, each, mask[each.members], 1.0) for each in batches])
        assert len(batches) == passes
        assert_close(found, wanted, atol=5e-5, rtol=0)


@pytest.mark.parametrize("kind", OTHERS)
def test_a_run_resumes_exactly_and_exports_the_model_with_its_frozen_tower(settings, models, tmp_path, kind):
    s = all_roles(settings, models[kind], freeze_vision=True, images_per_step=2)
    grpo.train(whole := replace(s, out=tmp_path / "whole"))
    grpo.train(replace(s, steps=1))
    grpo.train(s)
    assert same_weights(final_weights(s.out), final_weights(whole.out))
    assert max(line["logprob_gap"] for line in read_lines(s.out / "metrics.jsonl")) < 1e-4
    before, after = loaded(s.policy).state_dict(), loaded(s.out / "final").state_dict()
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {name for name in before if "language_model" in name or "lm_head" in name}


@pytest.mark.parametrize("kind", [*OTHERS, "qwen3_vl"])
def test_all_weights_train_in_bf16_under_fsdp_as_on_a_gpu(settings, models, kind):
    s = all_roles(settings, models[kind], precision="bf16", activation_checkpointing=True, packing=False, steps=1)
    grpo.train(replace(s, images_per_step=2, alpha=1), Judges(LetterJudge()))
    (line,) = read_lines(s.out / "metrics.jsonl")
    assert line["grad_norm"] > 0 and line["logprob_gap"] < 0.05 and line["entropy"] > 0


@pytest.mark.slow
def test_two_ranks_learn_what_one_does_and_resume_with_and_without_lora(settings, models, tmp_path):
    """The second step has one image, so a rank takes only fillers."""
    full = [all_roles(settings, models[kind], out=tmp_path / kind) for kind in OTHERS]
    lora = {"lora_rank": 2, "precision": "bf16", "activation_checkpointing": True}
    adapted = [replace(s, out=s.out.with_suffix(".lora"), **lora) for s in full]
    to_resume = [replace(s, steps=1) for s in (full[0], adapted[-1])]
    runs = list(map(flags, to_resume + full + adapted))
    finish(start("-c", SEVERAL_RUNS, json.dumps(runs)))
    for s in full:
        grpo.train(alone := replace(s, out=s.out.with_suffix(".alone")))
        for one, two in zip(*(read_lines(each.out / "metrics.jsonl") for each in (alone, s)), strict=True):
            assert two | {"seconds": 0} == approx(one | {"seconds": 0}, rel=2e-2, abs=1e-4)
    for s in adapted:
        lines = read_lines(s.out / "metrics.jsonl")
        assert lines[1]["kl"] > 1e-3 and max(line["logprob_gap"] for line in lines) < 0.05
        merged = ModelSpec(str(s.out / "adapter")).load(torch.float32)
        assert_close(merged.state_dict(), loaded(s.out / "final").state_dict(), atol=1e-6, rtol=0)


@pytest.mark.vllm
@pytest.mark.parametrize("kind", OTHERS)
def test_vllm_follows_the_trainer_and_judges_as_its_forward_pass_does(settings, tmp_path, monkeypatch, kind):
    """vLLM's CPU build has linear attention only in bf16, and no two-way attention among Gemma's image tokens."""
    precision, gap = ("bf16", 0.03) if kind == "qwen3_5" else ("fp32", 2e-3)
    name, kept, load = save_other_model(tmp_path / kind, kind, image_tokens=1), [], grpo.load_models
    monkeypatch.setattr(grpo, "load_models", lambda *arguments: kept.append(load(*arguments)) or kept[0])
    s = all_roles(settings, name, engine="vllm", precision=precision, alpha=1, lora_rank=2, images_per_step=2)
    grpo.train(s, Judges(LetterJudge()))
    lines = read_lines(s.out / "metrics.jsonl")
    assert lines[1]["kl"] > 1e-2 and max(line["logprob_gap"] for line in lines) < gap

    engine, final = kept[0][0].engines["policy"], loaded(s.out / "final")
    letters = engine.spec.encode_text(["A", "B"])
    wanted = torch.cat([plain_logprobs(engine.spec, final, noise(0), "Which?", ids) for ids in letters]).softmax(0)
    assert engine.choose([Prompt("Which?", noise(0))], [["A", "B"]]) == [approx(wanted.tolist(), abs=gap)]


@pytest.mark.parametrize(
    ("kind", "tokens", "most"), [("qwen3_5", 8192, 16), ("qwen3_5", 10**6, 512), ("gemma3", 8192, 512)]
)
def test_vllm_gets_no_more_sequences_than_its_cache_has_states_for(models, monkeypatch, kind, tokens, most):
    given = {}
    monkeypatch.setattr("runtime.engine.vllm_engine.start_llm", lambda *_, **options: given.update(options))
    VllmEngine(ModelSpec(models[kind]), 512, torch.bfloat16, Budget(0, 0, tokens, 0.1))
    assert given["max_num_seqs"] == most


def test_no_packing_takes_the_same_steps_and_never_packs(settings, models, tmp_path, monkeypatch):
    s = replace(settings, completeness_judge=models["idefics3"], completeness_style="cloze", steps=1)
    grpo.train(s)
    for name in ("runtime.engine.packing._rows", "grpo.check_packing", "runtime.engine.packing._positions"):
        monkeypatch.setattr(name, None)
    grpo.train(plain := replace(s, packing=False, out=tmp_path / "plain"))
    (first,), (second,) = (read_lines(each.out / "metrics.jsonl") for each in (s, plain))
    assert first["grad_norm"] > 0 and second | {"seconds": 0} == approx(first | {"seconds": 0}, rel=1e-3, abs=1e-5)
    assert_close(*(load_file(each.out / "checkpoints/step-000001/exp_avg.safetensors") for each in (s, plain)))


@pytest.mark.parametrize("kind", OTHERS)
def test_the_longest_prompt_is_found_and_keeps_to_the_pixel_limit(models, kind):
    spec, sizes = ModelSpec(models[kind], 64**2), [(640, 640), (40, 40), (400, 100), (70, 200)]
    lengths = [len(spec.encode([Prompt("", Picture(Image.new("RGB", size)))])[0]) for size in sizes]
    assert spec.longest_prompt("", sizes) == max(lengths) < 70


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("chat_template.jinja", "<start_of_image>", "", "puts no image before the text"),
        ("config.json", '"use_bidirectional_attention": false', '"is_causal": false', "later ones"),
        ("processor_config.json", '"image_seq_length": 4', '"image_seq_length": 5', "its forward pass fails"),
    ],
)
def test_a_model_that_cant_work_is_refused_by_name_before_training(settings, models, tmp_path, file, old, new, problem):
    folder = shutil.copytree(models["gemma3"], tmp_path / "odd")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(UserError, match=f"odd can't be .*{problem}"):
        grpo.train(replace(settings, policy=str(folder)))
    assert not (settings.out / "metrics.jsonl").exists()
