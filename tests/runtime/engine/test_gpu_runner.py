"""A GPU's own vLLM engine, under load: steps in flight, images cut between steps, and a cache that is too small."""

import json

import pytest
from pytest import approx

from tests.helpers import finish, start

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def results(models):
    output = finish(start("-m", "tests.gpu_runner", models["qwen3_vl"], models["qwen2_5_vl"]))
    (line,) = (line for line in output.splitlines() if line.startswith('{"gloo'))
    return json.loads(line)


@pytest.mark.parametrize("work", ["rollout", "rollout after a sync", "letters", "words", "schema"])
def test_it_ran_on_model_runner_v2_with_async_scheduling_and_chunked_prefill(results, work):
    assert "vllm.v1.worker.gpu.model_runner" in results[work]["runners"]
    assert results[work]["overlapping_steps"] > 0 and results[work]["cut_images"] > 0


@pytest.mark.parametrize("work", ["rollout", "rollout after a sync"])
def test_logprobs_are_the_plain_models_through_preemption(results, work):
    assert results[work]["preempted_captions"] > 0
    assert results[work]["vllm"] == approx(results[work]["plain"], abs=1e-4)


def test_greedy_decoding_gives_the_plain_models_logprobs(results):
    assert results["greedy"]["vllm"] == approx(results["greedy"]["plain"], abs=1e-4)


def test_a_sync_changes_what_is_sampled_for_the_same_images_and_seeds(results):
    assert results["rollout"]["vllm"][:4] != approx(results["rollout after a sync"]["vllm"][:4], abs=1e-2)


def test_choices_are_the_plain_models(results):
    assert results["letters"]["vllm"] == approx(results["letters"]["plain"], rel=1e-4)
    # vLLM leaves the placeholders in when it weighs candidates, which cancels only if they are one token long.
    assert results["words"]["vllm"] == approx(results["words"]["plain"], rel=0.03)


def test_evaluation_is_held_to_a_schema(results):
    assert results["schema"]["value"] in ({"a": True}, {"a": False})


def test_vllms_own_groups_wait_as_long_as_the_run_says(results):
    assert results["gloo_timeout_seconds"] == 77 * 60
