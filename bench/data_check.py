"""Time the check of a data file at two sizes, ten times apart: python -m bench.data_check"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from PIL import Image

from runtime.data import load_dataset

_QUERIES_PER_ROW = 10
_ROWS_PER_IMAGE = 10  # so the number of images to decode grows with the rows too


def _write_data(folder: Path, rows: int, as_array: bool) -> Path:
    path = folder / "train.json"
    with path.open("w", encoding="utf-8") as file:
        file.write("[" if as_array else "")
        for row in range(rows):
            number = row // _ROWS_PER_IMAGE
            if row % _ROWS_PER_IMAGE == 0:
                Image.new("RGB", (64, 64), number).save(folder / f"{number}.jpg")
            queries = [
                {
                    "question": f"What colour is object {index} in picture {row}?",
                    "options": {"A": "red", "B": "blue", "C": "green", "D": "white"},
                    "answer": "ABCD"[(row + index) % 4],
                }
                for index in range(_QUERIES_PER_ROW)
            ]
            file.write("," if as_array and row else "")
            print(json.dumps({"image": f"{number}.jpg", "queries": queries}), file=file)
        file.write("]" if as_array else "")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=44_000, help="the smaller size (default: %(default)s)")
    parser.add_argument("--array", action="store_true", help="write a JSON array in place of JSON Lines")
    args = parser.parse_args()
    for rows in (args.rows, 10 * args.rows):
        with tempfile.TemporaryDirectory() as folder:
            path = _write_data(Path(folder), rows, args.array)
            start = time.process_time()  # of all threads, and unaffected by other programs
            queries = load_dataset(path).summary()["queries"]
            seconds = time.process_time() - start
        print(f"{rows:>9,} rows, {queries:>9,} queries: {seconds:7.2f} CPU s, {1e6 * seconds / rows:.0f} us a row")


if __name__ == "__main__":
    main()
