"""A pretend GPU, so that the `cuda` branches run on any machine and a tensor on the wrong device raises.

Everything is computed on the CPU. A tensor's storage carries a mark if it is meant to be on the card, and then the
tensor says `cuda:0`. Each torch function checks its inputs' marks as CUDA would, and passes them on to its results.
FSDP, the optimizer and the rest of `_TRUSTED` aren't checked: they see the CPU, and what they make is on the card.
Kernels, streams, NCCL and memory are beyond it.
"""

import sys
import types
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves

from runtime.cluster import Cluster
from tests.helpers import ROOT

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")

_TRUSTED = ("torch.distributed", "torch.optim", "torch.autograd", "torch.nn.utils.clip", "torch.utils", "accelerate")
_OURS = (*(path.stem for path in ROOT.glob("*.py")), "runtime.", "metrics.", "studies.", "tests.test_pretend")
_GO_BETWEENS = (__name__, "torch.overrides", "torch._tensor", "torch.utils._device")
_ANSWERS = {Tensor.device.__get__: CARD, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_NAME_A_DEVICE = (torch.device, torch._C._nn._parse_to)
_MAY_MIX = (
    Tensor.copy_,
    Tensor.data.__set__,
    torch._has_compatible_shallow_copy_type,
    Tensor.view_as,
    Tensor.expand_as,
)


def on_card(tensor):
    return hasattr(tensor, "_local_tensor") or getattr(_storage(tensor), "on_card", False)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor, "_local_tensor", getattr(tensor, "elem", tensor)).untyped_storage()


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and not isinstance(each, CausalBias)]


def _mark(tree):
    for tensor in _tensors(tree):
        _storage(tensor).on_card = _storage(tensor).device == HOST  # and not the meta device


def _caller():
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")) in _GO_BETWEENS:
        frame = frame.f_back
    return module


def _is_card(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _require_one_device(func, args, kwargs):
    if func in (Tensor.__getitem__, Tensor.__setitem__):
        # The host's indices may pick from the card, and a plain slice may be copied to from anywhere.
        picks = [each for each in _tensors(args[1]) if each.dim()]
        args = [args[0], [each for each in picks if on_card(each)], args[2:] if picks or type(args[1]) is list else []]
    tensors = _tensors((args, kwargs))
    if any(map(on_card, tensors)) and any(each.dim() and not on_card(each) for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func.__name__} got cuda:0 and cpu")


def _move(func, tensor, args, kwargs):
    """`to`, `cpu` and `cuda`."""
    if args and isinstance(args[0], Tensor):
        args = (CARD if on_card(args[0]) else HOST, args[0].dtype)
    if func is not Tensor.to:
        args, kwargs = (HOST if func is Tensor.cpu else CARD,), {}
    named = [each for each in (*args, kwargs.get("device")) if isinstance(each, str | torch.device)]
    to_card = _is_card(named[0]) if named else on_card(tensor)
    args = [HOST if _is_card(each) else each for each in args]
    kwargs = {key: HOST if _is_card(each) else each for key, each in kwargs.items()}
    moved = tensor.to(*args, **kwargs | ({"copy": True} if to_card != on_card(tensor) else {}))
    _mark(moved if to_card else None)
    return moved


class _Card(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (Tensor.backward, torch.autograd.backward):  # checkpointed layers run again in there
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func in _NAME_A_DEVICE or func in _MAY_MIX:
            return func(*args, **kwargs)
        inputs, to_card = _tensors((args, kwargs)), True
        if not _caller().startswith(_TRUSTED):
            if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
                return _move(func, args[0], args[1:], kwargs)
            to_card = any(map(on_card, inputs))
            if to_card and func in _ANSWERS:
                return _ANSWERS[func]
            if to_card and func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            _require_one_device(func, args, kwargs)
        if (device := kwargs.get("device")) is not None and not _caller().startswith(_TRUSTED):
            to_card, kwargs = _is_card(device), kwargs | {"device": HOST if _is_card(device) else device}
            if inputs and func is torch.as_tensor:
                return _move(Tensor.to, args[0], (device, kwargs.get("dtype") or args[0].dtype), {})
        result = func(*args, **kwargs)
        if to_card:
            old = [_storage(each) for each in inputs]  # a view stays where its tensor is
            _mark([each for each in _tensors(result) if not any(_storage(each) is storage for storage in old)])
        return result


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, HOST if _is_card(device) else device)


@contextmanager
def pretend_card(total_gib=79, used_gib=0):
    """One card. Only this project's code is told that it is there: a library would go on to call CUDA."""
    Cluster()  # the process group and accelerate's state are the CPU's
    total, shard, load = total_gib * 2**30, Cluster.shard, transformers.PreTrainedModel.from_pretrained.__func__

    def shard_to_card(cluster, model, *arguments, **options):
        shard(cluster, model, *arguments, **options)
        _mark(list(model.buffers()))  # FSDP moves them too

    def load_to_card(cls, *arguments, device_map=None, **options):
        loaded = load(cls, *arguments, **options)
        (loaded[0] if options.get("output_loading_info") else loaded).to(CARD if device_map else HOST)
        return loaded

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": types.SimpleNamespace(total_memory=total),
        "mem_get_info": (total - used_gib * 2**30, total),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, _for_us(answer, getattr(torch.cuda, name)))
        patch.setattr(torch, "Generator", _Generator)
        patch.setattr(Cluster, "shard", shard_to_card)
        patch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(load_to_card))
        with _Card():
            yield


def _for_us(answer, real):
    return lambda *arguments: answer if _caller().startswith(_OURS) else real(*arguments)
