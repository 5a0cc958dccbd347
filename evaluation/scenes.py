"""Scenes: the layout of their panels, their active sources, and the choice of their wrong audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from core.clips import Clip
from core.names import find_youtube_ids, parse_youtube_id
from evaluation.ground_truth import MaskRange
from media import PANEL_SIZE
from metrics import Window

REJECTION_SAMPLE_COUNT = 32  # random candidates for the wrong audio, before an exhaustive search


@dataclass(frozen=True)
class Scene:
    """Several panels in one image, with the audio of the active sources mixed."""

    panels: tuple[Clip, ...]  # two in each row, or an odd number in one row
    sources: tuple[tuple[Clip, int], ...]  # the clip with the source's ground truth, and its panel index

    @property
    def name(self) -> str:
        return " + ".join(clip.id for clip in self.audio_clips)

    @property
    def audio_clips(self) -> list[Clip]:
        """The clips in the scene's audio mixture. A clip with two sources is listed once."""
        return list({clip.id: clip for clip, _ in self.sources}.values())

    @property
    def column_count(self) -> int:
        return len(self.panels) if len(self.panels) % 2 else 2

    @property
    def shape(self) -> tuple[int, int]:
        """The image's height and width in pixels."""
        return PANEL_SIZE * len(self.panels) // self.column_count, PANEL_SIZE * self.column_count

    def get_window(self, panel_index: int) -> Window:
        """Return the pixel rows and columns of a panel."""
        row, column = divmod(panel_index, self.column_count)
        return slice(row * PANEL_SIZE, (row + 1) * PANEL_SIZE), slice(column * PANEL_SIZE, (column + 1) * PANEL_SIZE)

    def compose_image(self, panels: Sequence[np.ndarray]) -> np.ndarray:
        """Tile one (h, w, C) array for each panel into the scene's layout."""
        return np.vstack([np.hstack(row) for row in batched(panels, self.column_count)])


@dataclass(frozen=True)
class SceneList:
    """The scenes of a scene list or a benchmark, before any media is decoded."""

    name: str
    scenes: list[Scene]
    uses_masks: bool  # whether the ground truth is masks or boxes
    offscreen_list: Path | None = None  # a CSV of audio files that match no image
    mask_benchmark_name: str | None = None  # replaces `name` if the published masks are used
    mask_range: MaskRange | None = None  # the foreground values of its masks


def create_side_by_side_scene(*clips: Clip) -> Scene:
    """Return a scene with one active panel for each clip."""
    return Scene(clips, tuple((clip, panel_index) for panel_index, clip in enumerate(clips)))


def choose_wrong_audio_indices(scenes: Sequence[Scene], seed: int) -> list[int | None]:
    """Return, for each scene, the index of a random scene that shares no video and no active class with it, or None."""
    youtube_ids = find_youtube_ids([clip.id for scene in scenes for clip in scene.audio_clips])

    def get_conflict_keys(clip: Clip) -> list[tuple[str, str]]:
        video = parse_youtube_id(clip.id, youtube_ids) or str(clip.audio or clip.id)
        keys = {"video": video, "recording": clip.recording, "class": clip.label.lower()}
        return [(name, value) for name, value in keys.items() if value]

    scene_keys = [frozenset(key for clip, _ in scene.sources for key in get_conflict_keys(clip)) for scene in scenes]
    rng = np.random.default_rng(seed)
    candidates_by_keys: dict[frozenset[tuple[str, str]], list[int]] = {}
    indices = []
    for keys in scene_keys:
        draws = rng.integers(len(scenes), size=REJECTION_SAMPLE_COUNT).tolist()
        index = next((draw for draw in draws if keys.isdisjoint(scene_keys[draw])), None)
        if index is None:
            if keys not in candidates_by_keys:
                candidates_by_keys[keys] = [i for i, other_keys in enumerate(scene_keys) if keys.isdisjoint(other_keys)]
            candidates = candidates_by_keys[keys]
            index = candidates[rng.integers(len(candidates))] if candidates else None
        indices.append(index)
    return indices
