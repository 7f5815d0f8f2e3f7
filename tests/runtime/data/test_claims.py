import pytest

from runtime.data.claims import split_claims, split_phrases
from runtime.data.sentences import without_unfinished

CUP, FORK, BOWL = "There is a cup.", "There is a fork.", "There is a bowl."


@pytest.mark.parametrize(
    ("caption", "claims"),
    [
        ("This photo shows a scene with a cup, a fork and bowls.", [CUP, FORK, "There are bowls."]),
        ("A cup, a fork and a bowl.", [CUP, FORK, BOWL]),
        ("A tray with a cup, a fork and a bowl.", ["There is a tray with a cup.", FORK, BOWL]),
        ("By it are a cup and skis.", ["By it, there is a cup.", "By it, there are skis."]),
        ("I can see a cup, fork and bowl.", [CUP, FORK, BOWL]),
        ("There is a cup, grass and red plates.", [CUP, "There is grass.", "There are red plates."]),
        ("There is a cup and red plates. The image shows a cup.", [CUP, "There are red plates."]),
        ("In this image we can see cups,forks.", ["There are cups.", "There are forks."]),
        ("The image shows a black and white cat and a cup.", ["There is a black and white cat.", CUP]),
        (
            "On the left we see a cup and two forks.",
            ["On the left, there is a cup.", "On the left, there are two forks."],
        ),
        ("The tray has a cup and a large, red bowl.", ["The tray has a cup.", "The tray has a large, red bowl."]),
        ("The box is filled with cups and forks.", ["The box is filled with cups.", "The box is filled with forks."]),
        ("A cup and a fork are side by side.", [CUP, FORK, "A cup and a fork are side by side."]),
        ("- **Tray:** a cup, a fork", ["Tray: A cup.", "Tray: A fork."]),
        ("The mug is red and has a handle.", ["The mug is red.", "The mug has a handle."]),
        ("The mug is red, and the lid is blue.", ["The mug is red.", "The lid is blue."]),
        ("Here we see a cup and behind it we see a car.", [CUP, "Behind it, there is a car."]),
        ("There is a cup, and there are no forks or bowls.", [CUP, "There are no forks or bowls."]),
        ('There is a cup, and there is a sign with "Go."', [CUP, 'There is a sign with "Go."']),
        ("The hall has a desk, and a trash can by it.", ["The hall has a desk.", "The hall has a trash can by it."]),
        ("## Left mug\n- It is tall and has a lid.", ["Left mug: It is tall.", "Left mug: It has a lid."]),
        ("Of course. Here is a detailed description of the image.\n\nA kite flies.", ["A kite flies."]),
        ("A cup and a fork are on the mat.", [CUP, FORK, "A cup and a fork are on the mat."]),
        ("There is a stack of plates, cups and a fork.", ["There is a stack of plates.", "There are cups.", FORK]),
        ("Each tray has a cup and a fork.", ["Each tray has a cup.", "Each tray has a fork."]),
        ("It is full, with cups and forks.", ["It is full, with cups.", "It is full, with forks."]),
        ("I see a cup and a fork, adding charm.", [CUP, FORK, "I see a cup and a fork, adding charm."]),
        ("It has a mix of cups and forks.", ["It has cups.", "It has forks.", "It has a mix of cups and forks."]),
        ("It has brown rice, soy sauce, and hot tea.", ["It has brown rice.", "It has soy sauce.", "It has hot tea."]),
        ("There is a cup and a small potted fern.", [CUP, "There is a small potted fern."]),
        ("", []),
    ],
)
def test_a_safe_cut_is_made(caption, claims):
    assert split_claims(caption) == claims


@pytest.mark.parametrize(
    "sentence",
    [
        "The crate has a sturdy, metal frame.",
        "The shed is encircled by a low, white fence.",
        "The van has a row of orange and white lamps.",
        "The notice is clear and legible.",
        "The cat is black and white.",
        "There are two sheds, one with a tin roof and another with a tiled roof.",
        "There is a man in a yellow raincoat walking towards the bus.",
        "There is a man in a hat and a coat standing by a bus.",
        "There is a colorful and playful row of bowls.",
        "There is a man and a woman waves at him.",
        "There is a cat between a cup and a bowl.",
        "The cat is small and the dog is big and has a bone.",
        "The yard is ringed by a fence, and across the road, there are trees.",
        "Four stools are arranged in a square on a wooden deck.",
        "On the left side the man is wearing a hat.",
        "The board has small holes, typically used to hold parts.",
        "Overall, the room is tidy.",
        "It is a small oven with a green door, complete with a dial and red knobs.",
        "The box holds toys, including dolls and others.",
        "A man and a woman walk.",
        'The sign has "Fish and Chips" and a fish.',
        "桌上有一只猫。",
    ],
)
def test_words_stay_together_where_a_cut_is_unsafe(sentence):
    assert split_claims(sentence) == [sentence]


@pytest.mark.parametrize("things", ["cars and people", "a cup, a fork and a bowl", "a cup, and there is a fork"])
@pytest.mark.parametrize(
    "frame",
    [
        "There is no sign of {}.",
        "The lane is free of {}.",
        "The tray lacks {}.",
        "The tray doesn't have {}.",
        "The drawer might contain {}.",
        "There is a shadow, possibly of {}.",
        "The floor is wet, suggesting there are {}.",
        "There is a box or {}.",
        "If there is {}, it is hidden.",
        "Not shown: there is {}.",
    ],
)
def test_nothing_leaves_the_reach_of_a_negation_a_hedge_or_an_or(frame, things):
    assert split_claims(frame.format(things)) == [frame.format(things)]


@pytest.mark.parametrize(
    "sentence",
    [
        "Cars and people are nowhere to be seen.",
        "Dogs and bikes are forbidden.",
        "Dogs and bikes are a distant memory.",
        "Dogs and bikes forbidden.",
        "A car, a van and a bus vanished.",
        "There are dogs and bikes banned from the park.",
        "The room has barely any chairs and tables.",
        "The room has scarcely any chairs and tables.",
        "The town has banned cars, vans and buses.",
        "There are zero cars and people.",
        "There are 0 cars, vans and people.",
        "There are imaginary cars and people.",
        "There are toy cars, vans and buses.",
        "There is a sign prohibiting dogs, bikes and skateboards.",
        "There is a rule against dogs, bikes and skateboards.",
        "There is a man dreaming up a car, a van and a bus.",
        "There is room for a car, a van and a bus.",
        "The image shows a poster of a lion, a tiger and a bear.",
        "The image shows a poster with a lion, a tiger and a bear.",
        "The yard has a shortage of cars, vans and buses.",
        "I believe the cat is asleep, and the dog is awake.",
        "The note claims cats are asleep, and the dog is awake.",
        "It is doubtful the cat is asleep, and the dog is awake.",
        "Supposedly, the cat is asleep, and the dog is awake.",
        "In my opinion, the cat is asleep, and the dog is awake.",
        "In theory, there is a cat, and there is a dog.",
        "In the mural, there is a lion, and there is a tiger.",
        "The cat is asleep, and the dog is awake, I guess.",
        "There is a cup and a fork, supposedly.",
        "There is a chance the cat is asleep, and there is a dog.",
    ],
)
def test_nothing_is_asserted_that_the_sentence_denies_doubts_or_only_depicts(sentence):
    assert split_claims(sentence) == [sentence]


@pytest.mark.parametrize("unit", ["red, ", "a cup and ", "there is ", "on the ", "it is red and is ", "a", "cups: "])
def test_degenerate_runs_keep_the_last_claim(unit):
    for repeats in (30, 5000):
        assert split_claims(unit * repeats + " a dog")[-1].lower().rstrip(".").endswith("a dog")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("A cat. A dog is", "A cat."),
        ("A cat. A dog.", "A cat. A dog."),
        ("A cat. It is 3.5", "A cat."),
        ("- A cat\n- A dog in", "- A cat"),
        ("1. A cat.\n2.", "1. A cat."),
        ("A cat and a", ""),
    ],
)
def test_an_unfinished_sentence_is_dropped(text, kept):
    assert without_unfinished(text) == kept


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A man in a hat, smiling, holds a kite.", ["A man in a hat, smiling, holds a kite."]),
        (
            "In this image we can see a boy who is holding a 2.5 kg bat and behind him there is a dog which is asleep.",
            ["a boy", "is holding a 2.5 kg bat", "behind him", "a dog", "is asleep"],
        ),
        (
            "The long street in front of the old town hall has NO cars, buses and trucks on it.",
            ["The long street in front of the old town hall has NO cars, buses and trucks on it."],
        ),
    ],
)
def test_phrases_cut_only_a_long_claim_that_denies_nothing(text, expected):
    assert split_phrases(text) == expected
