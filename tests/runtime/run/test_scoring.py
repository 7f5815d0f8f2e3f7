"""The forms in which another trainer hands images and queries to `grpo.load_reward`."""

import json

import numpy as np
import pytest
from PIL import Image

from runtime.data.queries import Query
from runtime.errors import UserError
from runtime.run.scoring import load_captioned_images

QUERY = {"question": "Colour?", "options": ["red", "blue"], "answer": "A"}
PARSED = Query("Colour?", ("red", "blue"), 0)
RED = Image.new("RGB", (48, 48), "red")


def load(images, queries, needs_queries=True):
    return [item for item, _ in load_captioned_images(images, ["A cup."] * len(images), queries, 4096, needs_queries)]


def test_every_form_of_an_image(tmp_path):
    RED.save(path := tmp_path / "red.png")
    embedded = {"bytes": path.read_bytes(), "path": None}
    forms = [RED, [RED], path, [str(path)], embedded, np.array([embedded]), {"path": str(path)}, np.asarray(RED)]
    assert [item.picture.image.tobytes() for item in load(forms, [[QUERY]] * 8)] == [RED.tobytes()] * 8
    for bad in (None, [RED, RED], b"text"):
        with pytest.raises(UserError, match=r"images\[1\]: "):
            load([RED, bad], [[QUERY]] * 2)


def test_every_form_of_queries():
    from_pandas = np.array([QUERY | {"options": np.array(["red", "blue"])}])
    columns = {name: np.array([value], dtype=object) for name, value in QUERY.items()}
    forms = [[QUERY], (PARSED,), json.dumps([QUERY]), from_pandas, columns]
    assert [item.example.queries for item in load([RED] * 5, forms)] == [(PARSED,)] * 5


@pytest.mark.parametrize("queries", [None, [], "", "[]", np.array([]), float("nan"), json.dumps([QUERY])[:-9]], ids=str)
def test_queries_that_cannot_be_read_name_their_row(queries):
    with pytest.raises(UserError, match=r"queries\[1\]: "):
        load([RED, RED], [[QUERY], queries])


def test_correctness_alone_needs_no_queries():
    assert load([RED], [None], needs_queries=False)[0].example.queries == ()
