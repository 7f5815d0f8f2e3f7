"""Copies of one model, each in a process with its own GPUs. Ending the processes is what frees a GPU for certain."""

import functools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import ThreadPool
from typing import Any

from runtime.chat.asks import Ask, Backend, Reply
from runtime.chat.endpoint import RESUMES, EndpointBackend, split_endpoint
from runtime.chat.settings import ChatSettings
from runtime.chat.weights import model_config
from runtime.errors import UserError
from runtime.gpus import choose_engine, require_engine, visible_gpus
from runtime.progress import waiting

_CHOICES_PER_PROMPT = 4  # weighing costs far less than writing, and a larger batch shares more


def engine_for(name: str, settings: ChatSettings) -> str:
    return "endpoint" if split_endpoint(name) else choose_engine(settings.engine)


def deal_gpus(gpus: list[str], processes: int | None, tensor_parallel: int) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each copy of a model."""
    copies = processes or max(1, len(gpus) // tensor_parallel)
    if gpus and copies * tensor_parallel > len(gpus):
        raise UserError(
            f"--processes {copies} with --tensor-parallel {tensor_parallel} needs {copies * tensor_parallel} GPUs, "
            f"and {len(gpus)} are visible"
        )
    return [",".join(gpus[copy * tensor_parallel : (copy + 1) * tensor_parallel]) for copy in range(copies)]


def plan_workers(name: str, settings: ChatSettings) -> tuple[str, list[str]]:
    """A local model's engine, and each copy's GPUs. It loads no weights, so it serves as an early check too."""
    # vLLM runs no T5, which the FACTUAL parser is.
    engine = "transformers" if model_config(name).is_encoder_decoder else engine_for(name, settings)
    require_engine(engine)
    return engine, deal_gpus(visible_gpus(), settings.processes, settings.tensor_parallel)


class Workers:
    def __init__(self, name: str, settings: ChatSettings) -> None:
        self.name = name
        self._pool: Executor | None = None
        self._copies, self._threads = 1, 0
        self._others = set(multiprocessing.active_children())
        if endpoint := split_endpoint(name):
            self._threads, self.answer = settings.concurrency, EndpointBackend(*endpoint, settings).answer
            return
        engine, devices = plan_workers(name, settings)
        self._size = settings.batch_size or (256 if engine == "vllm" else 8)
        if devices == [""] and engine == "transformers":
            with waiting(f"Loading {name}"):
                self.answer = _load(name, engine, settings).answer
            return
        context = multiprocessing.get_context("spawn")
        free = context.SimpleQueue()
        for each in devices:
            free.put(each)
        self._copies = len(devices)
        self._pool = ProcessPoolExecutor(self._copies, context, _start_worker, (free, self._copies))
        self.answer = functools.partial(_answer_in_worker, name, engine, settings)

    def run(self, asks: list[Ask]) -> Iterator[list[tuple[int, Reply]]]:
        """Replies with the indices of their asks, a batch at a time as each is ready."""
        if self._threads:
            yield from self._request_all(asks)
            return
        size = self._size * (_CHOICES_PER_PROMPT if self._size > 1 and all(ask.choices for ask in asks) else 1)
        size = min(size, math.ceil(len(asks) / self._copies))  # so that no copy is left idle
        starts = range(0, len(asks), size)
        if self._pool is None:
            yield from (list(enumerate(self.answer(asks[start : start + size]), start)) for start in starts)
            return
        try:
            futures = {self._pool.submit(self.answer, asks[start : start + size]): start for start in starts}
            yield from (list(enumerate(future.result(), futures[future])) for future in as_completed(futures))
        except BrokenProcessPool:
            raise UserError(
                f"A process that ran {self.name} died, most likely for lack of memory. Lower --batch-size or raise "
                f"--tensor-parallel. {RESUMES}"
            ) from None

    def _request_all(self, asks: list[Ask]) -> Iterator[list[tuple[int, Reply]]]:
        """An executor would hold up Ctrl-C until its requests end."""
        turns = threading.Semaphore(self._threads)  # or requests could run far ahead of the replies saved

        def request(index: int) -> list[tuple[int, Reply]]:
            turns.acquire()
            return [(index, self.answer([asks[index]])[0])]

        with ThreadPool(min(self._threads, len(asks))) as pool:
            for batch in pool.imap_unordered(request, range(len(asks))):
                yield batch
                turns.release()

    def close(self, failed: bool = False) -> None:
        """After a failure, work in progress isn't waited for."""
        if failed:
            for process in set(multiprocessing.active_children()) - self._others:
                process.kill()
        if self._pool:
            self._pool.shutdown(wait=not failed, cancel_futures=True)


def _load(name: str, engine: str, settings: ChatSettings) -> Backend:
    from runtime.chat.local import LocalBackend  # loads torch

    return LocalBackend(name, engine, settings)


_load_once = functools.cache(_load)


def _answer_in_worker(name: str, engine: str, settings: ChatSettings, asks: list[Ask]) -> list[Reply]:
    import torch

    try:
        return _load_once(name, engine, settings).answer(asks)
    except torch.OutOfMemoryError:
        raise UserError(f"{name} ran out of GPU memory; lower --batch-size or raise --tensor-parallel") from None


def _start_worker(free_devices: Any, copies: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = free_devices.get()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // copies)))
    # This process touches CUDA before vLLM starts its tensor-parallel workers, and CUDA doesn't survive a fork.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
