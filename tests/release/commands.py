"""The commands that wrote `recorded/files`, and a way to run them in this process with no model at the other end."""

import contextlib
import hashlib
import importlib
import io
import json
import runpy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

RECORDED = Path(__file__).parent / "recorded"
FOLDER = "<folder>"  # stands for the absolute path of the files
MODIFIED = 1_700_000_000  # the time given to the model's files, which git doesn't keep
HOSTED = "judge@http://model.invalid/v1"

TRAIN = """grpo --data train.jsonl --val-data val.jsonl --out run --policy model --completeness-judge model
    --correctness-judge model --soft-completeness --alpha 0.5 --group-size 3 --max-new-tokens 8 --temperature 0.9
    --queries-per-image 2 --images-per-step 4 --images-per-update 2 --lr 0.01 --beta 0.1 --steps 4 --save-every 2
    --val-every 2 --max-pixels 16384"""

# What training's presets and prompts lend to `caption` and `judges` is spelled out, since those may change.
_CAPTION = "eval caption --data photos --prompt Describe. --max-new-tokens 8 --max-pixels 65536"
_SCORERS = {
    "chair": "--data instances.json",
    "prism": f"--data questions.jsonl train.jsonl --judge {HOSTED}",
    "hallucination": f"--data references.json --judge {HOSTED}",
    "arena": f"--data arena.jsonl --judge {HOSTED}",
    "halfscore": f"--data references.json --judge {HOSTED}",
    "capture": f"--data references.json --parser {HOSTED} --embedder hashes --wordnet wordnet",
}
RESULTS = {
    f"results/{command}-{side}": f"eval {command} {words} --captions {side}.jsonl --out results/{command}-{side}"
    for command, words in _SCORERS.items()
    for side in "ab"
} | {
    f"results/judges-{side}": f"""eval judges --data pairs.jsonl val.jsonl --judge-prompts prompts.toml
        --completeness-judge {HOSTED} --completeness-style letter --correctness-judge {HOSTED} --correctness-style score
        --max-pixels 65536 --name {side} --out results/judges-{side}"""
    for side in "ab"
}
COMPARE = f"eval compare {' '.join(RESULTS)} --allow-mismatch --out compared"
CAPTION = f"{_CAPTION} --model {HOSTED} --samples 2 --temperature 1 --out hosted.jsonl"
BUILD = f"""cccaption photos --out built/train.jsonl --val-out built/val.jsonl --generators one-{HOSTED} two-{HOSTED}
    --judge {HOSTED} --embedder hashes --min-side 8 --keep-similar --set-size 3 --attempts 2 --blind-test"""
LOCAL = {  # by its log of replies: a command that asks the model in a folder, and the file that it writes
    "local.jsonl.replies": (f"{_CAPTION} --model model --out local.jsonl", "local.jsonl"),
    "local/replies.jsonl": (
        "eval prism --data train.jsonl --captions a.jsonl --judge model --judge-style cloze --out local",
        "local/summary.json",
    ),
}
PRINTING = [
    "grpo --data train.jsonl --check",
    "studies.coco_queries --instances instances.json --photos . --out q.jsonl",
]

# What e5b84d1 wrote, in a copy of the files above.
SECOND = RECORDED / "e5b84d1"
_SECOND_TRAIN = TRAIN.replace("--data train.jsonl --val-data val.jsonl --out run", "")
SECOND_RUNS = {
    "lora": f"{_SECOND_TRAIN} --data train.jsonl --val-data partly-new.jsonl --lora-rank 2 --sub-captions sentences",
    "terms": f"""{_SECOND_TRAIN} --data train.jsonl --weights form 0.5 --normalise-terms --error-cost 0.1 --limit 3
        --seed 1 --sub-captions sentences""",
    "claims": f"{_SECOND_TRAIN} --data one-query-rows.jsonl --lora-rank 2 --limit 7",
}
SECOND_CAPTIONS = {
    "second-hosted.jsonl": f"{_CAPTION} --model {HOSTED} --out second-hosted.jsonl",
    "second-local.jsonl": f"{_CAPTION} --model model --out second-local.jsonl",
}
SECOND_RESULTS = {
    f"second-{side}": f"eval prism --data train.jsonl --captions second-{side}.jsonl --out second-{side}"
    f" --judge {judge}"
    for side, judge in (("hosted", HOSTED), ("local", "model --judge-style cloze"))
}


def run(command):
    """Returns what the command prints. A training rank would take over Ctrl-C, and end the process on an error."""
    module, *words = command.split()
    with (
        mock.patch.object(sys, "argv", [module, *words]),
        mock.patch("signal.signal"),
        mock.patch("os._exit", sys.exit),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        if module.startswith("studies."):
            with warnings.catch_warnings(action="ignore"):  # that the module is imported already
                runpy.run_module(module, run_name="__main__", alter_sys=True)
        else:
            importlib.import_module(module).main()
    return output.getvalue()


class _Embedder:
    """A direction for each phrase, from its hash."""

    def __init__(self, *_, **__):
        pass

    def encode(self, phrases, **_):
        rows = np.array([list(hashlib.sha256(phrase.encode()).digest()) for phrase in phrases]) - 127.5
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@contextlib.contextmanager
def offline(endpoint):
    """`endpoint(**request)` gives a hosted model's text, and no name can be looked up or socket connected."""

    def answer(_, request):
        choice = {"message": {"content": endpoint(**json.loads(request.content))}, "finish_reason": "stop"}
        return httpx2.Response(200, json={"choices": [choice]})

    refuse = mock.Mock(side_effect=AssertionError("a connection was about to be opened"))
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(httpx2.HTTPTransport, "handle_request", answer),
        mock.patch("socket.getaddrinfo", refuse),
        mock.patch("socket.socket.connect", refuse),
    ):
        patch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=_Embedder))
        yield


def read(path):
    """A JSON file, or the lines of any other."""
    text = Path(path).read_text(encoding="utf-8")
    return json.loads(text) if Path(path).suffix == ".json" else [json.loads(line) for line in text.split("\n")[:-1]]


def sample_weights(folder):
    """Every seventh number of each tensor, as one vector."""
    weights = load_file(f"{folder}/model.safetensors")
    return torch.cat([weights[name].flatten()[::7] for name in sorted(weights)])


def replace_in_json(folder, old, new):
    for path in folder.rglob("*.json*"):
        if path.is_file() and old.encode() in (content := path.read_bytes()):
            path.write_bytes(content.replace(old.encode(), new.encode()))


def key_paths(value, prefix=""):
    """Every key, with those above it. The entries of a list are pooled."""
    if isinstance(value, list):
        return {path for each in value for path in key_paths(each, prefix)}
    paths = set()
    for key, each in value.items() if isinstance(value, dict) else ():
        paths |= {prefix + key} | key_paths(each, f"{prefix}{key} > ")
    return paths


def lost_study_keys(study, folder):
    """The keys that the release's `--quick` study wrote, and that one in `folder` lacks."""
    then = read(RECORDED / "studies.json")[study]
    return [f"{name}: {key}" for name, keys in then.items() for key in set(keys) - key_paths(read(folder / name))]
