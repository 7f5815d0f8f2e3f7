"""Random streams named by what they are for, so that no draw depends on a rank or on an earlier draw."""

import hashlib

import numpy as np


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed. Keys that differ at all give unrelated seeds."""
    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def random_stream(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))
