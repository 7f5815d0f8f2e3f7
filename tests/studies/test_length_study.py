"""The caption-length study: its model, its stages, its measures, and whole runs."""

import dataclasses
import re
import shutil
import signal
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

from metrics.benchmarks.captions import Caption, Case
from metrics.benchmarks.references import Reference
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.files import read_lines
from studies import supervised, world
from studies.length import __main__ as length
from studies.length import drawn
from studies.length.corpus import SOURCES, Corpus
from studies.length.generation import VIEWS, constrain
from studies.length.model import assemble, train_stage
from studies.length.report import Outcome, band_means, write_report
from studies.length.settings import PRESETS
from tests.evaluation import Endpoint, case, run, summary, write_wordnet
from tests.helpers import final_weights, finish, noise, plain_logprobs, same_weights, start
from tests.published import save_siglip, write_published
from tests.release.commands import lost_study_keys


@pytest.fixture(scope="module")
def parts(models, tmp_path_factory):
    """A SigLIP, and a Qwen2 with tied embeddings and spare rows, as Qwen2.5-3B has."""
    root = tmp_path_factory.mktemp("parts")
    donor = ModelSpec(models["llama"])
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Qwen2Config(
        **sizes, num_key_value_heads=1, vocab_size=272, tie_word_embeddings=True, initializer_range=0.1
    )
    transformers.Qwen2ForCausalLM(config).save_pretrained(root / "qwen2")
    donor.tokenizer.save_pretrained(root / "qwen2")
    return {"vision": save_siglip(root / "siglip"), "qwen2": str(root / "qwen2"), "llama": models["llama"]}


@pytest.mark.parametrize("language", ["qwen2", "llama"])
def test_the_assembled_model_keeps_its_parts_and_sees(parts, language, tmp_path):
    assemble(tmp_path / "model", parts["vision"], parts[language], 0)
    spec = ModelSpec(str(tmp_path / "model"))
    model = spec.load(torch.float32)
    decoder, ids = transformers.AutoModelForCausalLM.from_pretrained(parts[language]), torch.tensor([[5, 9, 3]])
    assert torch.allclose(model(input_ids=ids).logits[..., :259], decoder(ids).logits[..., :259], atol=1e-6)
    tower = transformers.SiglipModel.from_pretrained(parts["vision"]).vision_model.state_dict()
    assert all(torch.equal(each, tower[name]) for name, each in model.model.vision_tower.state_dict().items())

    prompts = [Prompt("Say <image>.", noise(seed)) for seed in (0, 1)]
    assert spec.encode(prompts)[0].count(spec.config.image_token_id) == 4
    prompts = [dataclasses.replace(each, text="Say.") for each in prompts]
    samples = [each for (each,) in TransformersEngine(spec, 200, model).generate(prompts, [0, 0], 1, 6)]
    assert samples[0].logprobs != approx(samples[1].logprobs, abs=1e-3)
    for prompt, sample in zip(prompts, samples, strict=True):
        plain = plain_logprobs(spec, model, prompt.picture, prompt.text, sample.tokens)
        assert sample.logprobs == approx(plain.tolist(), abs=1e-4)


def test_the_constraint_keeps_whole_sentences_and_evens_out_the_long_models():
    def captions(*counts):
        return [Caption("", " ".join(f"It is number {i}." for i in range(count)), truncated=False) for count in counts]

    whole = {"short": captions(1, 0), "long": captions(4, 6), "synthetic": captions(3, 20)}
    cut = constrain(whole)  # to a mean of 18 words
    assert cut == {"short": whole["short"], "long": captions(4, 5), "synthetic": captions(3, 6)}
    run_on = [Caption("", "word " * 30 + "end. And more.")]
    assert constrain(whole | {"short": run_on})["short"][0].text.endswith("end.")


def scene_case(caption, name="some-0", sample="0"):
    truth = drawn.long_caption(world.scene(name))
    reference = Reference("test", name, case("", name).reference.path, "", descriptions=[truth])
    return Case(Caption(name, caption, sample), dataclasses.replace(reference, graph=drawn.graph_of(truth)))


def test_the_drawn_worlds_measures_by_hand():
    truth = "The north has two red circles. The south has one red star."
    said = case("The north has two blue circles. The west has one red square.", descriptions=[truth])
    scores = {name: top for name, (top, _) in drawn.exact_capture(said).ratios.items()}
    assert [scores[f"{kind}_precision"] for kind in ("objects", "attributes", "relations")] == [0.5, 0.75, 0.5]
    # Each side has six entries. Wrong are the circles' colour, and the absent object once.
    assert drawn.exact_halfscore(said).ratios == {"precision": (4, 6), "recall": (4, 6), "length": (12, 1)}

    scene = world.scene("some-0")
    ratios = drawn.exact_sentences(scene_case(f"{drawn.short_caption(scene)} Nonsense.")).ratios
    assert [ratios[key] for key in ("true", "flawless", "clusters")] == [(1, 2), (0, 1), (1, len(scene.cells))]
    assert drawn.exact_sentences(scene_case("")).ratios["flawless"] == (0, 1)


def test_the_tables_take_the_papers_subsets(tmp_path):
    """Scene 1's short caption has no attribute, scene 2's long one no relation, and one of scene 3's no attribute.

    The synthetic model's constrained captions end in a false sentence.
    """
    names = [f"some-{i}" for i in range(8)]

    def text(source, view, name):
        scene = world.scene(name)
        if (source, name) == ("short", "some-1") or (source, view, name) == ("long", "unconstrained", "some-3"):
            place, facts = next(iter(scene.cells.items()))
            return world.sentence(place, {"kind": facts["kind"]})
        whole = drawn.short_caption(scene) if source == "short" else drawn.long_caption(scene)
        return whole + " Nonsense." * ((source, view) == ("synthetic", "constrained"))

    keys = [(source, view, seed) for source in SOURCES for view in VIEWS for seed in range(3)]
    groups = [[scene_case(text(source, view, name), name, str(seed)) for name in names] for source, view, seed in keys]
    test = [each.reference for each in groups[0]]
    corpus = Corpus([test[0].path], {source: [test[0].descriptions[0]] for source in SOURCES}, test, {})
    scores = dict(zip(keys, drawn.DrawnStudy(None).score(groups)[0], strict=True))
    scores["long", "constrained", 0]["capture"][2].details["relations"] = []
    write_report(tmp_path, Outcome("Label.", [corpus] * 3, scores), "drawn")

    tables = (tmp_path / "results.md").read_text().split("## ")[1:]
    first, second, third, effects, _ = (
        [line[2:-2].split(" | ")[1:] for line in each.splitlines() if " | " in line][1:] for each in tables
    )
    assert "on the 20 pairs" in tables[0] and "on the 21 pairs" in tables[1]
    assert first[0][4] == "100.0" and third[0][2].startswith("87.5 [") and third[0][6:] == ["21", "24"]
    assert first[1][:10] == ["100.0"] * 10 and [row[1] == "100.0" for row in second] == [True, True, False, True]
    assert [row[-1] for row in effects] == [f"{x:+.1f} [{x:+.1f}, {x:+.1f}]" for x in (0, -100, 0, 100)]
    # All seeds wrote these captions, so all the doubt is in the choice of scenes.
    value, low, high = map(float, re.findall(r"[-+][\d.]+", effects[0][1]))
    assert low < value - 1 and high > value + 1 and "couldn't even out" not in tables[0]

    for seed in range(3):
        scores["synthetic", "constrained", seed] = scores["short", "constrained", seed]
    assert "couldn't even out" in write_report(tmp_path, Outcome("Label.", [corpus] * 3, scores), "drawn")

    items = scores["long", "constrained", 0]["capture"]
    for i in (4, 5):
        items[i] = dataclasses.replace(items[i], ratios=dict.fromkeys(items[i].ratios, (0, 0)), unparsed=["cut off"])
    outcome = Outcome("Label.", [corpus] * 3, scores)
    assert "CAPTURE on the 0 pairs" in write_report(tmp_path, outcome, "drawn")
    assert [line.partition(" has no ")[0] for line in outcome.shortfalls()] == ["seed-0/long/constrained/capture"]


def test_a_stage_lets_go_of_its_model(parts, cluster, tmp_path, monkeypatch):
    """Activation checkpointing makes even one CPU rank shard, as GPUs do."""
    held = []
    monkeypatch.setattr("studies.length.model.finetune", lambda policy, *_: held.append(weakref.ref(policy.model)))
    assemble(tmp_path / "model", parts["vision"], parts["qwen2"], 0)
    s = dataclasses.replace(PRESETS["paper"], activation_checkpointing=True)
    train_stage(s, cluster, tmp_path / "model", Corpus([], {}, [], {}), "short", tmp_path, 0)
    assert held[0]() is None


def test_object_mentions_by_band_of_length():
    one, two = "The north has two red circles.", "The north has two red circles. The south has one red star."
    items = [drawn.exact_capture(case(text, descriptions=[one])) for text in (one, one, two)]
    assert band_means(items) == approx(np.array([[6, 1, 100, 100], [12, 2, 50, 100]]))


def main(*words):
    """The command in this process, whose signal handlers and exit `launch` would take over."""
    with (
        mock.patch.object(sys, "argv", ["length", *map(str, words)]),
        mock.patch.object(length, "launch", lambda work, *_: work()),
        mock.patch.dict("os.environ"),
    ):
        length.os.environ.pop("RANK", None)
        length.main()


@pytest.mark.parametrize("stage", ["train", "evaluate"])
def test_a_warning_that_no_training_step_follows_ends_the_study(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(length, "train", lambda *_: None)
    monkeypatch.setattr(length, "was_warned", lambda: stage == "train")
    monkeypatch.setattr(length, "evaluate", lambda *_: stage == "evaluate" and signal.raise_signal(signal.SIGUSR1))
    handler = signal.signal(signal.SIGUSR1, lambda *_: None)  # as `launch` leaves it
    try:
        with pytest.raises(SystemExit, match=r"^75$"):
            main("--quick", "--out", tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, handler)


@pytest.mark.slow
def test_the_quick_study_scores_each_source_and_resumes(tmp_path, capsys):
    main("--quick", "--out", tmp_path)
    first = summary(tmp_path)
    assert list(first["arms"]) == ["short", "long", "synthetic"] and "Table 3" in capsys.readouterr().out
    assert first["arms"]["short"]["train_length"] == 6 and 18 <= first["arms"]["long"]["train_length"] <= 30
    assert all(arm[view]["capture"]["images"] == 6 for arm in first["arms"].values() for view in VIEWS)
    assert len(list(tmp_path.glob("*.png"))) == 3

    kept = (tmp_path / "seed-0" / "short" / "final").stat().st_mtime_ns
    shutil.rmtree(tmp_path / "seed-0" / "long")
    main("--quick", "--out", tmp_path)
    assert summary(tmp_path) == first and (tmp_path / "seed-0" / "short" / "final").stat().st_mtime_ns == kept
    with pytest.raises(SystemExit, match=r"lr: was 0\.00\d+, now 0\.5"):
        main("--quick", "--out", tmp_path, "--lr", 0.5)
    with pytest.raises(SystemExit, match="scenes: was 8, now 9"):
        main("--quick", "--out", tmp_path, "--scenes", 9)
    assert lost_study_keys("length", tmp_path) == []


def judge(text, _):
    """Finds a big dog on a sofa in any text, and nothing wrong."""
    if "numbered claims" in text:
        return {"absent_objects": [], "unsupported": []}
    relation = {"subject": "dog", "predicate": "on", "object": "sofa"}
    return {"objects": [{"name": "dog", "attributes": ["big"]}], "relations": [relation]}


@pytest.fixture
def photo_flags(parts, models, tmp_path):
    files = write_published(tmp_path)
    with Endpoint(judge) as server:
        flags = ["--data", files.pop("data"), "--vision", parts["vision"], "--language", parts["qwen2"]]
        flags += ["--batch-size", 2, "--lr", 1e-3, "--max-new-tokens", 6, "--save-every", 1]
        flags += ["--scoring.judge", server.model, "--scoring.parser", server.model]
        flags += ["--scoring.embedder", models["llama"], "--scoring.wordnet", write_wordnet(tmp_path / "wordnet")]
        yield flags, [word for name, paths in files.items() for word in (f"--{name}", *paths)]


@pytest.mark.slow
def test_the_published_path_trains_two_stages_on_any_ranks_and_resumes(photo_flags, parts, tmp_path, monkeypatch):
    flags, one, two = [*photo_flags[0], *photo_flags[1]], tmp_path / "one", tmp_path / "two"
    save = supervised.save_checkpoint

    def stop_once(out, step, *rest, **options):
        save(out, step, *rest, **options)
        if (out.name, step) in {("stage-1", 3), ("long", 1)}:
            raise KeyboardInterrupt

    monkeypatch.setattr(supervised, "save_checkpoint", stop_once)
    with pytest.raises(SystemExit):
        main(*flags, "--out", one)
    before = {n: each.clone() for n, each in load_file(one / "seed-0/stage-1/assembled/model.safetensors").items()}
    with pytest.raises(SystemExit):
        main(*flags, "--out", one)
    main(*flags, "--out", one, "--max-new-tokens", 5)

    def moved(old, new):
        return {
            part for part in ("vision", "projector", "language") for n in old if part in n and (old[n] != new[n]).any()
        }

    stage_one = final_weights(one / "seed-0" / "stage-1")
    arms = [final_weights(one / "seed-0" / source) for source in SOURCES]
    assert moved(before, stage_one) == {"projector"} and not same_weights(*arms[1:])
    assert all(moved(stage_one, each) == {"vision", "projector", "language"} for each in arms)
    assert not list(one.rglob("checkpoints"))

    arm = summary(one)["arms"]["long"]["constrained"]
    assert (arm["halfscore"]["images"], arm["capture"]["images"]) == (3, 2)  # the poor scene graph is CAPTURE's loss
    run(
        "compare", *(one / "seed-0" / source / "constrained" / "capture" for source in SOURCES), "--out", tmp_path / "c"
    )

    shutil.rmtree(one / "data")
    with pytest.raises(SystemExit, match="--projector-epochs: was 3"):
        main(*flags, "--out", one, "--projector-epochs", 9)
    published = (narratives := tmp_path / "narratives.jsonl").read_text()
    narratives.write_text(published.replace("a dog", "a cat"))
    with pytest.raises(SystemExit, match="trained on other images or captions"):
        main(*flags, "--out", one)
    narratives.write_text(published)

    finish(start("-m", "studies.length", *flags, "--out", two, "--processes", 2))  # the last batch has one image
    for stage, steps in {"stage-1": 6, **dict.fromkeys(SOURCES, 2)}.items():
        ours, theirs = (read_lines(out / "seed-0" / stage / "loss.jsonl") for out in (one, two))
        assert len(ours) == steps and ours == [approx(line, rel=1e-3) for line in theirs]


def test_what_cant_run_is_refused_before_training(photo_flags, parts, tmp_path):
    flags, files = photo_flags
    for name in ("vision", "qwen2"):
        transformers.AutoConfig.from_pretrained(parts[name]).save_pretrained(tmp_path / f"bare-{name}")
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    for words, message in (
        (flags, "Give --narratives, --sharegpt4v, --genome"),
        ([*flags[:2], *files], "needs GPUs"),
        ([*flags, *files, "--vision", parts["qwen2"]], "name a SigLIP"),
        ([*flags, *files, "--language", parts["vision"]], "causal text model"),
        ([*flags, *files, "--vision", tmp_path / "bare-vision"], "its image processor"),
        ([*flags, *files, "--language", tmp_path / "bare-qwen2"], "its tokenizer"),
        ([*flags, *files, "--language", tmp_path / "gpt2"], "like Qwen2"),
        ([*flags, *files, "--scoring.embedder", tmp_path / "genome"], "this embedder"),
        ([*flags, *files, tmp_path / "genome"], "a folder; name the files"),
        (["--max-new-tokens", 100_000], "at most 1024"),
        ([*flags, *files[:-2]], "both regions and a scene graph"),
        ([*flags, *files[:-2], files[-1]], "No test image has 10 objects"),
        ([*flags, *files, "misspelt.json"], "misspelt.json: no such file"),
        (["--seeds", 0], "--seeds must be above 0"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(*words, "--out", tmp_path / "run")
    with pytest.raises(SystemExit, match="but no study"):
        main("--quick", "--out", tmp_path)
