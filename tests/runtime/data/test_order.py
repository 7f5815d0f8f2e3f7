import pytest

from runtime.data.queries import Query, parse_query

THINGS = ("a cup", "a plate", "a lamp")
SPELLED = {
    "Both A and B": "Both a cup and a plate",
    "both a and b.": "both a cup and a plate",
    "A or C": "a cup or a lamp",
    "Neither A nor B": "Neither a cup nor a plate",
    "(a) and (b)": "a cup and a plate",
    "A, B, and C": "a cup, a plate, and a lamp",
    "Options B & C are both correct": "a plate & a lamp",
    "All of the above": "a cup and a plate and a lamp",
    "None of the above.": "neither a cup nor a plate nor a lamp",
}
OTHER_POINTERS = [
    "B but not A",
    "A+C",
    "Same as B",
    "Options 1 and 2",
    "Both 1 and 2",
    "The first two",
    "A和B",
    "以上都对",
]
OTHER_POINTERS += ["Any of the above", "All of them", "Only option C", "The answers above are wrong", "Both\nA  and B"]
OTHER_POINTERS += ["Same as above", "All listed above", "None of the previous", "Everything above", "All except C"]
OTHER_POINTERS += ["All but A", "A only", "The first and the third"]


@pytest.mark.parametrize("option", [*SPELLED, *OTHER_POINTERS])
def test_an_option_that_points_at_others_keeps_its_meaning(option):
    query = parse_query({"question": "What is on the table?", "options": [*THINGS, option], "answer": "(D)"})
    assert query == Query("What is on the table?", (*THINGS, option), 3)
    assert {query.rotated(places) for places in range(-4, 5)} == {query}
    assert query.continuations()[3].rstrip(".") == SPELLED.get(option, option)


@pytest.mark.parametrize(
    "option",
    ["Vitamin A", "B", "A cup and a plate", "above the door", "none", "both", "T-shirt and E-bike", "Answer a phone"],
)
def test_other_options_rotate_in_their_own_words(option):
    query = Query("What is shown?", (*THINGS, option), 3)
    assert query.rotated(3) == Query(query.question, (option, *THINGS), 0)
    assert query.continuations() == query.options


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("Which points are on the line?", ("A", "B", "C", "A and B")),
        ("Which points are on the line?", ("A and C", "B and C", "none", "A and B")),
        ("Which points are on the line?", ("none", "every one", "A and D", "the ends")),
        ("Which of the labelled parts move?", ("none", "every one", "A and B")),
        ("Is A or B higher?", ("the left one", "the right one", "Both A and B")),
        ("What does it hold?", ("Vitamin B", "Vitamin C", "Both A and B", "Vitamin A and B")),
    ],
)
def test_letters_that_may_be_an_images_labels_are_never_rewritten(question, options):
    query = Query(question, options, 0)
    assert [text.rstrip(".") for text in query.continuations()] == list(options)
    assert query.rotated(1) == query


def test_a_question_that_lists_its_options_in_other_words_keeps_their_order():
    for question in ("Colour? A) crimson B) navy", "Colour? A) crimson B) navy Answer: one letter"):
        query = parse_query({"question": question, "options": ["red", "blue"], "answer": "B"})
        assert query.rotated(1) == query
