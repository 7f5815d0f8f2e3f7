"""Qwen's vision tower as we run it, against transformers' own."""

import pytest
import torch
import transformers

from runtime.engine.features import pixel_inputs
from runtime.engine.models import ModelSpec
from tests.helpers import MAX_PIXELS, noise


@pytest.fixture(params=["qwen3_vl", "qwen2_5_vl"])
def towers(request, models):
    """Ours, transformers' own, and the inputs for two images."""
    spec = ModelSpec(models[request.param], MAX_PIXELS)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(spec.name)
    inputs = pixel_inputs(spec, [noise(0, (128, 96)), noise(1, (64, 128))], torch.device("cpu"))
    return spec.load(torch.float32).model.visual, theirs.model.visual, inputs["pixel_values"], inputs["image_grid_thw"]


def test_values_and_gradients_equal_the_convolutions(towers):
    ours, theirs, pixels, grid = towers
    results = []
    for tower in (ours, theirs):
        tower.patch_embed.proj.weight.data = 2 * tower.patch_embed.proj.weight.data  # as FSDP swaps it
        with torch.autograd.profiler.profile() as profile:
            features = tower(pixels, grid_thw=grid).pooler_output
        assert any("conv" in event.name for event in profile.function_events) == (tower is theirs)
        features.sin().sum().backward()
        results.append({name: each.grad for name, each in tower.named_parameters()} | {"features": features})
    assert results[0]["patch_embed.proj.weight"].abs().max() > 1e-3
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_no_layer_reads_its_lengths_from_the_device(towers):
    class OnDevice(torch.Tensor):
        """Whatever is computed from one is one too."""

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    ours, theirs, pixels, grid = towers
    for tower in (ours, theirs):
        seen = []
        for block in tower.blocks:
            block.register_forward_pre_hook(lambda _, __, own, seen=seen: seen.append(own), with_kwargs=True)
        tower(pixels, grid_thw=grid.as_subclass(OnDevice))
        assert any(isinstance(own["cu_seqlens"], OnDevice) for own in seen) == (tower is theirs)
