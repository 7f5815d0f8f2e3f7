"""The memory plan, and `--plan`."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

import grpo
from bench.gpu_passes import measure_trainer
from bench.step_time import forward_flops
from runtime.cluster.memory import GIB, fitting_plan, longest_sequence, plan_memory, trainer_bytes
from runtime.engine.models import ModelSpec
from studies.random_models import save_random_model
from tests.helpers import VISION_FAMILIES, noise

PAPER = grpo.PRESETS["paper"]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """From a command line to whether it succeeds, and what it says. The hub is out of reach in tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(grpo.PRESETS, "small")  # its configs may or may not have been downloaded

    def run(line):
        monkeypatch.setattr("sys.argv", ["grpo.py", *line.split()])
        try:
            grpo.main()
        except SystemExit as stop:
            return False, str(stop.code)
        return True, capsys.readouterr().out

    return run


def plan(s, gib=78.4, ranks=8):
    return plan_memory(s, s.judge_models, int(gib * GIB), ranks)


@pytest.mark.parametrize(
    ("line", "fits"),
    [
        ("--plan 8x80", True),
        ("--plan 4x80 --preset paper --data absent.jsonl", True),
        ("--plan 1x24", False),
        ("--plan 8x40", False),
        ("--plan=1x24 --preset one-gpu", True),
        ("--plan 1x22.5 --preset one-gpu", True),  # an A10 or an L4
        ("--plan 1x16 --preset one-gpu", False),
    ],
)
def test_the_presets_fit_their_cards_and_a_plan_writes_nothing(command, tmp_path, line, fits):
    succeeded, output = command(line)
    assert succeeded == fits and "Memory plan" in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize("cards", ["8", "0x80", "8x", "8x0", "8x80GB", "axb", "1x1e9", ""])
def test_cards_that_cant_be_read_are_refused(command, cards):
    succeeded, output = command(f"--plan={cards}")
    assert not succeeded and "such as 8x80" in output


@pytest.mark.parametrize(
    ("cards", "flags", "expected"),
    [
        ("1x24", "", "--preset one-gpu"),
        ("1x80", "", "--activation-checkpointing"),
        ("1x40", "--activation-checkpointing --freeze-vision", "--lora-rank 16"),
        ("1x80", "--precision fp32 --activation-checkpointing", "--precision bf16"),
        ("1x24", "--preset one-gpu --no-activation-checkpointing", "--activation-checkpointing"),
        ("1x24", "--completeness-judge Qwen/Qwen2.5-VL-3B-Instruct", "smaller models"),  # the preset's is overridden
    ],
)
def test_every_suggestion_is_new_and_makes_the_plan_fit(command, cards, flags, expected):
    succeeded, output = command(f"--plan {cards} {flags}")
    advice = output.partition("more than fits.")[2]
    assert not succeeded and expected in advice
    for way in advice.splitlines()[1:]:
        if more := re.fullmatch(r"  (\d+) such cards", way):
            assert command(f"--plan {more[1]}{cards[1:]} {flags}")[0]
        else:
            assert not set(way.split()) & set(flags.split()) - {"--precision"}
            assert command(f"--plan {cards} {flags.replace('--no-activation-checkpointing', '')} {way}")[0]


def test_a_refusal_names_force_which_turns_it_into_a_warning(command):
    succeeded, refusal = command("--plan 1x24")
    assert not succeeded and "--force" in refusal and "warning" not in refusal
    succeeded, output = command("--plan 1x24 --force")
    assert succeeded and re.search("(?s)\nwarning: .*more than fits. --force.*--preset one-gpu", output)
    assert "warning" not in command("--plan 8x80 --force")[1]


@pytest.mark.parametrize("gib", [4, 24])
def test_a_forced_plan_gives_each_engine_a_budget_that_vllm_accepts(gib):
    s = replace(PAPER, force=True)
    engines = fitting_plan(s, s.judge_models, gib * GIB, 1, {}).engines
    assert [each.cache_tokens for each in engines.values()] == [2 * longest_sequence(s), 8192, 8192]
    for each in engines.values():  # vLLM refuses a share above 1, or more than is free
        assert each.share == approx(min(1, (each.weight_bytes + each.cache_bytes) / GIB / gib))


@pytest.mark.parametrize(
    ("line", "preempts"),
    [
        ("--plan 8x80", True),
        ("--plan 1x24 --preset one-gpu", True),
        ("--plan 8x80 --max-new-tokens 96", False),
        ("--plan 32x80", False),
        ("--plan 8x80 --engine transformers", False),
    ],
)
def test_the_plan_says_when_a_rollout_can_be_preempted(command, line, preempts):
    assert ("preempts" in command(line)[1]) == preempts


def test_the_papers_plan_has_the_published_sizes_and_room_to_sample():
    result = plan(PAPER)
    assert [budget.weight_bytes / 2e9 for budget in result.engines.values()] == approx([2.13, 3.75, 2.13], abs=0.01)
    assert result.trainer.weights + result.trainer.optimizer == approx(2.13e9 * 18 / 8, rel=0.01)
    policy = result.engines["policy",]
    assert policy.cache_bytes / policy.cache_tokens == approx(28 * 8 * 128 * 2 * 2, rel=1e-3)  # layers, heads, K and V
    assert policy.cache_tokens > 16 * (1040 + 5 * 500)  # a quarter of a rank's groups at once
    engines = sum(budget.share for budget in result.engines.values()) * 78.4 * GIB
    assert result.trainer.total + engines == approx(0.9 * 78.4 * GIB)


def test_the_estimate_of_a_step_counts_the_products_that_pytorch_counts(models):
    model = transformers.AutoModelForImageTextToText.from_pretrained(models["qwen3_vl"])
    ids = torch.tensor([[model.config.image_token_id] * 16 + [5] * 24])
    image = {"pixel_values": torch.zeros(64, 1536), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, mm_token_type_ids=(ids != 5).int(), logits_to_keep=20, **image)
    counts = counter.get_flop_counts()["Global"]
    products = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    assert forward_flops(model, 16, 20, 1, 20)[0] == approx(products, rel=0.03)


def test_judges_of_one_model_are_counted_once():
    assert list(plan(replace(PAPER, completeness_judge=PAPER.policy)).engines) == [
        ("policy",),
        ("completeness", "correctness"),
    ]


@pytest.mark.parametrize("way", [{"freeze_vision": True}, {"lora_rank": 16}, {"activation_checkpointing": True}])
def test_the_plan_counts_what_a_real_pass_allocates(tmp_path, way):
    model = save_random_model(tmp_path, text={"intermediate_size": 4096}, vision={"intermediate_size": 1024})
    planned, measured = measure_trainer(grpo.Settings(policy=model, **way), 256, 32).values()
    assert (planned["weights"], planned["optimizer"]) == (measured["weights"], measured["optimizer"])
    assert 0.8 < planned["activations"] / measured["activations"] < 1.3


@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize("side", [64, 128, 400])
def test_the_config_alone_gives_the_tokens_of_an_image(models, family, side):
    spec = ModelSpec(models[family], side**2)
    ids = spec.image_inputs(noise(0, (side, side)))["input_ids"]
    tokens = (ids == spec.config.image_token_id).sum().item()
    assert tokens <= spec.family.vision_shape(spec.config, side**2).tokens <= 1.3 * tokens


def test_llava_is_planned_from_a_folder_that_holds_only_its_config(command, tmp_path):
    vision = transformers.SiglipVisionConfig(image_size=384, patch_size=16, num_hidden_layers=2)
    text = transformers.Qwen2Config(hidden_size=512, intermediate_size=1024, num_hidden_layers=2)
    transformers.LlavaConfig(vision_config=vision, text_config=text).save_pretrained(folder := tmp_path / "llava")
    assert command(f"--plan 1x80 --policy {folder}")[0]
    s = replace(PAPER, policy=str(folder))
    assert 24 * 24 < longest_sequence(s) - s.max_new_tokens < 1.3 * 24 * 24
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    language = model.model.language_model.num_parameters() + model.lm_head.weight.numel()
    assert trainer_bytes(replace(s, freeze_vision=True), 1).optimizer == 12 * language


def test_a_policy_without_a_family_is_planned_but_for_its_activations(command, tmp_path):
    transformers.Gemma3Config().save_pretrained(tmp_path)
    succeeded, output = command(f"--plan 8x80 --policy {tmp_path}")
    assert succeeded and "can't size" in output
    result = plan(replace(PAPER, policy=str(tmp_path)))
    engines = sum(budget.share for budget in result.engines.values()) * 78.4 * GIB
    assert 0.9 * 78.4 * GIB - result.trainer.total - engines == approx(0.75 * result.spare_bytes)
    assert not command(f"--plan 1x24 --policy {tmp_path}")[0]  # its weights alone are too much


def test_a_plan_refuses_what_the_run_would(command, models):
    assert "can't see images" in command(f"--plan 8x80 --policy {models['llama']}")[1]
    assert "can't see images" in command(f"--plan 8x80 --correctness-judge {models['llama']}")[1]
    assert "too few for a question" in command("--plan 8x80 --judge-context 512")[1]
    assert "exceed its context" in command("--plan 8x80 --max-new-tokens 1000000")[1]
    assert "absent: can't load" in command("--plan 8x80 --policy ./absent")[1]
