"""The study's flags. The paper's values are the `paper` preset's; docs/length.md says which are ours."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from metrics.capture import CaptureSettings
from metrics.commands.settings import LARGE_JUDGE, TextChatSettings
from runtime.settings import Checked

# These may change when a study resumes.
_FREE = {"out", "seeds", "save_every", "processes", "micro_batch_tokens", "activation_checkpointing", "scoring"}


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    preset: Literal["drawn", "paper"]  # drawn scenes, or the published data
    out: Path  # the same command resumes in it
    seeds: int = 1  # repeats of all training
    lr: float = 1e-5  # AdamW's, at the end of the warm-up
    batch_size: int = 32  # images in a step, over all ranks
    max_new_tokens: int = 256  # even an unconstrained caption is cut off here
    test_images: int = 2186  # at most so many are scored
    save_every: int = 200  # steps between checkpoints
    micro_batch_tokens: int = 4096  # tokens in one forward pass; changes memory and speed, never the gradient
    activation_checkpointing: bool = False  # recompute each layer in the backward pass, to save memory

    def __post_init__(self) -> None:
        self._require("above 0", lambda x: x > 0, *(name for name, x in vars(self).items() if type(x) in (int, float)))

    def experiment(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _FREE}


@dataclass(frozen=True, kw_only=True)
class DrawnSettings(Settings):
    quick: bool = False  # default to one seed and a few steps, to try the pipeline; the figures mean nothing
    scenes: int = 9600  # training scenes, which all three sources describe
    vision_steps: int = 350  # of stage 1
    teacher_steps: int = 450  # of the model that writes the synthetic captions

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("at most 1024 for a drawn scene", lambda x: x <= 1024, "max_new_tokens")

    def for_quick(self) -> "DrawnSettings":
        return dataclasses.replace(self, seeds=1, scenes=8, test_images=6, vision_steps=4, teacher_steps=4)


@dataclass(frozen=True)
class Scoring(TextChatSettings):
    """The models of the two metrics, as in `eval.py`. Changing these scores the same captions again."""

    judge: str = LARGE_JUDGE  # of HalFscore
    max_new_tokens: int = 4096  # of the judge's replies
    parser: str = CaptureSettings.parser  # of CAPTURE
    embedder: str = CaptureSettings.embedder  # for CAPTURE's soft matches
    wordnet: Path | None = None  # a folder of WordNet's files; by default nltk's data, or else Debian's package

    FLAG_PREFIX: ClassVar[str] = "--scoring."

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class PhotoSettings(Settings):
    data: Path | None = None  # COCO's folder, with annotations/ and train2017/
    narratives: tuple[Path, ...] = ()  # Localized Narratives' files for COCO
    sharegpt4v: tuple[Path, ...] = ()  # ShareGPT4V's caption files
    genome: tuple[Path, ...] = ()  # Visual Genome's image data, objects, attributes, relationships and regions
    vision: str = "google/siglip-base-patch16-224"  # a SigLIP encoder
    language: str = "Qwen/Qwen2.5-3B"  # a causal language model
    projector_epochs: int = 3  # of stage 1
    processes: int | None = None  # ranks that train; by default one for each visible GPU
    scoring: Scoring = dataclasses.field(default_factory=Scoring)

    def experiment(self) -> dict[str, Any]:
        """Here --max-new-tokens shapes no training data."""
        return {name: value for name, value in super().experiment().items() if name != "max_new_tokens"}


PRESETS: dict[str, Settings] = {
    "drawn": DrawnSettings(
        preset="drawn",
        out=Path("runs/length-drawn"),
        seeds=3,
        lr=3e-3,
        batch_size=12,
        max_new_tokens=64,
        test_images=500,
    ),
    "paper": PhotoSettings(preset="paper", out=Path("runs/length-paper")),
}
