"""What Hugging Face's libraries may send and load."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from runtime.chat.embeddings import load_embedder
from runtime.engine.models import ModelSpec
from runtime.errors import UserError
from tests.helpers import fresh_environment

SWITCHES = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "value", "expected"),
    [
        ("runtime, huggingface_hub.constants", None, "True 1 1"),
        ("huggingface_hub.constants, runtime", None, "True 1 1"),
        ("huggingface_hub.constants, runtime", "", "True 1 1"),
        ("huggingface_hub.constants, runtime", "0", "False 0 0"),
    ],
)
def test_telemetry_and_the_converter_are_off_unless_turned_on(imports, value, expected):
    unset = (*SWITCHES, "DISABLE_TELEMETRY", "DO_NOT_TRACK")
    environment = {name: each for name, each in fresh_environment().items() if name not in unset}
    environment |= {} if value is None else dict.fromkeys(SWITCHES, value)
    code = (
        f"import os, {imports}; print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, *map(os.getenv, {SWITCHES}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == expected


def pickle_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder / "elsewhere")


def test_a_hub_model_without_safetensors_is_refused_and_never_sent_to_the_converter(models, tmp_path, monkeypatch):
    commit, cached = "0" * 40, tmp_path / "models--someone--model"
    pickle_weights(shutil.copytree(models["llama"], cached / "snapshots" / commit))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)  # to the converter's switch alone
    converted = []
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda name, **_: converted.append(name) or (None, "main", False)
    )

    def load_both():
        for load in (lambda name: ModelSpec(name).load(torch.float32), load_embedder):
            with pytest.raises(UserError, match="safetensors"):
                load("someone/model")

    load_both()
    assert converted == []
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    load_both()
    assert converted == ["someone/model"] * 2


def test_an_embedders_folder_isnt_looked_up_on_the_hub_and_none_of_its_layers_is_unpickled(
    models, tmp_path, monkeypatch
):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    model = SentenceTransformer(models["llama"], local_files_only=True)
    model.append(Dense(ModelSpec(models["llama"]).config.hidden_size, 4))
    model.save(str(tmp_path), create_model_card=False)
    looked_up = []
    monkeypatch.setattr("sentence_transformers.base.model_card.get_model_info", looked_up.append)
    assert load_embedder(str(tmp_path))(["a cat"]).shape == (1, 4) and looked_up == []
    pickle_weights(tmp_path / "2_Dense")
    with pytest.raises(UserError, match="must be safetensors"):
        load_embedder(str(tmp_path))
