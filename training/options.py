"""The options of a training run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.clips import Clip
from core.identity import DataSelection


@dataclass(frozen=True)
class TrainingOptions:
    """The options of train1 and train2. None selects the default of the recipe, the device or the resumed run."""

    output_path: Path
    selection: DataSelection
    evaluation_clips: tuple[Clip, ...] = ()  # the model will be scored on these, so they are excluded too
    recipe: str | None = None
    prior: Path | None = None
    init: str | None = None
    switches: dict[str, Any] = field(default_factory=dict)  # ablations, as fields of the recipe
    batch_size: int | None = None
    epochs: float | None = None
    max_steps: int | None = None
    lr: float | None = None
    seed: int | None = None
    device: str = "auto"
    resume: bool = False
    overwrite: bool = False
    cache_directory: Path | None = None
    save_interval: float = 120.0  # seconds
    tensorboard: bool = False
