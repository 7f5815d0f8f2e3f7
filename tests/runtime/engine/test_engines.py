"""One contract, for the transformers engine and for real vLLM."""

import json
import shutil
import types

import pytest
import torch
import transformers
from pytest import approx

from runtime.data.images import Picture, fit_image
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.engine.vllm_engine import Budget, VllmEngine
from runtime.errors import UserError
from tests.helpers import MAX_PIXELS, VISION_FAMILIES, noise, plain_logprobs
from tests.other_models import OTHERS

ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]


@pytest.fixture(scope="module", params=ENGINES)
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=[*VISION_FAMILIES, *OTHERS])
def engine(request, kind, models, cluster, tmp_path_factory):
    """Its model asks for top-k and a repetition penalty, has many end tokens, and pads with one of them."""
    if kind == "vllm" and request.param in OTHERS:
        pytest.skip("test_plain.py trains these on vLLM")
    folder = shutil.copytree(models[request.param], tmp_path_factory.mktemp("engine") / "model")
    ends = list(range(100, 120))
    wishes = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "eos_token_id": ends, "pad_token_id": 100}
    (folder / "generation_config.json").write_text(json.dumps(wishes))
    return build(kind, str(folder))


def build(kind, name):
    spec = ModelSpec(name, MAX_PIXELS)
    return (
        VllmEngine(spec, 512, torch.float32)
        if kind == "vllm"
        else TransformersEngine(spec, 512, spec.load(torch.float32))
    )


@pytest.fixture
def model(engine):
    """The same weights, to compare with. The engine gets them back afterwards."""
    yield engine.spec.load(torch.float32).requires_grad_(False)
    engine.load_weights(engine.spec.load(torch.float32).state_dict().items())


def assert_samples_follow(engine, model, pictures, temperature=1.0, n=2):
    groups = engine.generate([Prompt("Describe.", p) for p in pictures], range(len(pictures)), n, 10, temperature)
    for picture, group in zip(pictures, groups, strict=True):
        assert len(group) == n
        for sample in group:
            wanted = plain_logprobs(engine.spec, model, picture, "Describe.", sample.tokens, temperature)
            assert sample.logprobs == approx(wanted.tolist(), abs=2e-3)
    return [sample for group in groups for sample in group]


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_logprobs_are_the_plain_models_for_pictures_of_any_shape(engine, model, temperature):
    sizes = [(64, 64), (128, 64), (332, 27), (1, 1), (4096, 18)]
    pictures = [Picture(fit_image(noise(i, size).image, MAX_PIXELS)) for i, size in enumerate(sizes)]
    assert_samples_follow(engine, model, pictures, temperature)


def test_a_reply_keeps_its_end_token_or_is_marked_truncated(engine, model):
    samples = assert_samples_follow(engine, model, [noise(0)], n=16)
    assert {sample.truncated for sample in samples} == {False, True}
    for sample in samples:
        ends = [token in engine.spec.stop_ids for token in sample.tokens]
        assert ends == ([False] * 10 if sample.truncated else [False] * (len(ends) - 1) + [True])


def test_samples_depend_on_their_seed_and_not_on_their_company(engine):
    prompt = Prompt("Describe.", noise(0))
    (alone,) = engine.generate([prompt], [7], 3, 8)
    neighbour, _, again = engine.generate([prompt, Prompt("Other words", noise(1, (128, 64))), prompt], [8, 0, 7], 3, 8)
    assert [each.tokens for each in alone] == [each.tokens for each in again]
    assert len({tuple(each.tokens) for each in alone + neighbour}) == 6


def test_first_tokens_follow_the_whole_distribution(engine):
    """The mean of 1 / p over samples estimates how many tokens can be drawn."""
    (samples,) = engine.generate([Prompt("Hi")], [0], 300, 1)
    inverse = torch.tensor([sample.logprobs[0] for sample in samples]).neg().exp().mean().item()
    assert inverse == approx(engine.spec.text_config.vocab_size, rel=0.25)


def test_temperature_zero_is_greedy(engine):
    first, second = engine.generate([Prompt("Describe.", noise(0))] * 2, [0, 1], 1, 6, temperature=0)
    assert first[0].tokens == second[0].tokens


def test_image_placeholders_are_never_sampled(engine, model):
    (samples,) = engine.generate([Prompt("Hi")], [0], 16, 1)
    with torch.no_grad():
        hidden = model.base_model(input_ids=torch.tensor([samples[0].context])).last_hidden_state[0, -1]
    model.get_output_embeddings().weight[engine.spec.banned_ids] = hidden
    assert model(input_ids=torch.tensor([samples[0].context])).logits[0, -1].argmax() in engine.spec.banned_ids
    engine.load_weights(model.state_dict().items())
    (samples,) = engine.generate([Prompt("Hi")], [0], 16, 1)
    assert not {sample.tokens[0] for sample in samples} & set(engine.spec.banned_ids)


@pytest.mark.parametrize("candidates", [["A", "B", "C"], ["red", "rose", "r", "blue"], ["x1", "x2"]])
def test_choices_are_the_plain_models(engine, model, candidates):
    prompts = [Prompt("Which?", noise(0)), Prompt("Which?", noise(1)), Prompt("Which one?"), Prompt("Which two?")]
    results = engine.choose(prompts, [candidates] * 4)
    for prompt, result in zip(prompts, results, strict=True):
        options = engine.spec.encode_text(candidates)
        totals = [plain_logprobs(engine.spec, model, prompt.picture, prompt.text, each).sum() for each in options]
        # vLLM leaves the placeholders in when it weighs candidates, which shifts each token by about 1% here.
        assert result == approx(torch.stack(totals).softmax(0).tolist(), rel=1e-3 if len(candidates) < 4 else 0.1)
    assert results[0] != approx(results[1], rel=1e-5)


def test_a_placeholder_in_the_text_is_only_text(engine):
    text = " ".join(engine.spec.tokenizer.convert_ids_to_tokens(engine.spec.banned_ids))
    (result,) = engine.choose([Prompt(text, noise(0))], [["A", "B"]])
    assert sum(result) == approx(1)


def test_a_prompt_that_is_too_long_is_marked_or_refused(engine):
    too_long, fine = engine.choose([Prompt("x" * 600), Prompt("x")], [["A", "B"]] * 2)
    assert too_long is None and len(fine) == 2
    with pytest.raises(UserError, match="--max-new-tokens"):
        engine.generate([Prompt("x")], [0], 1, 600)


def test_a_rank_may_have_no_work(engine):
    assert engine.generate([], [], 2, 4) == [] and engine.choose([], []) == []


@pytest.mark.parametrize("part", ["vis", "layers.0.mlp", "embed_tokens"])
def test_the_engine_follows_new_weights_on_a_repeated_image(engine, model, part):
    pictures = [noise(0)]
    before = assert_samples_follow(engine, model, pictures)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.add_(0.05 * torch.randn_like(parameter))
    engine.load_weights(model.state_dict().items())
    after = assert_samples_follow(engine, model, pictures)
    assert before[0].logprobs != approx(after[0].logprobs, abs=1e-2)


@pytest.mark.parametrize("part", ["layers.1.self_attn.k_proj.weight", "embed_tokens.weight"])
def test_a_sync_that_misses_one_bit_of_one_weight_is_caught(engine, model, monkeypatch, part):
    old = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    weight = next(tensor for name, tensor in model.state_dict().items() if name.endswith(part))
    weight[3, 3] = torch.nextafter(weight[3, 3], torch.tensor(9.0))
    load = engine._load
    with monkeypatch.context() as patch, pytest.raises(UserError, match="engine's weights differ"):
        patch.setattr(engine, "_load", lambda weights: load((name, old[name]) for name, _ in weights))
        engine.load_weights(model.state_dict().items())


def test_a_text_model_continues_bare_text(kind, models, cluster):
    engine = build(kind, models["llama"])
    (result,) = engine.choose([Prompt("Answer:", chat=False)], [["red", "tan"]])
    ids = torch.tensor(engine.spec.encode_text(["Answer: red", "Answer: tan"]))
    logprobs = engine.spec.load(torch.float32)(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])
    assert result == approx(logprobs.sum((1, 2)).softmax(0).tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("granite", {"logits_scaling": 8.0}),
        ("cohere", {"logit_scale": 0.1}),
        ("gemma2", {"final_logit_softcapping": 0.5, "layer_types": ["full_attention"], "head_dim": 16}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}),
        ("gpt2", {}),
        ("mixtral", {}),
    ],
)
def test_a_models_own_scaling_or_cap_of_its_logits_is_kept(models, tmp_path, model_type, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["llama"])
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    engine = build("transformers", str(tmp_path))
    options = engine.spec.encode_text(["A", "B"])
    wanted = torch.cat([plain_logprobs(engine.spec, model, None, "Which?", each) for each in options]).softmax(0)
    assert engine.choose([Prompt("Which?")], [["A", "B"]]) == [approx(wanted.tolist(), rel=1e-3)]
    ((sample,),) = engine.generate([Prompt("Which?")], [0], 1, 4)
    assert sample.logprobs == approx(
        plain_logprobs(engine.spec, model, None, "Which?", sample.tokens).tolist(), abs=1e-3
    )


@pytest.mark.parametrize("operators", [{}, {"_reorder_linear_weight": lambda: 0, "_linear_pointwise": None}])
def test_decoding_does_without_the_private_operators(models, monkeypatch, operators):
    engine = build("transformers", models["llama"])
    ((wanted,),) = engine.generate([Prompt("Hi")], [0], 1, 6)
    monkeypatch.setattr(torch.ops, "mkldnn", types.SimpleNamespace(**operators))
    ((sample,),) = engine.generate([Prompt("Hi")], [0], 1, 6)
    assert sample.logprobs == approx(wanted.logprobs, abs=1e-4)


@pytest.mark.vllm
def test_vllm_takes_a_budget_and_refuses_to_see_other_image_tokens_than_the_trainer(models, cluster):
    spec = ModelSpec(models["qwen3_vl"], MAX_PIXELS)
    engine = VllmEngine(spec, 512, torch.bfloat16, Budget(0, 2**24, 0, 0.05), cuda_graphs=False)
    engine.load_weights(spec.load(torch.float32).state_dict().items())  # the checksum holds in bf16 too
    spec.processor.image_processor.size = {"shortest_edge": 32**2, "longest_edge": 32**2}
    with pytest.raises(UserError, match="different tokens"):
        engine.prepare(noise(0))
