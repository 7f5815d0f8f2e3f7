"""Read the rows of a JSON Lines, JSON, Parquet, CSV or TSV file, each with the place where it stands."""

import base64
import csv
import io
import itertools
import json
import re
import reprlib
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.data.images import IMAGE_FIELDS, IMAGE_SUFFIX, MAX_IMAGE_BYTES
from runtime.errors import UserError

ROW_FORMAT = 1
MAX_ROW_CHARACTERS = 1_000_000
MAX_JSON_BYTES = 4 * 2**30  # of a file that is one array or object

_TOO_LONG = f"the row has over {MAX_ROW_CHARACTERS:,} characters; shorten it, or split it into several rows"
_HEAD_CHARACTERS = 2**16
_PARQUET = "PAR1"  # how such a file begins
_PARQUET_BATCH_ROWS = 32
_TITLE_LINES = 10  # that may stand above a table's header
_JSON = re.compile(r'\A\s*+(\{|\[\s*+([^\w\s]|\Z))|^[ \t]*+\{ *"\w', re.MULTILINE)  # whose first line may be damaged
_NEXT_ROW = re.compile(r'\}(?=[ \t]*+\n[\s\ufeff]*+\{\s*+")')  # within one object, a comma would stand between the two
_SWALLOWED = re.compile(rf"\n.*{IMAGE_SUFFIX}\t")  # a row of a TSV that a stray quote made a part of a cell
_GAP, _ARRAY_END = re.compile(r"\s*+,?\s*+"), re.compile(r"\s*+\]\s*+\Z")
_IMAGE_KEYS = {*IMAGE_FIELDS, "image_id", "image_1"}
_ROW_KEYS = _IMAGE_KEYS - {"images"} | {"caption", "queries", "question", "regions", "reward_model"}


@dataclass(frozen=True)
class Row:
    place: str  # "train.jsonl:7", or "train.parquet:row 7" where rows have no lines of their own; counted from 1
    content: dict[str, Any] | str  # its fields or, if it can't be read, "cause; remedy"

    @property
    def fields(self) -> dict[str, Any]:
        """Use them inside `at` or `noting`, since a bad row raises here."""
        if isinstance(self.content, str):
            raise UserError(self.content)
        return self.content


@contextmanager
def at(place: str, formats: str = "docs/evaluation.md") -> Iterator[None]:
    """Say where a problem lies, including one of a published format's fields being absent or of another type."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else f"a field has the wrong type ({error})"
        raise UserError(f"{place}: {cause}; {formats} gives the formats") from None


@contextmanager
def noting(problems: list[str], place: str) -> Iterator[None]:
    """Around one row. If it is bad, its problem is noted and reading goes on."""
    try:
        with at(place):
            yield
    except UserError as error:
        problems.append(str(error))


@contextmanager
def open_text(path: Path, errors: str = "surrogateescape") -> Iterator[io.TextIOWrapper]:
    """A user's file in UTF-8, UTF-16 or UTF-32. A stray byte becomes a surrogate, which spoils only its own row."""
    try:
        with open(path, "rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)
    except OSError as error:
        raise UserError(f"{path}: can't be read ({error.strerror or error}); give the path of a file") from None
    except UnicodeError as error:
        raise UserError(f"{path}: can't be decoded ({error}); save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    with open_text(path, errors="strict") as file:
        text = file.read()
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{path}: can't read it as TOML: {error}") from error


def read_rows(path: Path) -> Iterator[Row]:
    """The rows in order, whatever the file's suffix. Damage that hides later rows raises, and can't be skipped."""
    if header := find_header(path):
        return _table_rows(path, *header)
    if (head := _head(path)).startswith(_PARQUET):
        return _parquet_rows(path)
    return _array_rows(path) if re.match(r"\s*+(\[|\{ *\n)", head) else _line_rows(path)


def _head(path: Path) -> str:
    with open_text(path) as file:
        return file.read(_HEAD_CHARACTERS)


def _row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(place, "the row isn't a JSON object; write it as {...}")
    # Other programs' rows have no version, and may use the key for something else, such as "jpeg".
    if type(version := value.get("format")) is int and version > ROW_FORMAT:
        raise UserError(f"{place}: its format is {version}, and this version reads {ROW_FORMAT}; upgrade")
    return Row(place, value if _characters(value) <= MAX_ROW_CHARACTERS else _TOO_LONG)


def _characters(value: object) -> int:
    """The length of all the text in a value. Embedded images don't count."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def read_object(path: Path, ignored: Collection[str] = ()) -> dict[str, Any] | None:
    """The JSON object that the whole file is, as COCO's are. A file of rows gives None, after a look at its start.

    The `ignored` keys are dropped from each inner object as soon as it is decoded, so their values never pile up.
    """
    with open_text(path) as file:
        text = file.read(_HEAD_CHARACTERS)
        if not text.lstrip().startswith("{"):
            return None
        text += file.readline(MAX_IMAGE_BYTES) + file.read(_HEAD_CHARACTERS)  # to see past a long first row
        if _NEXT_ROW.search(text):
            return None
    with _decoding(str(path)):
        value = _decoder(ignored).decode(_whole_text(path))
    return None if _ROW_KEYS & value.keys() else value


def _line_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            place = f"{path}:{number}"
            if len(line.rstrip("\n")) > MAX_ROW_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_ROW_CHARACTERS)
                yield Row(place, _TOO_LONG)
            elif line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their byte-order marks
                try:
                    with _decoding():
                        value = _decoder().decode(line)
                except UserError as error:
                    yield Row(place, str(error))
                else:
                    yield _row(place, value)


def _whole_text(path: Path) -> str:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(
            f"{path}: one JSON value can be {MAX_JSON_BYTES >> 30} GiB at most; split it, or use JSON Lines"
        )
    with open_text(path) as file:
        return file.read()


def _array_rows(path: Path) -> Iterator[Row]:
    """A row at a time, since all together would take seven times the memory of their text."""
    if re.match(r"\s*+\{", text := _whole_text(path)):  # indented objects, one after another
        text = "[" + _NEXT_ROW.sub("},", text) + "]"
    decoder, number, end = _decoder(), 0, text.index("[") + 1
    with _decoding(str(path)):
        while not _ARRAY_END.match(text, end):
            gap = next(_GAP.finditer(text, end))  # it may be empty
            if ("," in gap[0]) != (number > 0):
                raise json.JSONDecodeError("Expecting ',' between rows, or a last ']'", text, gap.end())
            value, end = decoder.raw_decode(text, gap.end())
            yield _row(f"{path}:row {(number := number + 1)}", value)


def _decoder(ignored: Collection[str] = ()) -> json.JSONDecoder:
    """The plain one would silently keep the last value of a repeated key."""

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise ValueError(f"the key {key[:80]!r} occurs twice in {reprlib.repr(pairs)}")
        for key in ignored:
            fields.pop(key, None)
        return fields

    return json.JSONDecoder(object_pairs_hook=to_dict, strict=False)


@contextmanager
def _decoding(file: str = "") -> Iterator[None]:
    """Around the decoding of a line of JSON, or of a whole `file`."""
    try:
        yield
        return
    except json.JSONDecodeError as error:
        place, cause = f"{file}:{error.lineno}: ", f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError) as error:
        place, cause = f"{file}: ", str(error)
    raise UserError(f"{place if file else ''}invalid JSON ({cause}); repair it")


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With these two settings even a file of one huge row group is read piece by piece.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            batches = file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield _row(f"{path}:row {number}", row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path}: damaged Parquet ({error}); download or write it again") from None


def find_header(path: Path) -> tuple[int, str, list[str]] | None:
    """The number of a table's first line that names a column of images, its separator, and the columns' names.

    JSON, Parquet and an empty file give None.
    """
    head = _head(path)
    if not head.strip() or head.startswith(_PARQUET) or _JSON.search(head):
        return None
    for number, line in enumerate(head.split("\n")[: _TITLE_LINES + 1], 1):
        for separator in "\t,;":
            names = list(map(_column, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])))
            if len(names) < 2 or _IMAGE_KEYS.isdisjoint(names):
                continue
            if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
                raise UserError(f"{path}:{number}: the column {repeated[0][:80]!r} occurs twice; keep one")
            return number, separator, names
    raise UserError(
        f"{path}:1: this is neither JSON, Parquet nor a table with a column image, image_path or file_name, "
        f"as it begins {head[:24]!r}; unpack it, export its rows, or download it again"
    )


def _column(cell: str) -> str:
    name = cell.lstrip("\ufeff").strip()
    return name.upper() if len(name) == 1 else name.lower().replace(" ", "_")


def _table_rows(path: Path, above: int, separator: str, header: list[str]) -> Iterator[Row]:
    """Every cell is text, so that "None" and "NA" stay options. An empty one is None."""
    csv.field_size_limit(MAX_IMAGE_BYTES)
    # A cell such as `"Stop" is on a sign` was written with no quoting, so its quotes are a part of it.
    bare = re.compile(rf'(^|{separator}) *+("[^"{separator}]++(?<! )"(?!\w) *+[^"{separator}\s][^{separator}\n]*)')
    with open_text(path) as file:
        lines = (bare.sub(_quoted, line) if '"' in line else line for line in itertools.islice(file, above, None))
        reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), above + 1
        try:
            for cells in reader:
                if any(map(_SWALLOWED.search, cells)):
                    raise csv.Error("a quoted cell runs on into the next row")
                place, number = f"{path}:{number}", above + reader.line_num + 1
                cells = [cell.strip() for cell in cells]
                if any(cells[len(header) :]):
                    yield Row(place, f"more cells than columns; quote a cell that holds {separator!r}")
                # Markdown ends a pasted table with a fence, and tables joined with `cat` repeat their header.
                elif any(cells) and cells != ["```"] and list(map(_column, cells)) != header:
                    filled = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
                    yield _table_row(place, dict.fromkeys(header) | filled)
        except csv.Error as error:
            remedy = "close each quoted cell, and double the quotes inside it"
            raise UserError(f"{path}:{number}: invalid TSV or CSV ({error}); {remedy}") from None


def _quoted(cell: re.Match[str]) -> str:
    return cell[1] + '"' + cell[2].replace('"', '""') + '"'


def _table_row(place: str, fields: dict[str, Any]) -> Row:
    """VLMEvalKit's tables have an index, and hold an image, or a list of them, in base64."""
    if "index" in fields and len(cell := fields.get("image") or "") > 64 and "." not in cell:
        try:
            texts = ("".join(each.strip("[]'\" ").split()) for each in cell.split(","))
            fields["image"] = [base64.b64decode(text, validate=True) for text in texts]
        except ValueError:
            return Row(place, "the image cell isn't base64; a spreadsheet may have cut it, so get it again")
    return _row(place, fields)
