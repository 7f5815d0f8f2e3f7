"""Write `recorded/e5b84d1` with that release's code. Copy tests/release into a checkout of it, and there run

OMP_NUM_THREADS=1 python -m tests.release.record_second
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from tests.evaluation import write
from tests.helpers import ROOT, noise
from tests.release import commands
from tests.release.commands import FOLDER, RECORDED, SECOND, read, run
from tests.release.record import endpoint


def write_inputs():
    rows = read("train.jsonl")
    noise(9).image.save("new.png")
    write(Path("partly-new.jsonl"), [rows[0], rows[1] | {"image": "new.png"}])
    write(Path("one-query-rows.jsonl"), [row | {"queries": [query]} for row in rows for query in row["queries"]])


def train(name, command):
    """Leave the run as a kill in its last save would."""
    run(f"{command} --out {name}")
    if name == "lora":
        save_file({"sample": commands.sample_weights(f"{name}/final")}, f"{name}-finished.safetensors")
    for part in ("final", "adapter", "checkpoints/step-000004"):
        shutil.rmtree(f"{name}/{part}", ignore_errors=True)


def main():
    if subprocess.run(["git", "diff", "--quiet", SECOND.name, "--", ".", ":!tests"], cwd=ROOT).returncode:
        raise SystemExit(f"This isn't the release's code; copy tests/release into a checkout of {SECOND.name}")
    shutil.rmtree(SECOND, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), commands.offline(endpoint):
        shutil.copytree(RECORDED / "files", ".", dirs_exist_ok=True)
        first = os.listdir()
        write_inputs()
        for name, command in commands.SECOND_RUNS.items():
            train(name, command)
        for command in (commands.SECOND_CAPTIONS | commands.SECOND_RESULTS).values():
            run(command)
        for name in first:
            shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
        shutil.copytree(".", SECOND, ignore=shutil.ignore_patterns(".*", "*.html", "*.md", "pictures"))
        commands.replace_in_json(SECOND, os.getcwd(), FOLDER)


if __name__ == "__main__":
    main()
