"""Whole runs, through the real loop, in this process."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pytest import approx
from safetensors.torch import load_file

import grpo
import runtime.run.checkpoints
import runtime.run.folder
from judges import Judges, ModelCompletenessJudge
from runtime.data.images import load_picture, processed_sizes
from runtime.data.repeats import repeats_itself
from runtime.engine.models import ModelSpec, Prompt
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.run.checkpoints import list_checkpoints
from tests.helpers import VISION_FAMILIES, LetterJudge, final_weights, noise, same_weights, template_inputs, write_data


def log(s, name="metrics"):
    return read_lines(s.out / f"{name}.jsonl")


def quick(s, **changes):
    """Train with a rule for a judge."""
    s = replace(s, **{"alpha": 1, "sampler_start": "uniform"} | changes)
    grpo.train(s, Judges(LetterJudge()))
    return s


def reward_gain(settings):
    s = quick(settings, steps=20, group_size=8, lr=3e-3, images_per_step=5, images_per_update=3, save_every=20)
    rewards = [line["reward"] for line in log(s)]
    return np.mean(rewards[-4:]) - np.mean(rewards[:4])


def test_the_reward_rises(settings):
    assert reward_gain(settings) > 0.2


def test_the_reward_falls_if_the_advantages_sign_is_flipped(settings, monkeypatch):
    advantages = grpo.group_advantages
    monkeypatch.setattr(grpo, "group_advantages", lambda *arguments: -advantages(*arguments))
    assert reward_gain(settings) < -0.05


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_run_writes_its_folder_and_plain_transformers_loads_the_model(settings, models, held_out, family, capsys):
    s = replace(settings, policy=models[family], correctness_judge=models[family], val_data=held_out)
    grpo.train(s := replace(s, temperature=0.6, export_every=2, freeze_vision=family == "idefics3"))

    first, second = log(s)
    wanted = "step reward completeness correctness kl clip_fraction grad_norm length truncated zero_std logprob_gap"
    assert all(np.isfinite(second[key]) for key in wanted.split())
    assert second["seconds"].keys() == {"rollout", "judge", "update", "sync"}
    assert first["logprob_gap"] < 1e-4 and second["logprob_gap"] < 1e-4 and second["kl"] > 0
    assert [line["step"] for line in log(s, "rollouts")] == [1, 1, 1, 1, 2]
    assert [line["step"] for line in log(s, "validation")] == [0, 2]
    config = json.loads((s.out / "config.json").read_text())
    assert config["format"] == 1 and config["versions"]["transformers"] == transformers.__version__
    printed = capsys.readouterr()
    assert "greedy, before (step 0)" in printed.out and str(s.out / "final") in printed.out
    assert printed.out.count("  logprob_gap ") == 2 and "held out" not in printed.out
    assert same_weights(final_weights(s.out), load_file(s.out / "exports/step-000002/model.safetensors"))

    model, found = transformers.AutoModelForImageTextToText.from_pretrained(s.out / "final", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    initial = transformers.AutoModelForImageTextToText.from_pretrained(s.policy).state_dict()
    moved = [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, initial[name])]
    assert "lm_head.weight" in moved and any("vis" in name for name in moved) != s.freeze_vision
    turn = {"role": "user", "content": [{"type": "image", "image": noise(0).image}, {"type": "text", "text": "Hi"}]}
    inputs = transformers.AutoProcessor.from_pretrained(s.out / "final").apply_chat_template(
        [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert model.generate(**inputs, max_new_tokens=1).shape[1] == inputs["input_ids"].shape[1] + 1


@pytest.mark.parametrize(
    ("alpha", "used", "unused"), [(1, "completeness", "correctness"), (0, "correctness", "completeness")]
)
def test_a_judge_with_no_weight_is_loaded_only_to_be_watched(settings, alpha, used, unused):
    grpo.train(s := replace(settings, alpha=alpha, steps=1, beta=0, **{f"{unused}_judge": "/no/such/model"}))
    grpo.train(watched := replace(settings, alpha=alpha, steps=1, beta=0, watch_judges=True, out=s.out / "watched"))
    ((line,), (other,)) = log(s), log(watched)
    assert line[unused] is None and line["kl"] is None and 0 < other[unused] < 1
    assert line["reward"] == line[used] == other["reward"]
    assert same_weights(final_weights(s.out), final_weights(watched.out))


def test_contributions_start_from_captions_and_grow_by_the_logged_variance(settings):
    s = quick(settings, sampler_start="captions", variance_weight=3, steps=4)
    expected = np.array([c for _, c in sorted(r for line in log(s, "contributions") for r in line["results"])])
    assert expected.shape == (5, 3) and 0.5 < expected.mean() < 1
    for group in log(s, "rollouts"):
        asked = [query["index"] for query in group["queries"]]
        expected[group["example"], asked] += 3 * np.var([caption["answers"] for caption in group["captions"]], axis=0)
    saved = load_file(list_checkpoints(s.out)[-1] / "extras.safetensors")["contributions"]
    assert saved.numpy() == approx(expected.flatten())


def test_uniform_sampling_never_changes_a_contribution(settings):
    s = quick(settings, dynamic_sampling=False, sampler_start="image")
    assert [(line["contribution_mean"], line["contribution_std"]) for line in log(s)] == [(1, 0)] * 2


def test_the_samplers_start_resumes_where_it_stopped(settings, tmp_path, monkeypatch):
    s = replace(settings, data=write_data(tmp_path / "many", [(40, 40)] * 11), alpha=1, steps=1)
    look, asked = ModelCompletenessJudge.look, []

    def failing_once(self, items):
        asked.append(len(items))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return look(self, items)

    monkeypatch.setattr(ModelCompletenessJudge, "look", failing_once)
    with pytest.raises(KeyboardInterrupt):
        grpo.train(s)
    with (s.out / "contributions.jsonl").open("a") as file:
        file.write('{"results": [[8, [0.')
    grpo.train(s)
    assert asked == [8 * 3 * 4, 3 * 3 * 4, 3 * 3 * 4]
    assert [index for line in log(s, "contributions") for index, _ in line["results"]] == list(range(11))


def test_a_group_carries_its_scores_and_advantages(settings, monkeypatch):
    seen, update = [], grpo.update
    monkeypatch.setattr(grpo, "update", lambda groups, *rest: seen.extend(groups) or update(groups, *rest))
    s = quick(settings, steps=1, max_new_tokens=40)
    for group, line in zip(seen, log(s, "rollouts"), strict=True):
        rewards = torch.tensor([score.reward for score in group.scores])
        assert rewards.tolist() == approx([caption["reward"] for caption in line["captions"]])
        assert group.advantages.tolist() == approx(((rewards - rewards.mean()) / rewards.std()).tolist(), abs=1e-4)


def test_limit_takes_the_same_images_for_every_seed(settings):
    def images(name, **changes):
        return {line["image"] for line in log(quick(settings, out=settings.out / name, steps=1, **changes), "rollouts")}

    two, three = images("a", limit=2), images("b", limit=3)
    assert len(two) == 2 and two < three and len(three) == 3
    assert images("c", limit=3, seed=1) == three


@pytest.mark.parametrize(
    "changes", [{}, {"freeze_vision": True}, {"precision": "bf16", "activation_checkpointing": True}], ids=str
)
def test_raising_steps_resumes_bit_for_bit(settings, changes):
    whole = quick(settings, steps=5, out=settings.out / "whole", **changes)
    quick(settings, steps=3, save_every=1, **changes)
    (settings.out / "checkpoints" / ".step-000001.old.partial").mkdir()  # as a kill during pruning leaves it
    resumed = quick(settings, steps=5, save_every=1, **changes)
    assert same_weights(final_weights(whole.out), final_weights(resumed.out))
    assert [line | {"seconds": 0} for line in log(whole)] == [line | {"seconds": 0} for line in log(resumed)]
    assert sorted(path.name for path in (resumed.out / "checkpoints").iterdir()) == ["step-000004", "step-000005"]


def test_another_experiment_is_refused_by_name_and_nothing_is_lost(settings, tmp_path):
    s = quick(settings)
    before = {path: path.read_bytes() for path in s.out.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"(?s)--seed: was 0, now 1.*--lr: was 0.001, now 0.1"):
        quick(s, lr=0.1, seed=1)
    with pytest.raises(UserError, match="--data: its content differs"):
        quick(s, data=write_data(tmp_path / "other", [(40, 40)]))
    with pytest.raises(UserError, match="already at step 2"):
        quick(s, steps=1)
    assert before == {path: path.read_bytes() for path in s.out.rglob("*") if path.is_file()}
    assert len(log(quick(s, steps=3, data=write_data(tmp_path / "moved"), micro_batch_tokens=50))) == 3


def test_a_folder_of_something_else_is_left_alone(settings):
    shutil.copytree(settings.policy, settings.out / "final")
    with pytest.raises(UserError, match=r"holds final/model\.safetensors but no config"):
        quick(settings)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("state.json", '{"format": 2}', "format 2"), ("weights.safetensors", "cut", "damaged")],
)
def test_an_unreadable_checkpoint_is_named(settings, file, content, message):
    s = quick(settings, steps=1)
    (list_checkpoints(s.out)[-1] / file).write_text(content)
    with pytest.raises(UserError, match=f"step-000001: .*{message}"):
        quick(s, steps=2)


def test_a_full_disk_leaves_the_last_checkpoint_good(settings, monkeypatch):
    import resource

    whole = quick(settings, steps=2, out=settings.out / "whole")
    s = quick(settings, steps=1, keep_checkpoints=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = runtime.run.checkpoints.save_file

    def save_without_room(tensors, path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000 if path.stem == "exp_avg" else limits[0], limits[1]))
        try:
            save(tensors, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"step-000002: can't write.*make room"):
        patch.setattr(runtime.run.checkpoints, "save_file", save_without_room)
        quick(s, steps=2)
    assert [path.name for path in (s.out / "checkpoints").iterdir()] == ["step-000001"]
    quick(s, steps=2)
    assert [line["step"] for line in log(s)] == [1, 2]
    assert same_weights(final_weights(s.out), final_weights(whole.out))


def test_the_rollout_log_is_bounded_and_spans_the_run(settings, monkeypatch):
    monkeypatch.setattr(runtime.run.folder, "ROLLOUT_STEPS", 3)
    assert {line["step"] for line in log(quick(settings, steps=3), "rollouts")} == {1, 2, 3}
    assert {line["step"] for line in log(quick(settings, steps=6), "rollouts")} == {1, 2, 4, 6}


def test_a_run_that_failed_before_its_first_step_takes_the_advice_it_gave(settings):
    with pytest.raises(UserError, match="lower --max-new-tokens"):
        quick(settings, max_new_tokens=10_000)
    assert len(log(quick(settings, steps=1))) == 1


def test_before_and_after_are_never_from_different_validation_data(settings, held_out, tmp_path):
    quick(settings, steps=1, val_data=held_out)
    with pytest.raises(UserError, match="--val-data: its content differs"):
        quick(settings, val_data=write_data(tmp_path / "other", [(40, 40)], seed=200))


def test_a_judge_that_has_weight_must_be_given(settings):
    with pytest.raises(UserError, match="no correctness judge"):
        quick(settings, alpha=0.5)


def test_no_shape_of_image_outgrows_the_engine(settings, tmp_path):
    data = write_data(tmp_path / "strips", [(1500, 97), (97, 1500), (700, 36), (3, 3)])
    s = quick(settings, data=data, max_pixels=256**2, max_new_tokens=4, steps=1)
    assert len(log(s, "rollouts")) == 4


@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize("max_pixels", [64**2, 256**2])
def test_the_longest_prompt_is_the_processors_own(models, tmp_path, family, max_pixels):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 7, (25, 2))).astype(int).tolist()
    write_data(tmp_path, sizes)
    spec, paths = ModelSpec(models[family], max_pixels), list(tmp_path.glob("*.png"))
    longest = max(map(len, spec.encode([Prompt("Hi", load_picture(path, max_pixels)) for path in paths])))
    assert longest <= spec.longest_prompt("Hi", processed_sizes(paths, max_pixels)) <= longest + 1


def test_a_photo_is_resized_once_by_the_models_own_processor(models, tmp_path):
    noise(0, (1920, 1080)).image.save(tmp_path / "wide.png")
    spec = ModelSpec(models["qwen3_vl"], 1024**2)
    ours = spec.image_inputs(load_picture(tmp_path / "wide.png", 1024**2))
    own = spec.processor.image_processor(Image.open(tmp_path / "wide.png"), return_tensors="pt")
    assert ours["image_grid_thw"].tolist() == [[1, 48, 84]] and torch.equal(ours["pixel_values"], own["pixel_values"])


def test_an_image_that_fills_the_judges_context_is_refused(settings):
    with pytest.raises(UserError, match="raise --judge-context or lower --max-pixels"):
        grpo.train(replace(settings, max_pixels=1024**2))


def test_trackers_get_each_step(settings, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    s = quick(settings, trackers=("tensorboard", "wandb"))
    events = EventAccumulator(str(s.out / "tensorboard")).Reload().Scalars("metrics/reward")
    assert [event.step for event in events] == [1, 2]
    assert [event.value for event in events] == approx([line["reward"] for line in log(s)])
    (stream,) = s.out.glob("wandb/offline-run-*/*.wandb")
    assert b"metrics/reward" in stream.read_bytes()


@pytest.mark.report
def test_the_report_is_offline_and_keeps_text_as_text(settings, tmp_path):
    data = write_data(tmp_path / "data")
    data.write_text(data.read_text().replace("Which", "<script>Which"))
    page = (quick(settings, data=data).out / "report.html").read_text()
    assert "&lt;script&gt;Which" in page and "<script>Which" not in page
    assert 'src="data:image/jpeg' in page and 'src="http' not in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("policy", "--policy .* can't see"),
        ("correctness_judge", "--correctness-judge"),
        ("completeness_judge", "--sampler-start"),
    ],
)
def test_a_text_model_is_refused_where_images_are_needed(settings, models, changes, message):
    with pytest.raises(UserError, match=message):
        grpo.train(replace(settings, **{changes: models["llama"]}))


def test_policy_engine_and_judge_see_one_upright_picture(settings, tmp_path, monkeypatch):
    data, seen = write_data(tmp_path / "data", [(96, 48)]), []
    upright, exif = noise(0, (96, 48)).image, Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.rotate(90, expand=True).save(data.parent / "0.png", exif=exif)
    image_inputs = ModelSpec.image_inputs

    def spy(spec, picture):
        seen.append((spec.name, picture))
        return image_inputs(spec, picture)

    monkeypatch.setattr(ModelSpec, "image_inputs", spy)
    grpo.train(s := replace(settings, data=data, steps=1))
    seen = [(name, picture.image) for name, picture in seen if picture.path == data.parent / "0.png"]
    assert {name for name, _ in seen} == {s.policy, s.completeness_judge, s.correctness_judge}
    assert all(image.tobytes() == upright.tobytes() for _, image in seen)


def test_runs_on_the_same_data_and_judge_share_the_samplers_start(settings, models, tmp_path, monkeypatch):
    look, asked = ModelCompletenessJudge.look, []
    monkeypatch.setattr(ModelCompletenessJudge, "look", lambda *arguments: asked.append(1) or look(*arguments))
    grpo.train(s := replace(settings, alpha=1, steps=1))

    def measures_again(**changes):
        before = len(asked)
        grpo.train(other := replace(s, out=tmp_path / "-".join(changes), **changes))
        return len(asked) > before or log(other, "contributions") != log(s, "contributions")

    assert not measures_again(seed=1, alpha=0.5, data=write_data(tmp_path / "moved"))
    assert measures_again(completeness_judge=models["qwen3_vl"])
    assert measures_again(limit=4) and measures_again(sampler_tries=2)


def test_validation_decodes_greedily_too_and_asks_the_judge_that_training_doesnt(settings, held_out):
    grpo.train(s := replace(settings, alpha=1, steps=1, val_data=held_out, sampler_start="uniform"))
    ((step,), (first, _)) = log(s), log(s, "validation")
    assert step["correctness"] is None and step["sub_captions_rated"] == 0
    assert 0 < first["correctness"] < 1 and first["reward"] == first["completeness"]
    assert s.judge_models.keys() == {"completeness", "correctness"}  # which the memory plan counts

    spec, (group, *_) = ModelSpec(s.policy, s.max_pixels), first["greedy_groups"]
    inputs = template_inputs(spec, Image.open(group["path"]), s.prompt)
    tokens = spec.load(torch.float32).generate(**inputs, max_new_tokens=8, suppress_tokens=spec.banned_ids)
    assert group["captions"][0]["text"] == spec.decode(tokens[0, inputs["input_ids"].shape[1] :].tolist())
    captions = [each["captions"][0] for each in first["greedy_groups"]]
    assert first["greedy_correctness"] == approx(np.mean([each["correctness"] for each in captions]))
    assert first["greedy_repeating"] == approx(np.mean([repeats_itself(each["text"]) for each in captions]))
