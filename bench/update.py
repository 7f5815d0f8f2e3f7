"""Time the update alone on rows of the paper's length, with a model so narrow that attention dominates."""

import json
import tempfile
from pathlib import Path

from bench.isolation import in_checkout
from runtime.settings import cli
from studies.random_models import save_random_model

# It uses only released names, so that it runs in any checkout.
_TIME = """
import time, numpy, torch, grpo, judges, rewards
from PIL import Image
from runtime.cluster import Cluster
from runtime.cluster.loader import LoadedExample
from runtime.data.images import Picture
from runtime.engine import Completion
from runtime.engine.models import Prompt

model, repeats = arguments
s = grpo.Settings(policy=model, freeze_vision=True, sampler_start="uniform", engine="transformers")
models, _ = grpo.load_models(s, Cluster(), judges.Judges(object(), object()))
picture, random = Picture(Image.effect_noise((1024, 1024), 50).convert("RGB")), numpy.random.default_rng(0)
(context,) = models.policy.spec.encode([Prompt(s.prompt, picture)])
sampled = random.integers(256, size=(5, 500)).tolist()
captions = [Completion(picture, context, tokens, "", [0.0] * 500, True) for tokens in sampled]
group = rewards.Group(LoadedExample(0, 0, None, picture), captions, [], 0)
optimizer, seconds = torch.optim.SGD(models.policy.model.parameters(), lr=0), []
for _ in range(repeats + 1):
    start = time.perf_counter()
    figures = grpo.update([group], torch.linspace(-1, 1, 5)[None], models, optimizer, s)
    seconds.append(time.perf_counter() - start)
result = {"seconds": round(numpy.median(seconds[1:]), 3), "prompt": len(context), "grad_norm": figures["grad_norm"]}
"""


def main(baseline: Path | None = None, repeats: int = 3) -> None:
    """Print a line of JSON: the median time of an update on 1,024 image tokens and 5 captions of 500.

    Args:
        baseline: another checkout of this project, such as an earlier release, to time as well.
        repeats: updates to time, after one that warms up and encodes the image.
    """
    with tempfile.TemporaryDirectory() as folder:
        text = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
        model = save_random_model(Path(folder), "qwen3_vl", text=text)
        result = {"ours": in_checkout(Path(__file__).parents[1], _TIME, model, repeats)}
        if baseline:
            result["baseline"] = in_checkout(baseline, _TIME, model, repeats)
            result["speedup"] = round(result["baseline"]["seconds"] / result["ours"]["seconds"], 2)
    print(json.dumps(result))


if __name__ == "__main__":
    cli(main)
