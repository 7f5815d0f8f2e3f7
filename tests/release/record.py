"""Write `recorded/` with the release's code. Copy tests/release into a checkout of c79e6ec, and there run

    OMP_NUM_THREADS=1 python -m tests.release.record

It refuses any other code: what a later commit writes would hold that commit to nothing.
"""

import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import grpo
import judges
from studies.random_models import save_random_model
from tests.evaluation import coco, write, write_wordnet
from tests.helpers import ROOT, finish, noise, start
from tests.release import commands
from tests.release.commands import FOLDER, RECORDED, key_paths, read, run

RELEASE = "c79e6ec"
STUDY_FILES = ["study.json", "summary.json", "*/trained-on.json", "*/data/counts.json", "*/full/scores*.json"]
THINGS = ["car", "dog", "couch", "cat"]


def write_model():
    """It favours a few words, a full stop and its end token, so that captions have sentences and differ in length."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
    vision |= {"patch_size": 8, "num_position_embeddings": 16}
    spread = {"initializer_range": 0.2}
    save_random_model(Path("model"), words=THINGS, text=text | spread, vision=vision | spread)
    weights = load_file("model/model.safetensors")
    favoured = AutoTokenizer.from_pretrained("model").convert_tokens_to_ids(
        [*(f"Ġ{w}" for w in THINGS), ".", "<|im_end|>"]
    )
    embeddings = weights["model.language_model.embed_tokens.weight"]
    embeddings[:, 0] = 1
    embeddings[torch.tensor(favoured), 0] = 5
    for name, each in weights.items():
        if "language_model" in name and name.endswith(("o_proj.weight", "down_proj.weight")):
            each[0] = 0  # so that the first feature stays positive
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    for path in Path("model").iterdir():
        os.utime(path, (commands.MODIFIED, commands.MODIFIED))


def write_inputs():
    Path("photos").mkdir()
    rows, pairs, questions, arena, ours, theirs, labels, descriptions = [], [], [], [], [], [], {}, {}
    for i, size in enumerate([(64, 64), (80, 48), (48, 80), (64, 64)]):
        noise(i, size).image.save(image := f"photos/{i}.png")
        first, second, third, _ = THINGS[i:] + THINGS[:i]
        queries = [{"question": f"Thing {j}?", "options": THINGS, "answer": "ABCD"[(i + j) % 4]} for j in range(3)]
        rows.append({"image": image, "queries": queries})
        pairs.append({"image": image, "kind": "object", "true": f"A {first}.", "false": f"A {third}."})
        questions.append({"image": image, "question": "What is it?", "answer": first})
        arena.append({"image": image, "caption": f"A {first}.", "baselines": {"one": "A thing.", "two": "A picture."}})
        ours.append({"image": image, "caption": f"A big {first}. A {third if i % 2 else second} is near."})
        theirs.append({"image": image, "caption": f"There is a {second if i else third} here." + " A tree." * i})
        labels[image], descriptions[image] = [first, second], [f"A big {first} and a {second}."]
    files = {"train": rows, "val": rows[:2], "pairs": pairs, "questions": questions, "arena": arena}
    for name, content in (files | {"a": ours, "b": theirs}).items():
        write(Path(f"{name}.jsonl"), content)
    write(Path("instances.json"), coco(labels | {"photos/3.png": ["cat", "bed"]}))
    write(Path("references.json"), coco(descriptions, captions=True))
    write(Path("prompts.toml"), "".join(f"{name} = {json.dumps(text)}\n" for name, text in judges.PROMPTS.items()))
    write_wordnet(Path("wordnet"))


def endpoint(messages, seed, response_format=None, **_):
    """Replies that fit the request's schema and vary with its content."""
    content = messages[0]["content"]
    text = content if isinstance(content, str) else content[1]["text"]
    draw = random.Random(json.dumps([content, seed]))
    fields = response_format["json_schema"]["schema"]["properties"] if response_format else {}
    things = re.findall("|".join([*THINGS, "tree"]), text.rpartition("Text: ")[2])
    if "questions" in fields:
        options = dict(zip("ABCD", ["right", "x", "y", "z"], strict=True))
        asked = [f"Which {draw.randrange(1000)}?" for _ in range(2)]
        reply = {"questions": [{"question": each, "options": options, "answer": "A"} for each in asked]}
    elif "objects" in fields:
        objects = [{"name": each, "attributes": ["big"] * (f"big {each}" in text)} for each in dict.fromkeys(things)]
        reply = {"objects": objects, "relations": []}
    elif "absent_objects" in fields:
        reply = {
            "absent_objects": [each for each in THINGS if f"1. {each}" in text][: draw.randrange(2)],
            "unsupported": [],
        }
    elif "propositions" in fields:
        reply = {"propositions": [f"There is a {each}." for each in dict.fromkeys(things)]}
    elif (right := re.search(r"([A-D])\. right", text)) and not isinstance(content, str):
        reply = {"answer": right[1]}
    elif "answer" in fields:
        reply = {"answer": draw.choice(fields["answer"].get("enum", THINGS))}
    else:
        reply = f"A {draw.choice(THINGS)}."
    is_unusable = "A dog is near" in text and "Thing 2?" in text
    return "Who knows?" if is_unusable else json.dumps(reply) if fields else reply


def train_twice():
    """`finished` never stopped. `run` stops in step 4, with a checkpoint of step 2 and logs of step 3."""
    run(commands.TRAIN)
    Path("run").rename("finished")
    save_file({"sample": commands.sample_weights("finished/final")}, "finished/weights.safetensors")
    for name in ("final", "checkpoints"):
        shutil.rmtree(f"finished/{name}")
    step = grpo.Trainer.step

    def interrupted(trainer, items, epoch):
        if Path("run/metrics.jsonl").exists() and len(read("run/metrics.jsonl")) == 3:
            raise KeyboardInterrupt
        return step(trainer, items, epoch)

    with mock.patch.object(grpo.Trainer, "step", interrupted), contextlib.suppress(SystemExit):
        run(commands.TRAIN)


def ask_the_local_model():
    """These keys hash the model's absolute path, so each is saved as the text that was hashed."""
    for log, (command, _) in commands.LOCAL.items():
        with mock.patch("hashlib.sha256", wraps=hashlib.sha256) as spy:
            run(command)
        texts = {hashlib.sha256(*call.args).hexdigest()[:32]: call.args[0] for call in spy.call_args_list if call.args}
        write(Path(log), [line | {"key": texts[line["key"]].decode()} for line in read(log)])


def study_keys(name):
    finish(start("-m", f"studies.{name}", "--quick", "--out", Path(name).resolve()))
    paths = [path for pattern in STUDY_FILES for path in Path(name).glob(pattern)]
    return {path.relative_to(name).as_posix(): sorted(key_paths(read(path))) for path in sorted(paths)}


def save(name, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    write(RECORDED / name, "{\n" + ",\n".join(lines) + "\n}\n")


def main():
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", ".", ":!tests"], cwd=ROOT).returncode:
        raise SystemExit(f"This isn't the release's code; copy tests/release into a checkout of {RELEASE}")
    shutil.rmtree(RECORDED / "files", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), commands.offline(endpoint):
        write_model()
        write_inputs()
        train_twice()
        for command in (*commands.RESULTS.values(), commands.COMPARE, commands.CAPTION, commands.BUILD):
            run(command)
        ask_the_local_model()
        write(Path("compared/compare.json"), read("compared/compare.json"))  # without its indentation
        for log in Path("results").glob("*-b/replies.jsonl"):  # these results are only compared
            log.unlink()
        left_out = shutil.ignore_patterns(".*", "*.html", "*.md", "pictures")
        shutil.copytree(".", RECORDED / "files", ignore=left_out)
        commands.replace_in_json(RECORDED / "files", os.getcwd(), FOLDER)
        save("printed.json", {command: json.loads(run(command)) for command in commands.PRINTING})
        save("studies.json", {name: study_keys(name) for name in ("ablation", "length")})


if __name__ == "__main__":
    main()
