"""Find a question's options, in its text or in the fields beside it. Training and evaluation both read them here."""

import itertools
import re
import reprlib
import unicodedata
from typing import Any

from runtime.data.values import parse_list, parse_text
from runtime.errors import UserError

LETTERS = "ABCDEFGHIJ"
HEADING = re.compile(r"(?<!\S)(?:Options?|Choices?|选项) ?[:：]")

_COLUMN = re.compile(r"(?:(?:option|choice)[ _]?)?([A-J])", re.IGNORECASE)
_LETTER = re.compile(r"[*(\[{<【]* ?([A-Za-z]) ?[*)\]}>】.:。]*")
_LABEL = r"[(\[（]?([A-Za-z])(?:[)\]）、．：]|[.:](?=\s))"
# A capital needs no space after it, as in "A.7". It must have a text, and "D.C." is none.
_TIGHT_LABEL = r"[(\[（]?([A-K])[)\]）、．：.:](?![A-Z]\.)(?=\s*[^\s;,])"
_LINE_START = r"(?m)^[^\S\n]*+(?:[-–—*•][^\S\n]*+)?"
_STARTING_LINE, _TIGHT_STARTING_LINE = re.compile(_LINE_START + _LABEL), re.compile(_LINE_START + _TIGHT_LABEL)
_WITHIN_LINE = re.compile(rf"(?<![^\s?？]){_LABEL}")
_TIGHT_WITHIN_LINE = re.compile(rf"(?:(?<![^\s?;\u3000-\uffef])|(?=（)){_TIGHT_LABEL}")
_INSTRUCTION = re.compile(
    r"\n[^\S\n]*+(?:Answer|Please|Hint|Think|Explanation|[A-Z].*\b(?:letter|answer|option)|请|答案)"
)
_LOOSE_A, _LOOSE_B = (re.compile(rf"\(?(?<![A-Za-z]){letter}[.:)．：）、]") for letter in "AB")
_TITLE = re.compile(r"\b(?:Option|Choice) (?=[A-J][.:)])")
LABELLED_TEXT = re.compile(rf"{_LABEL}\s*(.+)", re.DOTALL)


def split_question(question: str) -> tuple[str, list[str]]:
    """Separate "Colour? A) red B) blue" into its stem and options. Without labels, there are no options."""
    original, question = question, _TITLE.sub("", question)
    # Tight labels could be a part of the text, so they count only if they give more options.
    on_lines = max(_labels(_STARTING_LINE, question), _labels(_TIGHT_STARTING_LINE, question, alike=False), key=len)
    labels = on_lines or max(_labels(_WITHIN_LINE, question), _labels(_TIGHT_WITHIN_LINE, question), key=len)
    if not labels or (not on_lines and _are_names(question, labels)):
        return original, []
    ends = [label.start() for label in labels[1:]] + [len(question)]
    *options, rest = [question[label.end() : end].strip() for label, end in zip(labels, ends, strict=True)]

    # The lines after the last option are instructions, or even the answer, unless the options have several lines.
    has_lines = any("\n" in option for option in options)
    last = (_INSTRUCTION.split(rest)[0] if has_lines else rest.partition("\n")[0]).strip()
    following, after_that = chr(ord("A") + len(labels)), chr(ord("B") + len(labels))
    runs_on = re.search(rf"(?i)\sanswer\s*[:：]|\s\(?{following}\)", last.partition("\n")[0])
    if not on_lines:  # a label in another style, which the "C." of "Ulysses C. Grant" is not
        runs_on = runs_on or re.search(rf"\s{following}[.:]\s(\s*[a-z\d]|.{{0,200}}\s{after_that}[.:])", last)
    dropped = rest[len(last) :]
    skips_a_letter = any(label[1] >= following for label in _TIGHT_STARTING_LINE.finditer(dropped))
    if runs_on or skips_a_letter or dropped.startswith(f"\n{following} "):
        raise UserError(f"the last option, {reprlib.repr(rest)}, runs on; give each option its own line and letter")
    options.append(last)
    if not on_lines:
        options = [option.rstrip(",;，；") for option in options]
    return question[: labels[0].start()].strip(), options


def seems_lettered(question: str) -> bool:
    """Whether a question has an option A and an option B, even if they can't be read."""
    first = _LOOSE_A.search(question)
    second = first and _LOOSE_B.search(question, first.end())
    return bool(first and second and not _are_names(question, [first, second]))


def _are_names(question: str, labels: list[re.Match[str]]) -> bool:
    """Whether letters within a line name things in the image, so that they aren't the labels of options."""
    if labels[0][0].startswith("("):
        gaps = {question[a.end() : b.start()].strip(" ,") for a, b in itertools.pairwise(labels)}
        asks_after = "?" not in question[: labels[0].start()] and question.rstrip().endswith("?")
        if gaps <= {"", "or", "and"} or asks_after:  # "Answer with (a) or (b).", "Is (a) higher than (b)?"
            return True
    nouns = {"".join(question[: label.start()].lower().split()[-1:]) for label in labels}
    noun = nouns.pop()  # "Line A: 3 cm. Line B: 5 cm.", unlike "Name the car A. red car B. blue car"
    return not nouns and noun.isalpha() and not question.lower().rstrip(" .").endswith(noun)


def _labels(pattern: re.Pattern[str], question: str, alike: bool = True) -> list[re.Match[str]]:
    """The labels from the last A on, if they are A, B, C... What comes before belongs to the stem, as in "Q: ..."."""
    labels = list(pattern.finditer(question))
    if alike:  # punctuated as A's is, which keeps "Robert E. Lee" in one piece
        starts = [label for label in labels if label[1] in "Aa"]
        # The one after a heading is the label, even in "Options: A: (A), B: (B)".
        after_headings = {heading.end() for heading in re.finditer(rf"{HEADING.pattern}\s*", question)}
        headed = [label for label in starts if label.start() in after_headings]
        marks = [_mark(label) for label in (headed or starts)[-1:]]
        labels = [label for label in labels if _mark(label) in marks]
    letters = "".join(label[1].upper() for label in labels)
    first = letters.rfind("A")
    return labels[first:] if 0 <= first < len(letters) - 1 and _is_alphabet(letters[first:]) else []


def _mark(label: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", label[0][-1])


def option_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """By letter, the fields that are named like "A", "Option A" or "choice_a", even if they are empty."""
    return {match[1].upper(): value for name, value in fields.items() if (match := _COLUMN.fullmatch(name))}


def given_options(fields: dict[str, Any]) -> tuple[dict[str, str], bool]:
    """The options beside a question, by letter, and whether the file gave them those letters."""
    named = {name.lower(): value for name, value in fields.items() if value not in (None, "", "[]", [], {})}
    for name in ("options", "choices", "option"):
        if name in named:
            options, has_letters = _parse_options(named[name])
            return lettered(options), has_letters
    columns = {letter: value for letter, value in sorted(option_columns(named).items()) if str(value).strip()}
    if len(columns) < 2:
        return {}, True
    if "J" in columns and "k" in named:
        raise UserError(f"there is an option K; give 2 to {len(LETTERS)} options")
    answer = str(fields.get("answer")).strip()
    if answer in list(LETTERS) and answer not in columns:
        raise UserError(f"the answer {answer!r} is the letter of an empty option; fill it in, or correct the answer")
    return {letter: parse_text(value, f"option {letter}") for letter, value in columns.items()}, True


def lettered(options: list[Any]) -> dict[str, str]:
    if not 2 <= len(options) <= len(LETTERS):
        raise UserError(f"the number of options is {len(options)}; give 2 to {len(LETTERS)}")
    return {letter: parse_text(option, f"option {letter}") for letter, option in zip(LETTERS, options, strict=False)}


def _parse_options(given: object) -> tuple[list[str], bool]:
    if isinstance(given, str):
        if len(items := parse_list(given)) > 1:
            return items, True  # as MMMU writes them; its answers are letters, even where options are too
        before, options = split_question(parse_text(given, "the options"))
        if options and not before:
            return [option.rstrip("; ") for option in options], True
    if isinstance(given, dict):
        given = list(given.items())
    if not isinstance(given, list):
        raise UserError(f'the options are {reprlib.repr(given)}; write a list, or a map such as {{"A": "red", ...}}')
    if all(isinstance(item, tuple) for item in given):  # a map, which is also how pyarrow returns a map column
        # A Parquet struct has the keys of its widest row, with nulls in the narrower ones.
        keys = [key for key, value in given if value is not None]
        by_letter = {parse_letter(str(key)) or "?": value for key, value in given if value is not None}
        if len(by_letter) < len(keys) or not _is_alphabet("".join(sorted(by_letter))):
            raise UserError(f"the options have the keys {reprlib.repr(keys)}; use A, B, C... once each, with no gap")
        return [parse_text(by_letter[letter], f"option {letter}") for letter in sorted(by_letter)], True
    options = [parse_text(option, f"option {number}") for number, option in enumerate(given, 1)]
    labels = [LABELLED_TEXT.match(option) or re.match(rf"(?s){_TIGHT_LABEL}(.+)", option) for option in options]
    labelled = [match for match in labels if match]
    if len(labelled) == len(options) and _is_alphabet("".join(match[1].upper() for match in labelled)):
        return [match[2] for match in labelled], True
    return options, False


def parse_letter(text: str) -> str:
    """The capital in "b", "(B)" or "B.", and "" for any other text."""
    match = _LETTER.fullmatch(unicodedata.normalize("NFKC", text).strip())
    return match[1].upper() if match else ""


def _is_alphabet(letters: str) -> bool:
    return all(ord(letter) == code for code, letter in enumerate(letters, ord("A")))
