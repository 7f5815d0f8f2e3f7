"""What makes a model the same model: for a folder, its content, whatever its path and its files' times."""

import contextlib
import hashlib
import os
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from tqdm import tqdm

from runtime.errors import UserError
from runtime.files import file_digest, read_json, user_cache

DIGEST = "_digest"  # in a record of settings, a model in a folder has its identity under its key and this

_WEIGHTS = ("*.safetensors", "*.safetensors.index.json")
_CONFIGURATION = ("*config.json", "config_sentence_transformers.json", "modules.json", "chat_template.*")
_TOKENIZER = ("tokenizer.*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json")
_EMBEDDER_LAYERS = ("[0-9]_*/config.json", "[0-9]_*/*.safetensors")
_LARGE_BYTES = 2**26  # a smaller file is hashed every time


def model_identity(name: str) -> str:
    """A hub name or NAME@URL as it is. For a folder, a digest of every byte of the files that define the model."""
    folder = Path(name)
    patterns = (*_WEIGHTS, *_CONFIGURATION, *_TOKENIZER, *_EMBEDDER_LAYERS) if name and os.path.isdir(name) else ()
    files = sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})
    if not files:
        return name
    digest = hashlib.sha256()
    if run := checkpoint_run(name):  # its trained weights over its base, whatever the optimizer's state
        files, base, record = [folder / "weights.safetensors"], run["settings"]["policy"], run["experiment"]
        digest.update(f"{record.get('models', {}).get('policy', base)} {record.get('commits', {}).get(base)}".encode())
    elif (base := adapter_chain(name)[0]) != name:
        digest.update(model_identity(base).encode())
    with ThreadPool(8) as pool:  # its threads don't hold up Ctrl-C
        hashes = tqdm(pool.imap(_file_hash, files), f"Hashing {name}", len(files), leave=False, delay=2)
        for file_hash, path in zip(hashes, files, strict=True):
            digest.update(f"{file_hash} {path.relative_to(folder).as_posix()}\n".encode())
    return f"sha256:{digest.hexdigest()[:32]}"


def checkpoint_run(name: str) -> dict[str, Any]:
    """If the model `name` is a checkpoint, the config.json of its run, and otherwise nothing."""
    if not (name and all(os.path.isfile(os.path.join(name, each)) for each in ("state.json", "weights.safetensors"))):
        return {}
    path = Path(name).resolve().parent.parent / "config.json"
    config = read_json(path) if path.is_file() else None
    if not (isinstance(config, dict) and config.keys() >= {"settings", "experiment"}):
        raise UserError(f"{name}: a checkpoint holds only the trained weights, so it needs its run's {path}")
    return config


def adapter_chain(name: str, revision: str | None = None) -> tuple[str, str | None, list[str]]:
    """The whole model under `name`, its commit on the hub, and the folders of the adapters on it, the lowest first."""
    adapters: list[str] = []
    while os.path.isfile(path := Path(name, "adapter_config.json")) and name not in adapters:
        adapters.insert(0, name)
        if not os.path.isfile(Path(name, "config.json")):  # with one, the folder holds its own base
            config = read_json(path)
            if not (base := config.get("base_model_name_or_path")):
                raise UserError(f"{path}: give the adapter's base model as base_model_name_or_path")
            # A relative path starts where the adapter was trained, which may be a folder above it.
            places = [base, *(str(folder / base) for folder in Path(name).resolve().parents)]
            name, revision = next(filter(os.path.isdir, places), base), config.get("revision")
    return name, revision, adapters


def with_digests(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, and the identity of each one that names a model's folder."""
    record = dict(settings)
    for key, value in settings.items():
        if isinstance(value, str) and (identity := model_identity(value)) != value:
            record[key + DIGEST] = identity
    return record


def aligned(record: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """`record`, with each model that `other` has too written as it is there, so that only real differences are left."""
    record = dict(record)
    for key, theirs in other.items():
        ours, digest = record.get(key), key + DIGEST
        if key.endswith(DIGEST) or not (isinstance(ours, str) and isinstance(theirs, str)):
            continue
        if digest in record and digest in other:
            same = record[digest] == other[digest]
        elif Path(ours) == Path(theirs):  # an older record has only the name
            same = True
        else:
            same = (record.get(digest) or model_identity(ours)) == (other.get(digest) or model_identity(theirs))
        if same:
            record.pop(digest, None)
            record |= {name: other[name] for name in (key, digest) if name in other}
    return record


def _file_hash(path: Path) -> str:
    """A large file is read once. Its hash is then kept in the user's cache, until anything writes to the file."""
    try:
        status = path.stat()
        # Unlike the modification time, the change time can't be set back, as `cp -p` and rsync do.
        state = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        kept = user_cache() / "hashes" / state
        with contextlib.suppress(OSError):
            if len(known := kept.read_text()) == 64:
                return known
        file_hash = file_digest(path)
    except OSError as error:
        raise UserError(f"{path}: can't read this file of the model: {error.strerror}") from error
    if status.st_size >= _LARGE_BYTES:
        with contextlib.suppress(OSError):  # without a cache, the next start is only slower
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(file_hash)
    return file_hash
