"""CHAIR, CAPTURE and HalFscore, with values worked by hand."""

import numpy as np
import pytest

from metrics import capture as capture_module
from metrics.benchmarks.references import SceneGraph
from metrics.capture import capture, capture_scores, is_rich, match, match_graphs
from metrics.chair import _PHRASES, chair, mentions
from metrics.halfscore import entries, errors, halfscore
from metrics.scene_graphs import graph_from_factual, normalise
from metrics.wordnet import WordNet
from runtime.chat.asks import Reply
from runtime.errors import UserError
from tests.evaluation import Scripted, case, overall, write_wordnet


@pytest.fixture(scope="module")
def wordnet(tmp_path_factory):
    return WordNet(write_wordnet(tmp_path_factory.mktemp("wordnet")))


def graph(objects=(), attributes=(), relations=()):
    return SceneGraph(frozenset(objects), frozenset(attributes), frozenset(relations))


def embed(phrases):
    """cos(cat, dog) = 0.6 and cos(cat, fox) = 0.8. Any other two phrases are orthogonal."""
    known = {"cat": [1, 0], "dog": [0.6, 0.8], "fox": [0.8, 0.6]}
    others = embed.__dict__.setdefault("others", {})
    rows = np.zeros((len(phrases), 64))
    for row, phrase in zip(rows, phrases, strict=True):
        if phrase in known:
            row[:2] = known[phrase]
        else:
            row[2 + others.setdefault(phrase, len(others))] = 1
    return rows


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("A hot dog and two dogs", ["hot dog", "dog"]),
        ("It is hot. Dog days.", ["dog"]),
        ("Teddy bears, buses, knives, mice and puppies", ["teddy bear", "bus", "knife", "mouse", "dog"]),
        ("Women and children by a baby elephant", ["person", "person", "elephant"]),
        ("A man's sofa", ["person", "couch"]),
        ("A carpet at the bus stop", []),
        ("An orange cat, an orange and white van", ["cat", "car"]),
        ("An orange on a plate, oranges, an orange and a pear, and an orange", ["orange"] * 4),
        ("The walls are orange.", []),
        ("a toilet bowl", ["toilet"]),
        ("An adult dog, a baby teddy bear, a passenger jet and an adult", ["dog", "teddy bear", "airplane", "person"]),
        ("Individual slices, a baby blue wall, the passenger side, a remote area", []),
        ("An individual holds a remote", ["person", "remote"]),
        ("The bus stops at the corner", ["bus"]),
        ("Tie-dyed socks, a man-made lake, a two-car garage, a teddy bear-shaped cake", ["cake"]),
        (
            "A hot-dog, a double-decker, a mini-fridge and a dog - a pug",
            ["hot dog", "bus", "refrigerator", "dog", "dog"],
        ),
        ("A place for somebody, or someone's coat", []),
        ("A carrot cake, a computer mouse, a dog bed and a pizza box", ["cake", "mouse"]),
        ("A telephone on two desks, by a telephone pole", ["cell phone", "dining table"]),
    ],
)
def test_mentions(text, classes):
    assert [name for _, name in mentions(text)] == classes


def test_every_coco_class_names_itself():
    classes = set(_PHRASES.values()) - {None}
    assert len(classes) == 80
    assert all(mentions(f"the {name}") == [(name, name)] for name in classes)


def test_chair():
    cases = [
        case("A dog and a cat. The cat sleeps.", "1", objects={"dog", "bed"}),
        case("A man on a bike.", "2", objects={"person"}, descriptions=["a cyclist, a bicycle and a bus"]),
        case("", "3", objects={"kite"}),
    ]
    items = chair(cases)
    result = overall(items, "chair")
    assert (result["chair_i"], result["chair_s"], result["recall"]) == (2 / 5, 1 / 3, 3 / 6)
    assert (items[0].doubted, items[0].missed) == (["cat", "cat"], ["bed"])


@pytest.mark.parametrize(("label", "doubted"), [("toaster", []), ("oven", []), ("sink", ["toaster oven"])])
def test_a_thing_between_classes_names_the_one_that_is_labelled(label, doubted):
    (item,) = chair([case("An old toaster oven.", objects={label})])
    assert (item.doubted, item.ratios["recall"]) == (doubted, (0 if doubted else 1, 1))


def slots(*words):
    return [(word,) for word in words]


def test_exact_then_synonym_then_soft(wordnet):
    result = match(slots("tree", "auto", "cat"), slots("tree", "car", "dog", "fox"), wordnet.synonyms, embed)
    assert (result.precision, result.recall) == pytest.approx(((2 + 0.8) / 3, (2 + 0.6 + 0.8) / 4))


def test_hard_matches_are_one_to_one_and_a_substring_is_no_synonym(wordnet):
    assert match(slots("car", "auto"), slots("car"), wordnet.synonyms, embed).precision == 0.5
    assert match(slots("car"), slots("carpet"), wordnet.synonyms, embed).f1 == 0


def test_a_negative_cosine_counts_as_nothing(wordnet):
    result = match(slots("up"), slots("down"), wordnet.synonyms, lambda each: np.array([[1 if "up" in each else -1]]))
    assert (result.precision, result.recall) == (0, 0)


def test_synonyms_get_the_largest_matching_in_any_order():
    synonyms = {"a": {1, 2}, "b": {1}, "x": {1}, "y": {2}}.get  # greedily, a would take x and leave b nothing
    assert {
        match(slots(*ours), slots(*theirs), synonyms, embed).f1 for ours in ("ab", "ba") for theirs in ("xy", "yx")
    } == {1}


def test_capture_weights(wordnet):
    ours = graph(["auto", "man"], [("auto", "large"), ("man", "large")], [("man", "in", "auto"), ("man", "on", "auto")])
    theirs = graph(["car", "man", "tree", "sofa"], [("tree", "big")], [("man", "in", "car")])
    scores = capture_scores(match_graphs(ours, theirs, wordnet.synonyms, embed))
    assert [scores[f"{kind}_precision"] for kind in ("objects", "attributes", "relations")] == [1, 0.5, 0.5]
    assert scores["coverage"] == pytest.approx(2.5 / 3)
    scores = capture_scores(match_graphs(graph(["car", "man"], [("man", "big")]), theirs, wordnet.synonyms, embed))
    assert scores["capture"] == pytest.approx((5 * 2 / 3 + 5 * 1 + 2 * 0) / 12)


def test_factual_output_is_read_and_normalised(wordnet):
    parsed = graph_from_factual(
        "( Men , is , 2 ) , ( men , is , Tall ) , ( men , is sitting on , the cars ) , "
        "( background ) , ( dog ) , ( cut ,"
    )
    expected = graph(["man", "car"], [("man", "tall")], [("man", "sit on", "car")])
    assert normalise(parsed, wordnet, "Two tall men sit on cars in the background") == expected
    assert normalise(parsed, wordnet).objects == {"man", "car", "dog"}
    assert graph_from_factual("no graph") is None


def test_the_filter_on_scene_graphs():
    ten, attribute, relation = "abcdefghij", [("a", "red")], [("a", "on", "b")]
    graphs = [graph(ten, attribute, relation), graph(ten[1:], attribute, relation), graph(ten, attribute)]
    graphs.append(graph(ten, [], relation))
    assert list(map(is_rich, graphs)) == [True, False, False, False]


def test_capture_averages_references_and_counts_what_is_not_parsed(wordnet, monkeypatch):
    monkeypatch.setattr(capture_module, "load_embedder", lambda name: embed)
    parser = Scripted(lambda ask: "nonsense" if "?" in ask.text else f"( {ask.text.split()[-1]} )")
    cases = [case("A car", "1", descriptions=["An auto", "A tree"]), case("What?", "2", graph=graph(["car"]))]
    result = overall(capture(cases, parser, "parser", True, wordnet, ""), "capture")
    assert (result["objects_f1"], result["counts"]["capture"], result["unparsed"]) == (0.5, 1, 1)


@pytest.mark.parametrize("failure", [Reply("nonsense"), Reply("( dog ) , ( tr", truncated=True)])
def test_an_unparsed_sentence_is_no_omission(wordnet, monkeypatch, failure):
    monkeypatch.setattr(capture_module, "load_embedder", lambda name: embed)
    parser = Scripted(lambda ask: failure if "tree" in ask.text else "( car )")
    cases = [case("There is a car. There is a tree.", graph=graph(["car", "tree"]))]
    result = overall(capture(cases, parser, "parser", True, wordnet, ""), "capture")
    assert (result["capture"], result["objects_recall"], result["unparsed"]) == (None, None, 1)


def test_a_kind_that_a_caption_lacks_is_no_mistake(wordnet, monkeypatch):
    monkeypatch.setattr(capture_module, "load_embedder", lambda name: embed)
    parser = Scripted(lambda ask: "( man , is , big ) , ( man , on , car )" if "man" in ask.text else "( car )")
    truth = graph(["man", "car"], [("man", "big")], [("man", "wear", "sofa")])
    cases = [case("A car", "1", graph=truth), case("A big man on a car", "2", graph=truth)]
    result = overall(capture(cases, parser, "parser", True, wordnet, ""), "capture")
    assert [result[f"{kind}_precision"] for kind in ("objects", "attributes", "relations")] == [1, 1, 0]
    assert (result["correctness"], result["counts"]["attributes_precision"]) == (2 / 3, 1)
    assert result["capture"] == pytest.approx((5 * 2 / 3 + 10) / 12 / 2)


def test_a_folder_without_wordnet(tmp_path):
    with pytest.raises(UserError, match=r"index\.noun"):
        WordNet(tmp_path)


def test_an_absent_object_costs_one_entry():
    claims = entries(
        graph(["cat", "mat", "sun"], [("cat", "black"), ("cat", "fat"), ("mat", "red")], [("cat", "on", "mat")])
    )
    assert [entry.text for entry in claims] == ["sun", "black cat", "fat cat", "red mat", "cat on mat"]
    assert [entry.text for entry in errors(claims, ["cat"], [3, 4, 5])] == ["black cat", "red mat"]


def test_halfscore_is_pooled():
    def script(ask):
        if "Claims:" in ask.text:
            return {
                "absent_objects": ["ghost"] * ("Objects: cat, ghost" in ask.text),
                "unsupported": [3] * ("3. " in ask.text),
            }
        words = ask.text.rpartition("Text: ")[2].split()[:-1]
        return (
            "broken"
            if "?" in words
            else {"objects": [{"name": word, "attributes": []} for word in words], "relations": []}
        )

    cases = [
        case("cat ghost", "1", descriptions=["cat", "mat rug 1.5"]),  # 1 of 2 right; 3 of 4 found
        case("dog", "2", descriptions=["dog pup"]),  # 1 of 1; 2 of 2
        case("", "3", descriptions=["sun"]),  # nothing said; 0 of 1
        case("?", "4", descriptions=["sun"]),
    ]
    result = overall(halfscore(cases, Scripted(script), "judge", 99), "halfscore")
    assert (result["precision"], result["recall"], result["unparsed"]) == (2 / 3, 5 / 7, 1)
    assert result["halfscore"] == pytest.approx(20 / 29)
