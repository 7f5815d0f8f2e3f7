"""Whether a caption repeats itself. A loop can improve a score, so validation and evaluation both report this."""

import re

from runtime.data.sentences import gist, sentences_as_written

_SHORTEST_SENTENCE = 4  # words; a shorter one, such as "Colour: white.", may rightly be said of two things
_LONGEST_PHRASE = 12  # words


def repeats_itself(caption: str) -> bool:
    """It says a sentence twice, or the same words three times in a row."""
    sentences = [gist(each) for each in sentences_as_written(caption)]
    long_ones = [each for each in sentences if len(each.split()) >= _SHORTEST_SENTENCE]
    if len(set(long_ones)) < len(long_ones):
        return True
    words = re.findall(r"[^\W\d]+|\d+", caption.casefold())
    for size in range(1, _LONGEST_PHRASE + 1):
        run = 0  # of words that each equal the one `size` before
        for word, earlier in zip(words[size:], words, strict=False):
            run = run + 1 if word == earlier and not word.isdigit() else 0  # a table may hold a row of zeros
            if run >= 2 * size:
                return True
    return False
