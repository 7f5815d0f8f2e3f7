"""Take the step, print its stages and write them as a page."""

import dataclasses
from pathlib import Path
from typing import Any

import grpo
from runtime.cluster.placement import check_node
from runtime.errors import UserError, user_errors
from runtime.files import write_text
from runtime.folders import claimed, read_record
from runtime.report.page import thumbnail, write_page
from runtime.run.config import read_command_line
from runtime.settings import flag
from studies.explain.stages import describe
from studies.explain.watch import watch_step
from studies.training_flags import refuse_flags

_FIXED = (
    "check plan steps epochs limit val_data val_every save_every keep_checkpoints export_every trackers processes "
    "timeout_minutes sampler_start sampler_tries shuffle_rewards importance_cap"
)
_REWARD = "alpha soft_completeness sub_captions max_sub_captions judge_threshold error_cost weights normalise_terms"
_PAPER_ON_A_CPU = grpo.Settings(  # so α and all the rules of the reward are the paper's
    seed=2,  # of 0 to 12, one whose captions are short and whose inventions are plain to see
    engine="transformers",
    micro_batch_tokens=512,
    policy="HuggingFaceTB/SmolVLM-256M-Instruct",
    freeze_vision=True,
    max_pixels=512**2,
    prompt="Describe this image in a few sentences.",
    max_new_tokens=256,
    completeness_judge="HuggingFaceTB/SmolLM2-135M-Instruct",
    completeness_style="cloze",
    correctness_judge="HuggingFaceTB/SmolVLM-256M-Instruct",
    correctness_style="yesno",
    lr=2e-5,  # large enough for one update to push some ratios past the clip
)


def explain(s: grpo.Settings) -> None:
    if (s.images_per_step, s.images_per_update) != (2, 1):
        raise UserError("This shows two updates of one image each; leave out --images-per-step and --images-per-update")
    with claimed(s.out, "explain.json"):
        read_record(s.out / "explain.json", format=1)
        write_text(s.out / "explain.json", '{"format": 1}\n')
        step = watch_step(s)
        stages, intro, image = describe(step, s), _introduction(s), step.group.item.example.image
        print("", *intro, f"The image: {image}", sep="\n")
        for number, stage in enumerate(stages, 1):
            print(f"\n{stage.text(number)}")
        page = s.out / "step.html"
        write_page(page, Path(__file__).with_name("step.html"), stages=stages, intro=intro, image=thumbnail(image))
        print(f"\nThe same with the image, and with each token coloured by how it moved: {page}")


def _introduction(s: grpo.Settings) -> list[str]:
    changed = {name: value for name, value in s.experiment().items() if value != getattr(grpo.Settings(), name)}
    departures = ", ".join(flag(name) for name in _REWARD.split() if name in changed)
    reward = f"The reward departs from the paper's in {departures}." if departures else "The reward is the paper's."
    if (s.completeness_style, s.correctness_style) == ("cloze", "yesno"):
        reward += " Its judges are asked for words, where the paper's give an option's letter and a grade from 1 to 5."
    return [
        f"{s.policy} takes a step on two images, with an update for each. This follows the second.",
        reward,
        f"Settings that aren't the paper preset's: {'; '.join(f'{name} {value}' for name, value in changed.items())}",
    ]


def _defaults(preset: str | None, _: bool) -> grpo.Settings:
    # The first of two updates moves the ratio, so the second can clip.
    sizes: dict[str, Any] = {"images_per_step": 2, "images_per_update": 1, "sampler_start": "uniform"}
    return dataclasses.replace(grpo.PRESETS.get(preset or "", _PAPER_ON_A_CPU), out=Path("runs/explain"), **sizes)


def main(words: list[str] | None = None) -> None:
    description = "Show one step of GRPO number by number. Without --preset, small models earn the paper's reward."
    s, chosen = read_command_line(_defaults, description, words)
    refuse_flags(chosen, _FIXED, "This shows one plain step on two images, in one process and from a uniform sampler")
    check_node(dataclasses.replace(s, processes=1), grpo.PRESETS, chosen)
    explain(s)


if __name__ == "__main__":
    with user_errors():
        main()
