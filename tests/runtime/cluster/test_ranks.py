"""Several ranks, launchers, signals and kills, with real processes."""

import os
import re
import shutil
import signal
import socket
import time
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import grpo
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.run.checkpoints import list_checkpoints
from tests.helpers import final_weights, finish, flags, same_weights, start, tiny_settings

pytestmark = pytest.mark.slow

# Dies by SIGKILL in the middle of writing the checkpoint of step 2.
KILLED_IN_A_SAVE = """
import os, signal, grpo, runtime.run.checkpoints as checkpoints
save = checkpoints.save_file
def save_and_die(tensors, path):
    save(tensors, path)
    if "000002" in path.parent.name and path.stem == "exp_avg":
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
checkpoints.save_file = save_and_die
grpo.main()
"""


def logs(s):
    names = "metrics", "rollouts", "validation"
    return [line | {"seconds": 0} for name in names for line in read_lines(s.out / f"{name}.jsonl")]


def wait_for_step(process, s, step):
    deadline = time.monotonic() + 600
    while len(read_lines(s.out / "metrics.jsonl")) < step:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def undisturbed(models, data, held_out, tmp_path_factory):
    """Two ranks. An epoch is a step of four images and then a step of one, which leaves a rank idle."""
    s = tiny_settings(models, data, tmp_path_factory.mktemp("two") / "run", steps=8, processes=2, save_every=1)
    s = replace(s, val_data=held_out, val_every=4)
    finish(start("grpo.py", *flags(s)))
    return s


def test_two_ranks_sample_and_learn_what_one_does(undisturbed, tmp_path):
    grpo.train(alone := replace(undisturbed, out=tmp_path, steps=2))
    for one, two in zip(*(read_lines(s.out / "metrics.jsonl")[:2] for s in (alone, undisturbed)), strict=True):
        assert two | {"seconds": 0} == pytest.approx(one | {"seconds": 0}, rel=1e-2, abs=1e-4)


def test_kills_lose_nothing_and_leave_no_temporary_folder(undisturbed, tmp_path, monkeypatch):
    s = replace(undisturbed, out=tmp_path / "run")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = finish(start("-c", KILLED_IN_A_SAVE, *flags(s)), status=1)
    assert "Rank 0 was killed by SIGKILL" in output and "resumes from" in output and "step-000001." in output

    wait_for_step(process := start("grpo.py", *flags(s)), s, 3)
    ranks = psutil.Process(process.pid).children()
    assert len(list(tmp_path.glob("cccaption-*"))) == 1
    process.kill()
    finish(process, status=-signal.SIGKILL)
    assert len(ranks) == 2 and not (s.out / "final").exists()

    finish(start("grpo.py", *flags(s)))
    assert logs(s) == logs(undisturbed)
    assert same_weights(final_weights(s.out), final_weights(undisturbed.out))
    assert not list(s.out.rglob("*.partial")) and not list(tmp_path.glob("cccaption-*"))


@pytest.mark.parametrize(
    ("number", "whom", "status"),
    [
        (signal.SIGUSR1, "the launcher", 75),
        (signal.SIGUSR1, "one rank", 75),
        (signal.SIGTERM, "the launcher", 143),
    ],
)
def test_on_a_schedulers_signal_all_ranks_finish_the_step_save_and_exit(undisturbed, tmp_path, number, whom, status):
    s = replace(undisturbed, out=tmp_path, save_every=1000, steps=1000, val_data=None)
    wait_for_step(process := start("grpo.py", *flags(s)), s, 1)
    launcher = psutil.Process(process.pid)
    (launcher if whom == "the launcher" else launcher.children()[-1]).send_signal(number)
    output = finish(process, status=status)
    (checkpoint,), steps = list_checkpoints(s.out), len(read_lines(s.out / "metrics.jsonl"))
    assert checkpoint.name == f"step-{steps:06}"
    assert output.count(f"{number.name}. The same command resumes from {checkpoint}") == 1 and "Traceback" not in output


def test_a_nan_on_one_rank_stops_all_with_one_message(undisturbed, tmp_path):
    code = """
import os, grpo, rewards
rewards.EXTRA_TERMS["patchy"] = lambda caption: float("nan") if os.environ["RANK"] == "1" else 0.0
grpo.main()
"""
    s = replace(undisturbed, out=tmp_path, val_data=None, sampler_start="uniform")
    output = finish(start("-c", code, *flags(s)), status=1)
    assert output.count("error: ") == output.count("term 'patchy' gave nan") == 1 and "Traceback" not in output
    assert not list_checkpoints(s.out)


def test_a_folder_in_use_is_refused_and_ctrl_c_names_the_checkpoint(settings):
    s = replace(settings, steps=10_000, save_every=1)
    process = start("grpo.py", *flags(s))
    try:
        wait_for_step(process, s, 2)
        with pytest.raises(UserError, match="in use by another run"):
            grpo.train(s)
    finally:
        process.send_signal(signal.SIGINT)
    output = finish(process, status=128 + signal.SIGINT)
    assert f"resumes from {list_checkpoints(s.out)[-1]}." in output and "Traceback" not in output


def test_a_checkpoint_loads_on_another_number_of_ranks(undisturbed, tmp_path):
    """Two ranks to one, and one to two: each repeats a step that was taken on the other number."""
    shutil.copytree(undisturbed.out, out := tmp_path / "run")
    shutil.rmtree(out / "checkpoints" / "step-000008")
    s = replace(undisturbed, out=out, processes=None, steps=9)
    grpo.train(s)

    def moments(s, step):
        return load_file(s.out / "checkpoints" / f"step-{step:06}" / "exp_avg.safetensors")

    assert_close(moments(s, 8), moments(undisturbed, 8), atol=1e-4, rtol=1e-3)
    expected, line = {name: each.clone() for name, each in moments(s, 9).items()}, read_lines(out / "metrics.jsonl")[-1]
    shutil.rmtree(out / "checkpoints" / "step-000009")
    finish(start("grpo.py", *flags(replace(s, processes=2))))
    assert_close(moments(s, 9), expected, atol=1e-4, rtol=1e-3)
    again = read_lines(out / "metrics.jsonl")[-1]
    assert again["reward"] == pytest.approx(line["reward"], abs=1e-5) and again["logprob_gap"] < 1e-4


def test_torchrun_and_accelerate_launch_form_one_job_as_two_machines(undisturbed, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    s = replace(undisturbed, out=tmp_path, processes=None, steps=2)
    torchrun = f"--nnodes 2 --node-rank 0 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    accelerate = "--multi_gpu --num_machines 2 --machine_rank 1 --num_processes 2 --same_network"
    accelerate += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    first = start("-m", "torch.distributed.run", *torchrun.split(), "grpo.py", *flags(s))
    second = start("-m", "accelerate.commands.launch", *accelerate.split(), "grpo.py", *flags(s))
    try:
        finish(second)
        finish(first)
    finally:
        first.terminate()
    assert logs(s)[:2] == logs(undisturbed)[:2]


@pytest.mark.vllm
def test_two_ranks_with_three_vllm_engines_each_train_and_resume(settings):
    s = replace(settings, engine="vllm", processes=2, lr=1e-2, temperature=0.6, steps=2)
    finish(start("grpo.py", *flags(s)))
    process = start("grpo.py", *flags(replace(s, steps=10_000)))
    try:
        wait_for_step(process, s, 4)
        os.kill(psutil.Process(process.pid).children()[-1].pid, signal.SIGKILL)
        assert "was killed by SIGKILL" in finish(process, status=1)
    finally:
        process.kill()
    lines = read_lines(s.out / "metrics.jsonl")
    assert [line["step"] for line in lines[:4]] == [1, 2, 3, 4]
    # The policy has moved far, and the engines have followed it: after each step, and after the resume.
    assert lines[2]["kl"] > 0.05 and max(line["logprob_gap"] for line in lines) < 1e-3

    from runtime.cluster import Cluster
    from runtime.engine.models import ModelSpec, Prompt
    from runtime.engine.vllm_engine import VllmEngine
    from tests.helpers import noise, plain_logprobs

    Cluster()
    spec = ModelSpec(str(s.out / "final"), s.max_pixels)
    ((sample,),) = VllmEngine(spec, 512, torch.float32).generate([Prompt("Hi", noise(0))], [0], 1, 4)
    wanted = plain_logprobs(spec, spec.load(torch.float32), noise(0), "Hi", sample.tokens)
    assert sample.logprobs == pytest.approx(wanted.tolist(), abs=2e-3)


def test_a_rank_that_never_answers_ends_the_job_at_the_timeout():
    code = """
import time
from runtime.cluster.ranks import Cluster
from runtime.cluster.launch import launch
def work():
    cluster = Cluster(timeout_minutes=0.2)
    time.sleep(3600 * cluster.rank)
    cluster.gather([0])
launch(work, 2, str)
"""
    assert re.search("(?i)timed out|wait timeout", finish(start("-c", code), status=1))


def test_a_rank_exits_cleanly_though_its_last_message_is_still_to_be_freed():
    """Gloo's thread needs Python's lock to free it, and this rank holds the lock until it shuts down."""
    code = """
import atexit, datetime, sys, numpy, torch
from runtime.cluster.launch import launch
from runtime.cluster.ranks import _join
def send():
    sys.setswitchinterval(60)
    total = numpy.ones(1)
    torch.distributed.all_reduce(torch.from_numpy(total), async_op=True)
    while total[0] != 2:
        pass
def work():
    atexit._clear()
    _join("gloo", datetime.timedelta(minutes=1))
    atexit.register(send)
launch(work, 2, str)
"""
    assert "terminate called" not in finish(start("-c", code))
