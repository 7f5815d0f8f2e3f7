"""The flags that several commands share. The defaults are the `paper` preset."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import tyro

from runtime.chat import ChatSettings
from runtime.errors import UserError
from runtime.gpus import require_gpu
from runtime.settings import Checked

if TYPE_CHECKING:
    import grpo

LARGE_JUDGE = "Qwen/Qwen3-VL-32B-Instruct"
SMALL_READER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_VIEWER = "HuggingFaceTB/SmolVLM-500M-Instruct"
SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class DataSettings(Checked):
    data: tuple[Path, ...] = tyro.MISSING  # benchmark files or folders of images (docs/evaluation.md)
    preset: Literal["paper", "small"] = "paper"  # the defaults that other flags override
    image_root: Path | None = None  # folder that image paths are relative to, if not the data file's
    split: str | None = None  # keep only the rows, shards or subfolder of this split
    skip_bad_rows: bool = False  # leave out and count the rows and images that have problems

    SMALL: ClassVar[dict[str, Any]] = {}  # the defaults that --preset small changes
    FROM_TRAINING: ClassVar[tuple[str, ...]] = ()  # the flags whose defaults come from training's preset

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data", "captions"):
            if getattr(self, name, None) == ():
                raise UserError(f"--{name} needs at least one path")

    def data_paths(self) -> list[Path]:
        """All that is read as `data`. A metric may add the files that belong with those named."""
        return list(self.data)


@dataclass(frozen=True)
class TextChatSettings(ChatSettings):
    """For models that are shown no image."""

    max_pixels: tyro.conf.Suppress[int] = ChatSettings.max_pixels


@dataclass(frozen=True, kw_only=True)
class ResultSettings(DataSettings):
    out: Path = tyro.MISSING  # folder for summary.json, items.jsonl and report.html; the same command resumes in it
    name: str | None = None  # the result's name in tables; by default the model's, or else the captions file's
    report_images: int = 50  # images in report.html

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "report_images")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(ResultSettings):
    captions: tuple[Path, ...] = tyro.MISSING  # the captions to score, all by one model
    skip_unmatched: bool = False  # leave out and count the captions of images that --data lacks


def training_preset(name: str) -> "grpo.Settings":
    import grpo  # it loads torch, which most commands don't wait for

    return grpo.PRESETS[name]


def require_gpu_for_papers_models(s: ChatSettings, model: str) -> None:
    paper = training_preset("paper")
    require_gpu(s.engine, [paper.policy, paper.completeness_judge, paper.correctness_judge], model)
