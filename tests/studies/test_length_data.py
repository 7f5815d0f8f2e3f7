"""The caption-length study's matched data, from files in the published shapes."""

import json
import shutil

import pytest

from runtime.errors import UserError
from studies.length.corpus import load_corpus
from studies.length.photos import match_published
from tests.evaluation import write
from tests.published import conversation, write_published


@pytest.fixture
def files(tmp_path):
    return write_published(tmp_path)


def test_only_images_with_all_three_captions_are_kept_and_synthetic_ones_are_cut(files):
    corpus = match_published(*files.values(), 9)
    assert [path.name for path in corpus.images] == [f"00000000000{i}.jpg" for i in (1, 2, 3)]
    assert [text[-2] for own in corpus.captions.values() for text in own[:2]] == ["1", "2", "1", "2", "s", "s"]
    assert corpus.captions["synthetic"][0] == "Dr. Lee has 1.5 dogs. It barks. It runs."
    assert corpus.left_out == {
        "rows of Localized Narratives that aren't about COCO": 1,
        "blank captions of Localized Narratives": 1,
        "rows of ShareGPT4V that aren't about COCO": 1,
        "COCO images that a source lacks": 2,
        "Visual Genome images in COCO's training set": 2,
    }


def test_captions_of_images_that_coco_lacks_are_counted(files, tmp_path):
    files["sharegpt4v"].append(write(tmp_path / "more.json", [conversation(77, "A.")]))
    assert match_published(*files.values(), 9).left_out["images of ShareGPT4V that --data lacks"] == 1


def test_the_test_set_has_no_training_image_and_takes_cocos_others_first(files):
    """Genome's 1 and 2 are COCO's 3, which is matched, and 5, which isn't. Its 3 isn't COCO's 3."""
    assert {each.name for each in match_published(*files.values(), 9).test} == {"3.jpg", "4.jpg", "5.jpg"}
    assert {each.name for each in match_published(*files.values(), 2).test} == {"4.jpg", "5.jpg"}


def test_a_saved_corpus_is_read_back_whole_or_refused(files, tmp_path):
    corpus = match_published(*files.values(), 9)
    corpus.save(tmp_path / "run" / "data")
    again = load_corpus(tmp_path / "run" / "data")
    assert ([path.resolve() for path in again.images], again.captions) == (corpus.images, corpus.captions)
    assert [(e.graph, e.descriptions) for e in again.test] == [(e.graph, e.descriptions) for e in corpus.test]
    write(tmp_path / "run" / "data" / "train.jsonl", "")
    with pytest.raises(UserError, match="damaged"):
        load_corpus(tmp_path / "run" / "data")


def test_files_as_windows_saves_them_give_the_same_captions(files):
    expected = match_published(*files.values(), 9).captions
    for path in (*files["narratives"], *files["sharegpt4v"]):
        path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert match_published(*files.values(), 9).captions == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("narratives", [{"image_id": "1", "caption": "A."}, {"image_id": "2"}], r"bad:2: the caption is missing"),
        ("narratives", [{"image_id": "77", "caption": "A."}], "0 a long one"),
        ("sharegpt4v", "", "bad: no rows"),
        ("sharegpt4v", [{"image": "coco/train2017/1.jpg"}], r"bad:1: 'conversations' is missing; docs/length\.md"),
        ("sharegpt4v", json.dumps([conversation(1, "A.", "B.")], indent=1), r"bad:row 1: it has 2 turns"),
        ("genome", [{"image_id": 1, "objects": []}], r"needs image_data\.json"),
        ("genome", [{"image_id": 1, "coco_id": None}], "both regions and a scene graph"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(files, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        match_published(*(files | {name: [write(tmp_path / "bad", content)]}).values(), 9)


def test_a_missing_picture_is_found_before_training(files, tmp_path):
    shutil.rmtree(tmp_path / "genome" / "VG_100K")
    with pytest.raises(UserError, match=r"4\.jpg doesn't exist; put VG_100K/"):
        match_published(*files.values(), 9)
