"""Start a command's ranks, and end them together, promptly and with one clear message."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch

from runtime import WARNED
from runtime.errors import UserError

RENDEZVOUS = "CCCAPTION_RENDEZVOUS"  # names the file through which the ranks started here find each other
_EXIT_CODES = {signal.SIGUSR1: WARNED, signal.SIGTERM: 128 + signal.SIGTERM}

has_work_to_save = threading.Event()  # until a rank sets this, SIGTERM ends it at once
_warnings: list[signal.Signals] = []


class Warned(BaseException):
    """All ranks raise this together, once they have saved their work after the signal that is its argument."""


def was_warned() -> list[signal.Signals]:
    """The signals that have asked this rank to stop. The launcher passes SIGUSR1 on as a file, which can't kill."""
    return _warnings + [signal.SIGUSR1] * os.path.exists(f"{os.environ.get(RENDEZVOUS, os.devnull)}.warned")


def launch(work: Callable[[], None], processes: int, farewell: Callable[[], str]) -> None:
    """Run `work` on `processes` ranks, each a copy of this command, unless a launcher has made this process a rank.

    `farewell` words the message for a run that is cut short.
    """
    rank = int(os.environ.get("RANK", 0))
    ranks: list[subprocess.Popen[bytes]] = []
    clean_up = ExitStack()

    def stop(reason: str, status: int) -> NoReturn:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.wait()
        clean_up.close()
        _exit(f"\n{reason}. {farewell()}" if reason and is_first_process() else "", status)

    def on_signal(number: int, _: FrameType | None) -> None:
        if number == signal.SIGTERM and ranks:
            for process in ranks:
                process.terminate()
        elif number == signal.SIGUSR1 or (number == signal.SIGTERM and has_work_to_save.is_set()):
            _warnings.append(signal.Signals(number))
        else:
            stop(f"Stopped by {signal.Signals(number).name}", 128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, on_signal)
    for number in _EXIT_CODES:
        signal.siginterrupt(number, False)  # or it could break off a wait inside a library
    if "RANK" in os.environ or processes == 1:
        try:
            _work_as_rank(work, rank)
        except Warned as warned:
            stop(f"Saved and stopped after {warned.args[0].name}", _EXIT_CODES[warned.args[0]])
        return
    with clean_up:
        store = os.path.join(clean_up.enter_context(tempfile.TemporaryDirectory(prefix="cccaption-")), "store")
        ranks.extend(_start_rank(each, processes, store) for each in range(processes))
        while (statuses := [process.poll() for process in ranks]) != [0] * processes:
            for each, status in enumerate(statuses):
                if status == WARNED:
                    stop("Saved and stopped after SIGUSR1", WARNED)
                if status in (_EXIT_CODES[signal.SIGTERM], -signal.SIGTERM):
                    stop("Stopped by SIGTERM", _EXIT_CODES[signal.SIGTERM])
                if status:  # a rank that exits by itself has said why
                    stop(f"Rank {each} was killed by {signal.Signals(-status).name}" if status < 0 else "", 1)
            if _warnings:
                Path(f"{store}.warned").touch()
            time.sleep(0.1)
    ranks.clear()  # a signal is now for this process


def is_first_process() -> bool:
    """True in one process of a job: the one that the user started, or another launcher's rank 0."""
    return RENDEZVOUS not in os.environ and os.environ.get("RANK", "0") == "0"


def threads_per_rank(processes: int) -> int:
    """Beside a GPU, idle threads spin and starve the one that feeds it."""
    return 1 if torch.cuda.is_available() else max(1, torch.get_num_threads() // processes)


def _start_rank(rank: int, processes: int, store: str) -> subprocess.Popen[bytes]:
    defaults = {"OMP_NUM_THREADS": str(threads_per_rank(processes))}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    environment = defaults | dict(os.environ) | {RENDEZVOUS: store} | {key: str(value) for key, value in place.items()}
    # In a session of its own, a rank doesn't get the terminal's Ctrl-C. The launcher ends it.
    command = [sys.executable, *sys.orig_argv[1:]]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _work_as_rank(work: Callable[[], None], rank: int) -> None:
    if RENDEZVOUS in os.environ:
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        work()
    except Exception as error:
        has_work_to_save.clear()
        if rank:  # if an earlier rank has failed too, it says so first and the launcher ends this one
            time.sleep(3 + min(rank, 8))
        _exit(f"error: {error}" if isinstance(error, UserError) else traceback.format_exc(), 1)


def _exit_with_launcher() -> None:
    """The launcher holds the other end of standard input, which closes however it dies."""
    os.read(0, 1)
    shutil.rmtree(os.path.dirname(os.environ[RENDEZVOUS]), ignore_errors=True)  # a killed launcher couldn't
    os._exit(1)


def _exit(message: str, status: int) -> NoReturn:
    """Leave without Python's clean-up, which can wait for ranks that will never answer. All writes are atomic."""
    if message:
        os.write(2, f"{message}\n".encode(errors="backslashreplace"))
    os._exit(status)
