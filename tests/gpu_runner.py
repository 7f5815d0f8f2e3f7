"""Run the vLLM engine that a GPU runs, on the CPU, and print what it does as JSON.

Left alone, vLLM's CPU build uses its old model runner, waits for each step before it schedules the next, and can't
split a prompt. Here it gets model runner V2, with Triton's interpreter for its kernels, and a GPU's scheduling. The
model's own layers still use the CPU's kernels. This has to be arranged before vLLM is imported, and the interpreter
is slow, so it has a process of its own and little work.

usage: python -m tests.gpu_runner POLICY JUDGE
"""

import collections
import json
import os
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch

from runtime.chat import ChatSettings, local
from runtime.chat.asks import Ask, object_schema
from runtime.cluster import Cluster
from runtime.engine import vllm_engine
from runtime.engine.models import ModelSpec, Prompt
from tests.helpers import noise, plain_logprobs

SIDE, CONTEXT = 256, 128
# A step is shorter than an image. The cache has eight blocks, and a group's captions outgrow it as they are written.
TIGHT = {"max_num_scheduled_tokens": 48, "max_num_seqs": 8, "block_size": 32, "num_gpu_blocks_override": 8}


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    # The CPU build uses Triton only if it finds this back end when it is imported. It then chooses V2 by itself.
    with mock.patch.dict(backends, cpu=types.SimpleNamespace(driver=object)):
        vllm_engine.import_vllm()
        import vllm.triton_utils  # noqa: F401
    from vllm.platforms.cpu import CpuPlatform

    adapt_to_cpu, start = CpuPlatform.check_and_update_config, vllm_engine.start_llm

    def keep_scheduling(config):
        chosen = config.scheduler_config.async_scheduling
        adapt_to_cpu(config)
        config.scheduler_config.async_scheduling = chosen

    def start_tight(*arguments, **options):
        return start(*arguments, **{"enable_chunked_prefill": True} | options | TIGHT)

    CpuPlatform.check_and_update_config = staticmethod(keep_scheduling)
    vllm_engine.start_llm = local.start_llm = start_tight


def watched(engine, work, *arguments):
    """The results of `work`, with the runner that did it and counts of what the scheduler did."""
    core, counts = engine._llm.llm_engine.engine_core.engine_core, collections.Counter()
    requests, schedule = core.scheduler.requests, core.scheduler.schedule

    def counting(*arguments):
        step = schedule(*arguments)
        counts["overlapping_steps"] += bool(core.batch_queue and step.num_scheduled_tokens)
        counts["preempted_captions"] += sum(requests[name].num_output_tokens > 0 for name in step.preempted_req_ids)
        for request in map(requests.get, step.num_scheduled_tokens):
            for place in (image.mm_position for image in request.mm_features):
                counts["cut_images"] += 0 < request.num_computed_tokens - place.offset < place.length
        return step

    with mock.patch.object(core.scheduler, "schedule", counting):
        results = work(engine, *arguments)
    (runner,) = engine._llm.collective_rpc(lambda worker: worker.model_runner)
    return results | counts | {"runners": [each.__module__ for each in type(runner).__mro__]}


def sample(engine, model):
    prompts = [Prompt("Describe.", noise(seed, (SIDE, SIDE))) for seed in (0, 1)]
    sampled, plain = [], []
    for prompt, group in zip(prompts, engine.generate(prompts, [0, 1], 3, 8, 0.8), strict=True):
        for caption in group:
            sampled += caption.logprobs
            plain += plain_logprobs(engine.spec, model, prompt.picture, prompt.text, caption.tokens, 0.8).tolist()
    return {"vllm": sampled, "plain": plain}


def greedy(engine, model):
    """As validation decodes."""
    image = noise(0, (SIDE, SIDE))
    ((caption,),) = engine.generate([Prompt("Describe.", image)], [0], 1, 3, 0.0)
    plain = plain_logprobs(engine.spec, model, image, "Describe.", caption.tokens)
    return {"vllm": caption.logprobs, "plain": plain.tolist()}


def choose(engine, candidates, seeds):
    model, options = engine.spec.load(torch.float32), engine.spec.encode_text(candidates)
    prompts = [Prompt(f"Which {i}?", noise(seed, (SIDE, SIDE))) for i, seed in enumerate(seeds)]
    chosen, plain = [], []
    for prompt, probabilities in zip(prompts, engine.choose(prompts, [candidates] * len(prompts)), strict=True):
        totals = [plain_logprobs(engine.spec, model, prompt.picture, prompt.text, each).sum() for each in options]
        chosen += probabilities
        plain += torch.stack(totals).softmax(0).tolist()
    return {"vllm": chosen, "plain": plain}


def answer(_, backend):
    with tempfile.TemporaryDirectory() as folder:
        noise(0, (SIDE // 2, SIDE)).image.save(path := Path(folder, "photo.png"))
        (reply,) = backend.answer([Ask("Red?", path, object_schema(a={"type": "boolean"}), max_new_tokens=16)])
    return {"value": reply.value}


@torch.no_grad()
def main(policy, judge):
    install()
    Cluster()
    spec, budget = ModelSpec(policy, SIDE**2), vllm_engine.Budget(0, 2**24, 0, 0.05)
    engine = vllm_engine.VllmEngine(spec, CONTEXT, torch.float32, budget, False, timeout_minutes=77)
    from vllm.distributed import get_world_group

    gloo = get_world_group().cpu_group._get_backend(torch.device("cpu"))
    results = {"gloo_timeout_seconds": gloo.options._timeout.total_seconds()}

    model = engine.spec.load(torch.float32)
    results["rollout"] = watched(engine, sample, model)
    results["greedy"] = greedy(engine, model)
    results["letters"] = watched(engine, choose, ["A", "B", "C"], [5, 5, 6])
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.add_(0.02 * torch.randn_like(parameter))
    engine.load_weights(model.state_dict().items())
    results["rollout after a sync"] = watched(engine, sample, model)

    backend = local.LocalBackend(judge, "vllm", ChatSettings(max_pixels=SIDE**2, context=CONTEXT))
    results["words"] = watched(backend.engine, choose, ["red", "tan"], [5])
    results["schema"] = watched(backend.engine, answer, backend)
    print(f"\n{json.dumps(results)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
