import pytest

from rewards import draw_sub_captions
from runtime.data.sentences import split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["A dog runs.", "Is it wet?", "Yes!", "It has a"],
        ["a dog runs.", "a cat sits."],
        ["It costs $3.50 at shop.example.com.", "3 people wait."],
        ["Dr. Lee and Mrs. Wu stand by St. Paul's, e.g. near gate No. 5.", "They smile."],
        ["J. K. Brown holds a U.S. flag at 5 p.m. on a 6 ft. pole."],
        ["The sign says Main St.", "A bus shows the letter B.", "It has cups, plates, etc.", "The end."],
        ['A sign reads "Stop!" in red.', 'Another reads "Go."', "It is green... or blue."],
        ["The sign says no.", "Cars pass."],
        ["-5 degrees shows on the #1 screen, by 2 * 3 and file_name."],
    ],
)
def test_prose(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


def test_stops_without_spaces():
    assert split_sentences("一只狗。牌子写着“停！”它高3.5米！还有") == [
        "一只狗。",
        "牌子写着“停！”",
        "它高3.5米！",
        "还有",
    ]
    assert split_sentences("A dog.The cat sits.") == ["A dog.", "The cat sits."]


def test_markdown():
    caption = """```markdown
Here is a detailed description of the image:
# Image Description
Overview
--------
A **red** bus is *parked* by a shop.

### 1. Main Subjects ###
- **Foreground:**
  * **Driver:** a man. He waves.
  2) a `STOP` sign
> - a _small_ dog
---
**背景：**
1、一棵树
| Cat | black |
|---|---|
1. A bench. 2. A bin.
3.
```"""
    assert split_sentences(caption) == [
        "A red bus is parked by a shop.",
        "Foreground: Driver: a man.",
        "Foreground: Driver: He waves.",
        "Foreground: a STOP sign",
        "a small dog",
        "背景: 一棵树",
        "背景: Cat, black",
        "背景: A bench.",
        "背景: 2. A bin.",
        "背景: 3.",
    ]


@pytest.mark.parametrize("dress", ["# {}", "**{}**", "- **{}**", "{}\n===", "{}:", "```{}", "![{}](x)", "[x]({})"])
@pytest.mark.parametrize("claim", ["A dog sits on the sofa", "Two red buses", "Giraffe", "Blue background", "两只猫"])
def test_formatting_cannot_hide_a_claim(dress, claim):
    assert claim in split_sentences(dress.format(claim) + "\nIt is day.")[0]
    assert claim in split_sentences("It is day.\n" + dress.format(claim))[1]


@pytest.mark.parametrize(
    "outline",
    [
        "1. **{}**\n   - Roof: {}\n   - Door: red\n",
        "1. **{}:**\n- **Roof:** {}\n- **Door**: red\n\n",
        "- {}\n\t- Roof: {}\n\t- Door: red\n",
        "{}\n* Roof: {}\n* Door: red\n\n",
        "- **{}:**\n- Roof: {}\n- Door: red\n",
        "> - {}\n>   - Roof: {}\n>   - Door: red\n",
        "### {}\n\n- **Roof**\n  - {}\n- **Door**\n  - red\n\n",
        "{}\n---\nRoof: {}\nDoor: red\n\n",
        "**{}**\r\n\r\n**Roof:** {}\r\n\r\n**Door:** red\r\n\r\n",
        "{}:\n- Roof: {}\n- Door: red\n",
        "{}\n\tRoof: {}\n\tDoor: red\n",
        "1. **{}**\nRoof: {}\nDoor: red\n",
    ],
)
@pytest.mark.parametrize("names", [("Near hut", "Far hut"), ("Top right", "Background")])
def test_every_claim_keeps_its_subject_and_its_position(outline, names):
    near, far = names
    caption = outline.format(near, "tin") + outline.format(far, "straw")
    claims = [f"{near}: Roof: tin", f"{near}: Door: red", f"{far}: Roof: straw", f"{far}: Door: red"]
    assert split_sentences(caption) == draw_sub_captions(caption, 5, seed=0) == claims


@pytest.mark.parametrize(
    ("caption", "claims"),
    [
        (
            "Lower left:\nA goat. It eats.\nCentre:\nA well.",
            ["Lower left: A goat.", "Lower left: It eats.", "Centre: A well."],
        ),
        ("**Left:** A goat. It eats.\nIt is day.", ["Left: A goat.", "Left: It eats.", "It is day."]),
        ("## Left\n### Details\n- A goat\n## Summary\nA farm.", ["Left: A goat", "A farm."]),
        ("## Left\n- A goat\n\nIt is a calm scene.", ["Left: A goat", "It is a calm scene."]),
        ("**Left**\n**Goat**\n- horns\n- a bell", ["Left: Goat: horns", "Left: Goat: a bell"]),
        ("- Boy\n  - **Clothing:**\n    - blue\n  - tall", ["Boy: Clothing: blue", "Boy: tall"]),
        ("- A goat eats.\n  - It is white.\n- A well.", ["A goat eats: It is white.", "A well."]),
        ("- **Cart:** old. On top:\n  - hay", ["Cart: old.", "Cart: On top: hay"]),
        ("- **Goats:** 3.\n- **Cart:** it holds **hay**\n- A well", ["Goats: 3.", "Cart: it holds hay", "A well"]),
        (
            "A farm. It has:\n- a goat\n- a well\n\nIt is day.",
            ["A farm.", "It has: a goat", "It has: a well", "It is day."],
        ),
        ("A sign reads:\n\nSlow\n\nA car passes.\n\nIt is day.", ["A sign reads: Slow", "A car passes.", "It is day."]),
        (
            "| Left | Right |\n|:--|--:|\n| goat | well |\n| hay | cart |",
            ["Left: goat, Right: well", "Left: hay, Right: cart"],
        ),
        ("**Left**\n- A goat\n\nIt is calm.\n\nIt is day.", ["Left: A goat", "It is calm.", "It is day."]),
        ("A farm. Here is what it has:\n- a goat", ["A farm. Here is what it has:", "a goat"]),
        ("Below the hut stand:\n- a goat", ["Below the hut stand: a goat"]),
        ("- **Goat**\n- **Well**\n## Background", ["Goat", "Well", "Background"]),
        ("A bus.\n\n**Three elephants fly over it:** ...", ["A bus.", "Three elephants fly over it"]),
        ("A bus.\n## Three elephants\n### Details", ["A bus.", "Three elephants"]),
        (
            "1. A goat\n2. A well\n\nHow many carts? 7. They are old.",
            ["A goat", "A well", "How many carts?", "7. They are old."],
        ),
        ("Goats:\n12.", ["Goats: 12."]),
    ],
)
def test_what_a_label_covers(caption, claims):
    assert split_sentences(caption) == claims


@pytest.mark.parametrize(
    ("caption", "claim"),
    [
        ("- Goat\n  - **Left**", "Goat: Left"),
        ("## Two goats\n## Summary\nIt is day.", "Two goats"),
        ("| Sky | Two goats |\n|---|---|\n| blue |", "Sky: blue, Two goats"),
        ("## Left\nA goat.\n## Right\nA goat.", "Right: A goat."),
        ("## Not shown\nA goat.\n## Summary\nA goat.", "A goat."),
        ("- **Lighting:** red\n- **Clothing:** red", "Clothing: red"),
    ],
)
def test_an_outline_cannot_hide_a_claim(caption, claim):
    assert claim in split_sentences(caption)


def test_what_the_other_judge_could_read_is_kept():
    assert split_sentences("A [bus](http://red_one).\n🐕\nHow many? 3.") == [
        "A [bus](http://red_one).",
        "🐕",
        "How many?",
        "3.",
    ]


def test_repeats_are_dropped():
    assert split_sentences("A dog. A cat. A  dog.\n- **A dog.**\na Dog!\nA dog") == ["A dog.", "A cat."]


@pytest.mark.parametrize(
    "pair",
    [("1.5 km", "15 km"), ("←", "→"), ("5 degrees", "-5 degrees"), ("$5", "5%"), ("now here", "nowhere"), ("C", "C++")],
)
def test_a_mark_that_changes_the_meaning_makes_no_repeat(pair):
    sentences = [f"The sign reads {each} in red." for each in pair]
    assert split_sentences(" ".join(sentences)) == sentences


@pytest.mark.parametrize("text", ["", " \n", "...", "***\n---\n#", "## Summary"])
def test_nothing_to_judge(text):
    assert split_sentences(text) == []


@pytest.mark.parametrize("unit", [".", "*", "_", "[", "- ", " #", ":", "Dr. ", "[](http://", "**a", "| a "])
def test_degenerate_runs_keep_the_last_claim(unit):
    assert split_sentences(unit * 20_000 + " a dog")[-1].endswith("a dog")
