"""Split a caption into the sub-captions that the correctness judge rates.

Markdown is read as an outline. A sentence becomes a claim together with the labels that it stands under: headings,
bold lead-ins and the list items that it is nested in. So "Colour: white" under "Left mug" still says which mug.
Every word reaches a sub-caption, but for repeats, a list's own numbers, a fence's language and `_SECTION_TITLE`.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest

# A heading is dropped only if it is made of these titles, which could head a section about any image.
# A rule by length or by grammar would let a policy hide "## Two red buses" from the judge.
_SECTION = r"""(?:(?:key|main|other|overall|additional|detailed|visual|image)[ ])*
    (?:description|overview|summary|conclusion|analysis|breakdown|composition|information|interpretation|observations
    |details|elements|features|subjects?|objects)(?:[ ]of[ ]the[ ]image)?|(?:图片|整体|详细)?(?:描述|概述|总结|细节)"""
_SECTION_TITLE = re.compile(rf"(?x)(?:here(?:[ ]is|['’]s)[ ]an?[ ])?(?:{_SECTION})(?:[ ]and[ ](?:{_SECTION}))?")

_BOLD, _PROSE, _LIST = 8, 10, 12  # levels in the outline, below the six of "#" headings
_BOLD_LINE = re.compile(r"(?:\*{2,3}+[^*]++\*{2,3}+|__[^_]++__)(?: \([^()]*\))?[:：]?")
_LEAD_IN = re.compile(r"(\*{1,3}+|__)(?P<label>[^*]+?(?:[:：]\1|\1(?: ?\([^()]*\))? ?(?:[:：]|[-–—] ))) ?(?P<rest>.+)")
_ANNOUNCEMENT = re.compile(r"Here\b|Below is a\b")  # "Here is what I can see:" is no list's subject
_TABLE_RULE = re.compile(r"\|[-:| ]+")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_FENCE = re.compile(r"^(?:```|~~~)(?:markdown|md|text|plaintext|json)?$")
_BULLET = r"[>•●▪◦·]\s*|[-*+–—](?:\s+|$)"
_NUMBER = r"\(?\d{1,2}[.)](?:\s++|$)|（?\d{1,2}[、）]\s*+"
_BULLETS = re.compile(rf"^(?:{_BULLET})*+")
LIST_MARKERS = re.compile(rf"^(?:{_BULLET}|{_NUMBER})*+")
_NUMBERED = re.compile(rf"(?P<before>[-\s>•+*#_]*+)(?:{_NUMBER})(?=.*\w)")
_MARKUP = re.compile(r"^#++\s|\s#++$|`|~~|\*{2,}|(?<!\S)\*(?=\S)|(?<=\S)\*(?!\w)|(?<!\w)_++|(?<!_)_++(?!\w)")

_SENTENCE_END = re.compile(r"""[。！？]++[”’」』）]*+|[.!?…]++["'”’)\]]*+""")
_TITLE = re.compile(r"\b(?:Mr|Mrs|Ms|Prof|Mt|vs|cf|[eE]\.g|i\.e)$")
_ABBREVIATION = re.compile(
    r"(?:\b(?:[A-Z]|Dr|St|Jr|Sr|Ave|Rd|Blvd|Inc|Ltd|Co|Corp|Bros|Dept|Capt|Gen|Lt|Sgt|Rev|Ft|[Aa]pprox|[Ee]st|etc"
    r"|ft|oz|lbs?|sq)|\b[A-Za-z]{1,2}\.[A-Za-z]|\d in)$"
)
_NUMBER_PREFIX = re.compile(r"\b(?:no|nos|fig|vol|ca?|pp?|jan|feb|mar|apr|aug|sept?|oct|nov|dec)$", re.IGNORECASE)
_OPENER = re.compile(
    r"\s?(?:The|An?|It|Its|There|This|These|They|Their|He|She|His|Her|In|On|At|To|Behind|Above|Below|Next|One|Two"
    r"|Three|Some|Several)\s"
)
_PAUSE = re.compile(r"[.,;:!…](?!\S)|[。，；：！]")
_CONTEXT = 12  # characters on each side of a full stop: enough for any word in the patterns above


@dataclass
class _Line:
    text: str = ""  # after any list marker
    level: int = 0  # a line stands under the earlier ones of a lower level
    is_heading: bool = False  # by its form: "## Sky", "**Sky**" or "Sky:"
    after_gap: bool = False


def split_sentences(text: str) -> list[str]:
    """A caption's sentences and list items in order, each after its labels, without Markdown or repeats."""
    found: dict[str, str] = {}
    for path, following in pairwise([*_outline(text), []]):
        if following[: len(path)] != path:  # a label is judged with what stands under it, or else by itself
            sentence = ": ".join(path)
            found.setdefault(gist(sentence), sentence)
    return [sentence for key, sentence in found.items() if key]


def _outline(text: str) -> Iterator[list[str]]:
    """Each label and each sentence, after the labels that it stands under."""
    labels: list[tuple[int, str]] = []  # with their levels, the outermost first
    for line, following in pairwise([*_nested(list(_lines(text))), _Line()]):
        labels = [(level, label) for level, label in labels if level < line.level]
        lead_in = _LEAD_IN.fullmatch(line.text)
        if lead_in:
            labels.append((line.level, _without_markup(lead_in[1] + lead_in["label"]).rstrip(":：-–— ")))
            yield [label for _, label in labels]
        sentences = _clean_sentences(lead_in["rest"] if lead_in else _without_markup(line.text))
        names = [label for _, label in labels]

        last = sentences[-1].rstrip(":：") if sentences else ""
        may_head = (line.level >= _LIST and not lead_in) or not _SENTENCE_END.search(last[-3:])
        if line.is_heading and _SECTION_TITLE.fullmatch(gist(last)):
            sentences = sentences[:-1]
        elif line.is_heading and _ANNOUNCEMENT.match(last):
            sentences[-2:] = [" ".join(sentences[-2:])]  # it says too little to be judged alone
        elif last and may_head and following.level > line.level:
            sentences[-1] = last.rstrip(":：.。")
            labels.append((line.level, sentences[-1]))
        for sentence in sentences:
            yield [*names, sentence]


def _lines(text: str) -> Iterator[_Line]:
    """The lines that say something, at the levels that their markup and indents give them."""
    raw = list(_without_numbering(text.expandtabs(4).splitlines()))
    lines = ["", *(" ".join(line.split()) for line in raw), "", ""]
    header: list[str] = []
    for number, indented in enumerate(raw):
        previous, written, following, after_that = lines[number : number + 4]
        line = _BULLETS.sub("", _FENCE.sub("", written))
        is_item = LIST_MARKERS.sub("", line) != written.lstrip("> ") or line.startswith("|")
        if not line.startswith("|"):
            header = []
        elif not header and _TABLE_RULE.fullmatch(following) and after_that.startswith("|") and gist(after_that):
            header = _cells(line)  # it goes into each row
            continue
        if not gist(line):
            continue
        if line.startswith("|"):
            cells = [": ".join(filter(None, pair)) for pair in zip_longest(header, _cells(line))]
            line = ", ".join(filter(None, cells))

        unindented = indented.lstrip(" >")
        depth = len(indented.removesuffix(unindented).replace("> ", "")) // 2
        if line.startswith("#") and not is_item:
            level = min(6, len(line) - len(line.lstrip("#")))
        elif line == written and _UNDERLINE.fullmatch(following):
            level = 1 if following[0] == "=" else 2
        elif is_item or depth:
            level = _LIST + 4 * depth + 2 * (unindented[0] in "-*+•")  # bullets after "1." need no indent
        else:
            level = _BOLD if _BOLD_LINE.fullmatch(line) else _PROSE
        end = _MARKUP.sub("", line).rstrip()[-1:]
        is_heading = level <= _BOLD or bool(_BOLD_LINE.fullmatch(line)) or end in (":", "：")
        yield _Line(line, level, is_heading and not _SENTENCE_END.match(end), after_gap=not previous)


def _without_numbering(lines: list[str]) -> Iterator[str]:
    """A bullet in place of each item's number, if it counts on from an earlier one. Any other may be a fact."""
    expected = {1}
    for line in lines:
        item = _NUMBERED.match(line)
        if item and (number := int(re.sub(r"\D", "", item[0]))) in expected:
            expected.add(number + 1)
            line = f"{item['before']}◦ {line[item.end() :]}"
        yield line


def _nested(lines: list[_Line]) -> list[_Line]:
    """The lines, with the levels that a reader infers where the markup shows none."""
    levels = [line.level for line in lines]
    for i, (previous, line) in enumerate(pairwise(lines), start=1):
        if line.is_heading:
            if previous.is_heading and previous.level == line.level == _BOLD:
                levels[i - 1] = _BOLD - 1  # of two bold lines, the first heads the second
        elif previous.is_heading and line.level in (previous.level, _PROSE):
            levels[i] = max(line.level, levels[i - 1] + 1)  # what follows a heading needs no indent
        elif line.level == previous.level and not line.after_gap:
            levels[i] = levels[i - 1]
        elif line.level == _PROSE and line is lines[-1] and not _LEAD_IN.fullmatch(line.text):
            levels[i] = 0  # a closing paragraph is about the image, and not the last section
        elif line.level == _PROSE and previous.level >= _LIST:
            levels[i] = _BOLD  # a bold heading ends with its list
    return [_Line(line.text, level, line.is_heading) for line, level in zip(lines, levels, strict=True)]


def _cells(row: str) -> list[str]:
    return [_MARKUP.sub("", cell).strip() for cell in row.removeprefix("|").removesuffix("|").split("|")]


def sentences_as_written(text: str) -> list[str]:
    """The text cut where its sentences end, with nothing dropped but line breaks and extra spaces."""
    return [part.strip() for line in text.splitlines() for part in _sentences(" ".join(line.split())) if part.strip()]


def without_unfinished(text: str) -> str:
    """A text that was cut off, up to the end of its last whole sentence or line."""
    *_, last = _sentences(text.rpartition("\n")[2])
    is_whole = is_finished(last) and not LIST_MARKERS.fullmatch(last.strip())  # "2." only begins an item
    return text if is_whole else text.removesuffix(last).rstrip()


def is_finished(sentence: str) -> bool:
    return any(stop.end() == len(sentence) for stop in _SENTENCE_END.finditer(sentence))


def gist(text: str) -> str:
    """What repeats share: all but case, spacing, Markdown and pauses. It is empty without a letter, digit or sign."""
    signs = (each for each in text if each not in "`~=>|" and unicodedata.category(each)[0] in "LNS")
    return " ".join(_PAUSE.sub(" ", _MARKUP.sub("", text)).casefold().split()) if any(signs) else ""


def _without_markup(line: str) -> str:
    return _BULLETS.sub("", _MARKUP.sub("", line).strip())


def _clean_sentences(text: str) -> list[str]:
    sentences: list[str] = []
    for part in _sentences(_MARKUP.sub("", text)):
        if sentences and re.fullmatch(_NUMBER, sentences[-1]):  # "2." may be a count, or number what follows
            sentences[-1] += part.rstrip()
        elif gist(part):
            sentences.append(_BULLETS.sub("", part.strip()))
    return sentences


def _sentences(line: str) -> Iterator[str]:
    start = 0
    for stop in _SENTENCE_END.finditer(line):
        before = line[max(0, stop.start() - _CONTEXT) : stop.start()]
        if _ends_sentence(before, stop[0], line[stop.end() : stop.end() + _CONTEXT]):
            yield line[start : stop.end()]
            start = stop.end()
    yield line[start:]


def _ends_sentence(before: str, stop: str, after: str) -> bool:
    if stop[0] in "。！？":
        return not after.startswith(("的", "，", "、"))  # these continue a sentence after a quotation
    if not after.startswith(" "):  # 3.5 and example.com go on, but "a dog.The cat" doesn't
        return before[-1:].islower() and bool(_OPENER.match(after))
    if stop != ".":
        return not after[1:2].islower()  # a sign reads "Stop!" in red
    if _TITLE.search(before) or (_NUMBER_PREFIX.search(before) and after[1:2].isdigit()):
        return False
    return not _ABBREVIATION.search(before) or bool(_OPENER.match(after))
