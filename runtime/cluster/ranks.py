"""The ranks of a run: how they meet, talk and shard a model. A single process is a cluster of one."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch import nn
from tqdm import tqdm

from runtime.cluster.launch import RENDEZVOUS, threads_per_rank

_T = TypeVar("_T")


class Cluster:
    def __init__(self, timeout_minutes: float = 120) -> None:
        on_gpu = torch.cuda.is_available()
        if not dist.is_initialized():
            _join("nccl" if on_gpu else "gloo", timedelta(minutes=timeout_minutes))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(1)))  # or accelerate chooses, and warns
        # With these from accelerate's config file, transformers would load zeros on all ranks but the first.
        os.environ.update(ACCELERATE_USE_FSDP="false", FSDP_CPU_RAM_EFFICIENT_LOADING="false")
        # Whatever that file says, precision is set where a model is sharded, and nothing is compiled.
        self.accelerator = Accelerator(cpu=not on_gpu, mixed_precision="no", dynamo_backend="no")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.is_main = self.rank == 0
        # An H100 would prefer cuDNN to flash attention. It builds a kernel for each new length, and most are new.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def print(self, message: object) -> None:
        if self.is_main:
            tqdm.write(str(message))
            sys.stdout.flush()

    def gather(self, items: list[_T]) -> list[_T]:
        """Every rank's items, on every rank."""
        if self.size == 1:
            return items
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def on_main(self, work: Callable[[], _T]) -> _T:
        """Run `work` on rank 0 while the others wait, and give them all its result."""
        result: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(result)
        return result[0]

    def shard(self, model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> None:
        """Shard `model` in place, through `Accelerator.prepare`."""
        from torch.distributed.tensor import DTensor
        from transformers.modeling_layers import GradientCheckpointingLayer

        layers = {type(each).__name__ for each in model.modules() if isinstance(each, GradientCheckpointingLayer)}
        plugin.transformer_cls_names_to_wrap = sorted(layers)
        # On a CPU, accelerate silently swaps FSDP for DDP. Setting its state by hand is unsupported, but it lets
        # CPU ranks run the GPU's code. The check below fails if a release stops honouring it.
        state = self.accelerator.state
        before = state.distributed_type
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
        self.accelerator.prepare(model)
        state.distributed_type = before
        if not all(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise RuntimeError("accelerate did not shard the model")


def _join(backend: str, timeout: timedelta) -> None:
    """Form the process group. It is never destroyed here, because vLLM does that at exit."""
    ours = RENDEZVOUS in os.environ or "RANK" not in os.environ
    # vLLM and accelerate read these even when there is one rank and no launcher.
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    if ours and sys.platform == "linux":
        alone |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for key, value in alone.items():
        os.environ.setdefault(key, value)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store: dist.Store | None = None  # a launcher's, named in the environment
    if size == 1:
        store = dist.HashStore()
    elif ours:
        store = dist.FileStore(os.environ[RENDEZVOUS], size)
        store.set_timeout(timeout)  # ranks wait in it whenever a new group forms
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if size > 1:
        # Gloo's threads free a message just after delivering it, and abort the process if Python has begun to shut
        # down by then. They can't be joined while a sharded model holds the group, so they are given time.
        atexit.register(time.sleep, 0.5)
