"""Before a run, put a few captions through the packed forward pass and through the model's own."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from runtime.cluster.policy import Policy
from runtime.data.images import Picture
from runtime.engine import Completion
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.packing import Batch, pad_with_zeros
from runtime.errors import UserError, refuse_unless_forced


def trial_captions(spec: ModelSpec) -> list[Completion]:
    """Captions of one small image, to try packing on. They begin alike and differ in length, as its hard cases do.

    The long one comes first in a row, so that a later one which sees it, or counts on from it, is far off.
    """
    image = Picture(Image.linear_gradient("L").resize((96, 64)).convert("RGB"))
    (context,) = spec.encode([Prompt("Describe this image.", image)])
    texts = [
        "The image is black at the top and white at the bottom, and between them it passes smoothly through every "
        "shade of grey, with no object, text or edge anywhere in it.",
        "The image shows a grey gradient.",
        "The picture is a plain gradient from black to white.",
    ]
    return [Completion(image, context, tokens, "", [], True) for tokens in spec.encode_text(texts)]


@torch.no_grad()
def check_packing(
    policy: Policy,
    plain_logprobs: Callable[[Policy, list[Completion]], Tensor],
    packed_logprobs: Callable[[Policy, Batch, Tensor], Tensor],
    force: bool = False,
) -> None:
    """Refuse a difference between grpo.py's two forward passes that is more than rounding."""
    captions = trial_captions(policy.spec)
    mask = pad_with_zeros([[True] * len(each.tokens) for each in captions], torch.bool, policy.cluster.device)
    plain = plain_logprobs(policy, captions)
    packed = torch.zeros_like(plain)
    for batch in policy.micro_batches(captions, budget=10**6):
        packed[batch.members] = packed_logprobs(policy, batch, mask[batch.members])
    difference = ((plain - packed).abs().sum(dim=1) / mask.sum(dim=1)).max().item()  # a fault may touch one caption

    # In bf16, the range between the two is our guess.
    usual, most = (1e-3, 1e-3) if policy.dtype == torch.float32 else (0.15, 0.3)
    problem = (
        f"{policy.spec.name}: the packed forward pass gives other log-probs than the model's own, by "
        f"{difference:.3g} a token where rounding explains {usual}, so training would follow a wrong gradient. "
        "--no-packing trains through the model's own. Or undo any edit of the forward passes, check the model's entry "
        "in runtime/engine/families.py, or install the version of transformers that pyproject.toml names."
    )
    if not difference <= most:  # so NaN fails too
        raise UserError(problem)
    if difference > usual:
        refuse_unless_forced(problem, force)
