"""The examples of docs/ablations.md, applied as they are printed."""

import re
import sys
import types
from dataclasses import replace

import pytest
import torch
import transformers
from pytest import approx

import grpo
import rewards
import runtime.engine.families
from judges import Judges, Verdict
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.errors import UserError
from runtime.files import read_lines
from tests.helpers import ROOT, LetterJudge, final_weights, noise, plain_logprobs, same_weights
from tests.rollouts import SETTINGS, fixed_groups, gradients, load

PAGE = (ROOT / "docs" / "ablations.md").read_text()
LETTERS = Judges(LetterJudge())


@pytest.fixture
def settings(settings):
    return replace(settings, alpha=1, sampler_start="uniform", steps=1, images_per_update=4)


@pytest.fixture
def fork(monkeypatch):
    def patched(file, heading=""):
        source, section = (ROOT / file).read_text(), PAGE[PAGE.index(f"## {heading}") :]
        for hunk in re.search(rf"```diff\n--- {file}\n(.*?)```", section, re.DOTALL)[1].split("@@\n")[1:]:
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] == sign) for sign in "-+")
            assert source.count(old) == 1
            source = source.replace(old, new)
        monkeypatch.setitem(sys.modules, "fork", module := types.ModuleType("fork"))
        exec(source, vars(module))
        return module

    return patched


def judged(out):
    return [(group, caption) for group in read_lines(out / "rollouts.jsonl") for caption in group["captions"]]


def test_a_judge(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(grpo.PRESETS, "small", replace(settings, max_new_tokens=60))
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    verdicts = {
        (query["answer"] in caption["text"].lower(), score)
        for group, caption in judged(tmp_path / "runs" / "word-judge")
        for query, score in zip(group["queries"], caption["answers"], strict=True)
    }
    assert verdicts == {(True, 1), (False, 0)}


def test_a_reward(fork):
    repetition = fork("rewards.py").EXTRA_TERMS["repetition"]
    texts = ["A cat and a cat", "A cat", "Cat", ""]
    assert [repetition(types.SimpleNamespace(text=text)) for text in texts] == [0.25, 0, 0, 0]


@pytest.mark.parametrize("budget", [1, 80, 10**4])
def test_a_loss_has_the_gradient_of_trls_sequence_level_formula(models, cluster, fork, budget):
    """The second of two updates, on three groups whose captions differ in length and are split over passes."""
    s = replace(SETTINGS, images_per_update=3, micro_batch_tokens=budget, epsilon=0.02)
    loaded, seen = load(models["qwen3_vl"], cluster, s), []
    policy, spec = loaded.policy, loaded.policy.spec
    groups, earned = fixed_groups(spec, 6)
    advantages = grpo.group_advantages(torch.tensor(earned))

    def logprobs(model):
        captions = [caption for group in groups[3:] for caption in group.captions]
        return [plain_logprobs(spec, model, each.picture, "Describe.", each.tokens) for each in captions]

    with torch.no_grad():
        old, reference = logprobs(policy.model), logprobs(loaded.reference.model)

    def after_step(*_):
        seen.append([each.grad for each in policy.model.parameters()])
        optimizer.param_groups[0]["lr"] = 0  # so the model stays as the second update found it

    optimizer = torch.optim.SGD(policy.model.parameters(), lr=0.05)
    optimizer.register_step_post_hook(after_step)
    figures = fork("grpo.py", "A loss").update(groups, advantages, loaded, optimizer, s)

    losses = []
    for logp, old_logp, ref, advantage in zip(
        logprobs(policy.model), old, reference, advantages[3:].flatten(), strict=True
    ):
        ratio = (logp - old_logp).mean().exp()
        per_token = -torch.min(ratio * advantage, ratio.clamp(0.98, 1.02) * advantage)
        losses.append((per_token + s.beta * ((ref - logp).exp() - (ref - logp) - 1)).mean())
    expected = torch.autograd.grad(torch.stack(losses).mean(), list(policy.model.parameters()))
    torch.testing.assert_close(seen[1], list(expected), atol=1e-5, rtol=1e-3)
    assert 0 < figures["clip_fraction"] < 0.45  # of both updates' tokens


def trained(module, s, name, judges=LETTERS, **changes):
    """The final weights and the log of a run of grpo.py, or of its fork."""
    module.train(module.Settings(**vars(s) | changes | {"out": s.out / name}), judges)
    return final_weights(s.out / name), read_lines(s.out / name / "metrics.jsonl")


def test_a_term_of_whole_groups(settings, fork, monkeypatch):
    novelty = fork("rewards.py", "A reward of many").BATCH_TERMS["novelty"]
    texts = [["A red cup", "a cup", ""], ["A red cup"]]
    groups = [types.SimpleNamespace(captions=[types.SimpleNamespace(text=each) for each in own]) for own in texts]
    assert novelty(groups) == [[1 / 3, 0, 0], [1]]

    monkeypatch.setitem(rewards.BATCH_TERMS, "novelty", novelty)
    monkeypatch.setattr(ModelSpec, "decode", lambda _, tokens: " ".join("abcdefghijkl"[each % 12] for each in tokens))
    unweighted, (before,) = trained(grpo, settings, "plain")
    weighted, (after,) = trained(grpo, settings, "novel", weights={"novelty": 1})
    assert 0 < before["novelty"] == after["novelty"] < 1 and before["novelty_share"] in (0, None)
    assert after["novelty_share"] > 0.5 and not same_weights(unweighted, weighted)


def test_the_loss_differs_only_with_several_updates_and_a_useless_epsilon_is_warned_of(settings, fork, capsys):
    gspo = fork("grpo.py", "A loss")
    for images, clips in ((4, False), (1, True)):
        changes = {"images_per_update": images, "epsilon": 0.003}
        _, (usual,) = trained(grpo, settings, f"grpo-{images}", **changes)
        _, (forked,) = trained(gspo, settings, f"gspo-{images}", **changes)
        assert (forked["grad_norm"] != approx(usual["grad_norm"], rel=1e-3)) == clips
        assert ("nothing clips" in capsys.readouterr().err) != clips


def test_an_entropy_bonus_adds_the_gradient_of_the_models_own_entropy(models, cluster, fork, monkeypatch):
    s = replace(SETTINGS, temperature=0.7)
    loaded = load(models["qwen3_vl"], cluster, s)
    policy, (groups, earned) = loaded.policy, fixed_groups(loaded.policy.spec, 1)
    monkeypatch.setattr("runtime.engine.packing.LOGITS_PER_CHUNK", 2000)
    (without,), figures = gradients(loaded, groups, earned, s)
    monkeypatch.setattr(grpo, "update", fork("grpo.py", "An entropy bonus").update)
    (with_bonus,), _ = gradients(loaded, groups, earned, s)

    entropies = []
    for caption in groups[0].captions:
        ids = torch.tensor([caption.context + caption.tokens])
        logits = policy.logits(ids, torch.ones_like(ids), caption.picture)[0, len(caption.context) - 1 : -1]
        assert logits.isinf().any()
        entropies.append(torch.distributions.Categorical(logits=logits[:, logits[0].isfinite()] / 0.7).entropy())
    assert figures["entropy"] == approx(torch.cat(entropies).mean().item(), rel=1e-5)
    bonus = 0.1 * torch.stack([each.mean() for each in entropies]).mean()
    expected = torch.autograd.grad(-bonus, list(policy.trained_parameters().values()))
    assert max(each.abs().max() for each in expected) > 1e-3
    torch.testing.assert_close(
        [with_bonus[name] - without[name] for name in without], list(expected), atol=1e-5, rtol=1e-3
    )


class EqualFor(LetterJudge):
    """At each step, the captions of that many of the first images all score 0."""

    def __init__(self, *images):
        self.images = iter(images)

    def answer(self, items):
        equal = next(self.images) * 3 * 3  # captions, and queries
        return [Verdict(0.0)] * min(equal, len(items)) + super().answer(items[equal:])


@pytest.mark.report
def test_dropping_groups_with_equal_rewards_works_when_none_is_left(settings, fork):
    dapo, s = fork("grpo.py", "Dropping groups"), replace(settings, queries_per_image=3, beta=0)
    _, (usual,) = trained(grpo, s, "grpo", Judges(EqualFor(2)))
    first, (dropped,) = trained(dapo, s, "dapo", Judges(EqualFor(2)))
    assert usual["zero_std"] == 0.5 and dropped["grad_norm"] == approx(2 * usual["grad_norm"], rel=1e-4)
    second, (_, empty) = trained(dapo, s, "dapo", Judges(EqualFor(4)), steps=2)
    assert empty["zero_std"] == 1 and empty["loss"] is None and same_weights(first, second)
    with pytest.raises(UserError, match="for want of groups"):
        trained(dapo, s, "nothing", Judges(EqualFor(4)))


def save_llava(folder, smolvlm):
    """With the tiny SmolVLM's tokenizer, template and language model."""
    donor = ModelSpec(smolvlm)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=donor.text_config, image_token_index=donor.config.image_token_id
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        donor.tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=donor.processor.chat_template,
    ).save_pretrained(folder)
    return str(folder)


def test_a_model_family(settings, models, fork, tmp_path, monkeypatch):
    llava = save_llava(tmp_path / "llava", models["idefics3"])
    assert not ModelSpec(llava).packs
    monkeypatch.setattr(runtime.engine.families, "FAMILIES", fork("runtime/engine/families.py").FAMILIES)

    spec, prompts = ModelSpec(llava), [Prompt("Say.", noise(seed)) for seed in (0, 1)]
    assert spec.packs
    model = spec.load(torch.float32)
    groups = TransformersEngine(spec, 200, model).generate(prompts, [0, 0], 1, 6)
    for prompt, (sample,) in zip(prompts, groups, strict=True):
        plain = plain_logprobs(spec, model, prompt.picture, prompt.text, sample.tokens)
        assert sample.logprobs == approx(plain.tolist(), abs=1e-4)

    grpo.train(replace(settings, policy=llava), LETTERS)
    (step,) = read_lines(settings.out / "metrics.jsonl")
    assert step["logprob_gap"] < 1e-4 < step["grad_norm"] and final_weights(settings.out)
