"""Sentence embeddings, through sentence-transformers."""

import os
from collections.abc import Callable
from unittest import mock

import numpy as np

from runtime.chat.store import Store
from runtime.errors import UserError, import_extra

Embed = Callable[[list[str]], np.ndarray]  # to rows of unit length


def load_embedder(name: str, device: str | None = None) -> Embed:
    """A sentence-transformers model that embeds each phrase once."""
    import_extra("transformers").utils.logging.disable_progress_bar()
    loader = import_extra("sentence_transformers").SentenceTransformer
    try:
        # It would unpickle the .bin of a layer after the transformer, and look a folder's name up on the hub.
        with mock.patch("torch.load", side_effect=ValueError("Its weights must be safetensors.")):
            model = loader(
                name, device=device, local_files_only=os.path.isdir(name), model_kwargs={"use_safetensors": True}
            )
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: can't load this embedder; check its name or folder. {error}") from error
    known = Store()

    def embed(phrases: list[str]) -> np.ndarray:
        rows = {phrase: known.get(phrase) for phrase in phrases}
        if new := sorted(phrase for phrase, row in rows.items() if not row):
            encoded = model.encode(new, normalize_embeddings=True, show_progress_bar=False)
            for phrase, row in zip(new, encoded, strict=True):
                rows[phrase] = row.dtype.char.encode() + row.tobytes()  # its type, in one letter, and its numbers
                known.put(phrase, rows[phrase])
        return np.array([np.frombuffer(rows[phrase][1:], chr(rows[phrase][0])) for phrase in phrases])

    return embed
