import pytest

from runtime.data.repeats import repeats_itself


@pytest.mark.parametrize(
    ("caption", "repeats"),
    [
        ("We can see a pole. There is a dog. we can see a pole", True),
        ("There is a cup, a fork, a cup, a fork, a cup, a fork, a", True),
        ("A red red red bus.", True),
        ("A very, very old bus.", False),
        ("In this image I can see a cup. In this image I can see a fork. In this image I can see a dog.", False),
        ("Left mug\nColour: white.\nRight mug\nColour: white.", False),
        ("The last row reads 0, 0, 0, 0.", False),
        ("", False),
    ],
)
def test_a_caption_repeats_itself(caption, repeats):
    assert repeats_itself(caption) == repeats
