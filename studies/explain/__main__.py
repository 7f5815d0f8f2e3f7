"""Take the step, print its stages and write them as a page."""

import dataclasses
from pathlib import Path
from typing import Any

import grpo
from runtime.errors import UserError, user_errors
from runtime.files import write_text
from runtime.folders import claimed, read_record
from runtime.report.page import thumbnail, write_page
from runtime.run.config import read_command_line
from studies.explain.stages import describe
from studies.explain.watch import watch_step
from studies.training_flags import refuse_flags

_FIXED = (
    "check plan steps epochs limit val_data val_every save_every keep_checkpoints export_every trackers processes "
    "timeout_minutes sampler_start sampler_tries"
)


def explain(s: grpo.Settings) -> None:
    if (s.images_per_step, s.images_per_update) != (2, 1):
        raise UserError("This shows two updates of one image each; leave out --images-per-step and --images-per-update")
    with claimed(s.out, "explain.json"):
        read_record(s.out / "explain.json", format=1)
        write_text(s.out / "explain.json", '{"format": 1}\n')
        step = watch_step(s)
        stages, example = describe(step, s), step.group.item.example
        print(f"\nThe image: {example.image}")
        for number, stage in enumerate(stages, 1):
            print(f"\n{stage.text(number)}")
        page = s.out / "step.html"
        write_page(page, Path(__file__).with_name("step.html"), stages=stages, image=thumbnail(example.image), s=s)
        print(f"\nThe same with the image, and with each token coloured by how it moved: {page}")


def _defaults(preset: str | None, _: bool) -> grpo.Settings:
    base = grpo.PRESETS.get(preset or "", grpo.PRESETS["small"])
    # Two updates move the ratio, and five of an image's ten queries leave the sampler something to choose.
    sizes: dict[str, Any] = {"images_per_step": 2, "images_per_update": 1, "queries_per_image": 5}
    return dataclasses.replace(base, out=Path("runs/explain"), max_new_tokens=40, **sizes)


def main(words: list[str] | None = None) -> None:
    s, chosen = read_command_line(_defaults, "Take one step of GRPO, and show it number by number.", words)
    refuse_flags(chosen, _FIXED, "This shows one step on two images, in one process and from a uniform sampler")
    explain(s)


if __name__ == "__main__":
    with user_errors():
        main()
