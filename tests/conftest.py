import os
import shutil
import sys

# Before anything imports vLLM or the hub's client: tests stay on this machine.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    MASTER_ADDR="127.0.0.1",
    HF_HUB_OFFLINE="1",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
)
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of a tiny random model, for each family and for three kinds that have none."""
    from studies.random_models import save_random_model
    from tests.other_models import OTHERS, save_family_model, save_other_model

    root = tmp_path_factory.mktemp("models")
    # At the usual 0.02, so small a model barely depends on its input, and a wrong mask or position would pass.
    known = {"qwen3_vl": save_random_model(root / "qwen3_vl", text={"initializer_range": 0.1})}
    known |= {family: save_family_model(root / family, family) for family in ("qwen2_5_vl", "idefics3", "llama")}
    return known | {kind: save_other_model(root / kind, kind) for kind in OTHERS}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A training file of five pictures of mixed sizes, with three queries each."""
    from tests.helpers import write_data

    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    """A validation file of three other pictures."""
    from tests.helpers import write_data

    return write_data(tmp_path_factory.mktemp("held-out"), [(48, 64), (64, 48), (40, 40)], seed=100)


@pytest.fixture(scope="session", autouse=True)
def no_user_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_shared_sampler_start(no_user_cache):
    shutil.rmtree(os.path.join(os.environ["XDG_CACHE_HOME"], "cccaption", "sampler-starts"), ignore_errors=True)


@pytest.fixture(autouse=True)
def no_kept_features():
    if features := sys.modules.get("runtime.engine.features"):
        features._kept.clear()


@pytest.fixture
def settings(models, data, tmp_path):
    from tests.helpers import tiny_settings

    return tiny_settings(models, data, tmp_path / "run")


@pytest.fixture(scope="session")
def cluster():
    from runtime.cluster import Cluster

    return Cluster()


@pytest.fixture(autouse=True)
def no_training_report(request, monkeypatch):
    """Drawing one takes longer than a tiny run does, so only a test with the `report` mark gets it."""
    if not request.node.get_closest_marker("report"):
        monkeypatch.setattr("runtime.run.folder.write_training_report", lambda *_: None)
