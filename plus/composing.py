"""Scenes composed from training clips. Their construction gives the head its labels: which tile is active, and when.

Shapes: a scene has N tiles, P patches and n timesteps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from core.model import Samples
from media import AUDIO_SECONDS, FRAMES_PER_TIMESTEP, MODEL_FPS, PANEL_SIZE
from plus.audio import HOPS_PER_SECOND, WINDOW_HOPS, synthesise_audio
from plus.motion import TEXTURE, find_motion_span
from plus.sampling import SAME_CLASS_SIMILARITY, count_recording_samples
from plus.synchrony import HOPS_PER_FRAME, MAX_LAG

LAYOUT_PROBABILITIES = {  # by (tile side in pixels, rows, columns)
    (224, 1, 1): 0.35,
    (224, 1, 2): 0.3,
    (112, 1, 2): 0.1,
    (112, 2, 3): 0.15,
    (56, 2, 4): 0.1,
}
PARTNER_PROBABILITIES = {  # by a tile's relation to the first tile
    "dissimilar": 0.45,
    "similar": 0.3,
    "shifted": 0.1,  # the same clip, shifted in time
    "idle": 0.15,  # a similar clip with attenuated motion
}
SOUNDTRACK_PROBABILITIES = {  # in the last four modes, no tile is active
    "one": 0.35,
    "two": 0.33,
    "dissimilar": 0.17,
    "similar": 0.1,
    "shifted": 0.025,
    "noise": 0.025,
}
VALIDATION_PROBABILITY = 0.3  # that a scene uses validation clips, on which stage 1 is as accurate as on new data
SUBSTITUTE_PROBABILITY = 0.7  # that stage 1, which overfits its training clips, is given a similar clip's audio
GATE_PROBABILITY = 0.4  # that a soundtrack is switched on and off
LAG_PROBABILITY = 0.15  # that a soundtrack is out of sync
SHORT_SCENE_PROBABILITY = 0.4  # that a scene is trimmed to AUDIO_SECONDS
MAX_IDLE_GAIN = 0.4  # on the flow of an idle tile
NEIGHBOUR_COUNT = 8  # nearest neighbours from which a similar clip is sampled
LABEL_WINDOW_HOPS = 41  # a hop is labelled only if the gate is constant over this window
MIN_ACTIVE_POWER = 0.25  # as a fraction of the clip's mean power
IGNORE_LABEL = -1
MARGIN_HOPS = WINDOW_HOPS // 2  # of audio before and after a scene's frames


@dataclass(frozen=True)
class Tile:
    """One clip in a scene."""

    index: int  # of the sample
    shift: int = 0  # frames by which the clip is rolled
    idle_gain: float | None = None  # multiplies the flow of an idle tile, which is never active


@dataclass(frozen=True)
class Scene:
    """The visual part of a composed clip."""

    tiles: list[Tile]
    frames: slice  # of the cached frames
    features: Tensor  # (h, w, C)
    flows: list[Tensor]  # at the fine and the coarse scale; empty for a still image
    tile_masks: Tensor  # (N, P)

    @property
    def query_indices(self) -> Tensor:
        """The frame index (n,) of each timestep."""
        return torch.arange(FRAMES_PER_TIMESTEP // 2, self.frames.stop - self.frames.start, FRAMES_PER_TIMESTEP)

    @property
    def keyframe_indices(self) -> Tensor:
        """The index (1,) of the frame that `features` represents."""
        return self.query_indices[len(self.query_indices) // 2, None]


@dataclass(frozen=True)
class Soundtrack:
    """Audio for a `Scene`, with its labels."""

    power: Tensor  # (bands, hops), with MARGIN_HOPS on either side
    stage1_power: Tensor  # the same, with some clips replaced by similar ones
    labels: Tensor  # (N, n): 1 where a tile is active, 0 where it is silent, else IGNORE_LABEL


def _sample_gate(rng: np.random.Generator, hop_count: int) -> Tensor:
    """Return a gain (`hop_count`,) that alternates between 0 and 1 every 0.7 to 2.5 s."""
    switch_times = np.cumsum(rng.uniform(0.7, 2.5, 12)) - rng.uniform(0, 5)
    return torch.from_numpy(np.searchsorted(switch_times, np.arange(hop_count) / HOPS_PER_SECOND) % 2).float()


def _compute_labels(power: Tensor, gate: Tensor) -> Tensor:
    """Return a label for each hop. Hops near a switch of `gate`, and open ones with low `power`, are ignored."""
    signals = torch.stack([gate, power.mean(0)])
    mean_gate, level = F.avg_pool1d(signals, LABEL_WINDOW_HOPS, 1, LABEL_WINDOW_HOPS // 2, count_include_pad=False)
    is_active = (mean_gate == 1) & (level > MIN_ACTIVE_POWER)
    return torch.where(mean_gate == 0, 0, torch.where(is_active, 1, IGNORE_LABEL))


def _arrange_grid(parts: Sequence[Tensor], column_count: int) -> Tensor:
    """Concatenate `parts` along their last two dimensions, in row-major order."""
    return torch.cat([torch.cat(row, -1) for row in batched(parts, column_count)], -2)


class Composer:
    """Samples scenes and soundtracks from a run's training `samples` and its `validation` samples."""

    def __init__(self, samples: Samples, validation: Samples) -> None:
        self.samples = samples.concatenate(validation)
        self.rng = np.random.default_rng(0)
        self.is_validation = np.arange(len(self.samples)) >= len(samples)
        self.has_motion = self.samples.motion_rows >= 0
        self.usable_indices = np.flatnonzero(self.is_validation | self.has_motion)
        embeddings = self.samples.read_column("embeddings", self.usable_indices).float()
        self.embeddings = F.normalize(embeddings - embeddings.mean(0))
        self.weights = count_recording_samples(self.samples) ** -0.5

    def sample_key[T](self, probabilities: dict[T, float]) -> T:
        return list(probabilities)[self.rng.choice(len(probabilities), p=list(probabilities.values()))]

    def sample_index(self, indices: np.ndarray) -> int:
        """Return one of `indices`, with a lower probability for each sample of a long recording."""
        return int(self.rng.choice(indices, p=self.weights[indices] / self.weights[indices].sum()))

    def sample_shift(self) -> int:
        """Return a time shift of 1 to 2 s, in frames."""
        return int(self.rng.integers(MODEL_FPS, 2 * MODEL_FPS))

    def sample_partner(self, tiles: Sequence[Tile], similar: bool, is_allowed: np.ndarray) -> int | None:
        """Return the index of a sample in the mask `is_allowed` that shares no recording with `tiles`, or None.

        If `similar`, it resembles the first tile; otherwise it resembles none of them.
        """
        indices = [tile.index for tile in tiles]
        recording_ids = self.samples.recording_ids
        cosines = (self.embeddings[np.searchsorted(self.usable_indices, indices).tolist()] @ self.embeddings.T).numpy()
        is_candidate = (is_allowed & ~np.isin(recording_ids, recording_ids[indices]))[self.usable_indices]
        if similar:
            highest = np.sort(np.where(is_candidate, cosines[0], -1))[-NEIGHBOUR_COUNT:]
            is_candidate &= cosines[0] >= highest.clip(SAME_CLASS_SIMILARITY)[0]
        else:
            is_candidate &= cosines.max(0) < SAME_CLASS_SIMILARITY
        return self.sample_index(self.usable_indices[is_candidate]) if is_candidate.any() else None

    def read_row(self, column: str, index: int) -> Tensor:
        return self.samples.read_column(column, np.array([index]))[0]

    def compute_time_indices(self, tile: Tile, steps_per_frame: int) -> Tensor:
        """Return the indices of the cached frames or hops that `tile` plays. A short clip loops without its padding."""
        frame_count = self.read_row("audio", tile.index).shape[1] // HOPS_PER_FRAME
        has_motion = self.has_motion[tile.index]
        start, stop = find_motion_span(self.read_row("motion28", tile.index)) if has_motion else (0, frame_count)
        offsets = torch.arange(steps_per_frame * frame_count) + steps_per_frame * (tile.shift - start)
        return steps_per_frame * start + offsets % (steps_per_frame * (stop - start))

    def read_flow(self, tile: Tile, side: int, frames: slice) -> Tensor:
        """Return the flow of `tile` at a resolution of `side` pixels."""
        flow = self.read_row(f"motion{side}", tile.index)[self.compute_time_indices(tile, 1)[frames]]
        if tile.idle_gain is not None:
            flow[:, :TEXTURE] = flow[:, :TEXTURE] * tile.idle_gain
        return flow

    def read_power(self, tile: Tile) -> Tensor:
        """Return the mel power (bands, hops) of `tile`, scaled to a mean of 1."""
        power = self.read_row("audio", tile.index)[:, self.compute_time_indices(tile, HOPS_PER_FRAME)].float().exp()
        return power / power.mean()

    def build_scene(self, tiles: list[Tile], side: int, column_count: int, with_motion: bool) -> Scene:
        """Arrange `tiles` of `side` pixels in a grid."""
        frame_count = len(self.compute_time_indices(tiles[0], 1))
        trim = round(frame_count - AUDIO_SECONDS * MODEL_FPS) // 2 if self.rng.random() < SHORT_SCENE_PROBABILITY else 0
        frames = slice(trim, frame_count - trim)
        panels = [self.read_row("features", tile.index).float().permute(2, 0, 1) for tile in tiles]
        panels = [F.avg_pool2d(panel, PANEL_SIZE // side, ceil_mode=True) for panel in panels]
        tile_ids = _arrange_grid([torch.full(panels[0].shape[1:], index) for index in range(len(tiles))], column_count)
        tile_masks = tile_ids.flatten() == torch.arange(len(tiles))[:, None]
        flows = [
            _arrange_grid([self.read_flow(tile, flow_side, frames) for tile in tiles], column_count)
            for flow_side in ((side, side // 2) if with_motion else ())
        ]
        return Scene(tiles, frames, _arrange_grid(panels, column_count).permute(1, 2, 0), flows, tile_masks)

    def sample_scene(self) -> Scene:
        """Return a random layout of random clips that have motion."""
        is_allowed = self.has_motion
        if self.rng.random() < VALIDATION_PROBABILITY and (is_allowed & self.is_validation).any():
            is_allowed = is_allowed & self.is_validation
        side, row_count, column_count = self.sample_key(LAYOUT_PROBABILITIES)
        tiles = [Tile(self.sample_index(np.flatnonzero(is_allowed)))]
        for _ in range(row_count * column_count - 1):
            relation = self.sample_key(PARTNER_PROBABILITIES)
            index = None if relation == "shifted" else self.sample_partner(tiles, relation != "dissimilar", is_allowed)
            idle_gain = self.rng.uniform(0, MAX_IDLE_GAIN) if relation == "idle" else None
            if index is None:
                tiles.append(Tile(tiles[0].index, self.sample_shift(), idle_gain))
            else:
                tiles.append(Tile(index, 0, idle_gain))
        shuffled = [tiles[index] for index in self.rng.permutation(len(tiles))]
        return self.build_scene(shuffled, side, column_count, with_motion=True)

    def sample_sources(self, scene: Scene, mode: str) -> list[tuple[int | None, Tile]]:
        """Return the clips to mix in `mode`, each with its tile's index in `scene`, or None if it is off screen."""
        tiles = scene.tiles
        candidates = [index for index in self.rng.permutation(len(tiles)).tolist() if tiles[index].idle_gain is None]
        if mode in ("one", "two"):
            return [(index, tiles[index]) for index in candidates[: 2 if mode == "two" else 1]]
        if mode == "noise":
            return []
        if mode == "shifted" and len(tiles) == 1:
            return [(None, replace(tiles[0], shift=self.sample_shift()))]
        is_allowed = self.is_validation if mode == "dissimilar" else self.has_motion
        partner = self.sample_partner([tiles[candidates[0]], *tiles], mode != "dissimilar", is_allowed)
        return [] if partner is None else [(None, Tile(partner))]

    def sample_substitute(self, tile: Tile) -> Tile:
        """Return the clip whose audio stage 1 is given for `tile`: see SUBSTITUTE_PROBABILITY."""
        if self.is_validation[tile.index] or self.rng.random() >= SUBSTITUTE_PROBABILITY:
            return tile
        partner = self.sample_partner([tile], True, self.has_motion)
        return tile if partner is None else Tile(partner)

    def sample_soundtrack(self, scene: Scene, mode: str, augment: bool) -> Soundtrack:
        """Mix audio for `scene` in a `mode` of SOUNDTRACK_PROBABILITIES. `augment` allows gating and a lag."""
        rng = self.rng
        sources = self.sample_sources(scene, mode)
        hop_count = len(self.compute_time_indices(scene.tiles[0], HOPS_PER_FRAME))
        gate = _sample_gate(rng, hop_count) if augment and rng.random() <= GATE_PROBABILITY else None
        lag = int(rng.integers(-MAX_LAG, MAX_LAG + 1)) if augment and rng.random() <= LAG_PROBABILITY else 0
        noise = synthesise_audio(torch.empty(1))[0].repeat(1, math.ceil(hop_count / WINDOW_HOPS))[:, :hop_count]
        power = noise * 10 ** rng.uniform(-5 if gate is None else -3, -1.3)
        stage1_power = power
        labels = torch.zeros(len(scene.tiles), hop_count, dtype=torch.long)
        for tile_index, tile in sources:
            source_gate = torch.ones(hop_count) if gate is None else gate
            source_power = self.read_power(replace(tile, shift=tile.shift - lag))
            gain = source_gate * 10 ** rng.uniform(-0.3, 0.3)
            power = power + source_power * gain
            stage1_power = stage1_power + self.read_power(self.sample_substitute(tile)) * gain
            if tile_index is not None:
                labels[tile_index] = _compute_labels(source_power, source_gate)
            if gate is not None:  # the next source alternates with this one, with some overlap
                overlap = int(rng.integers(HOPS_PER_SECOND // 2))
                gate = F.max_pool1d(1 - gate[None], 2 * overlap + 1, 1, overlap)[0]
        hops = slice(HOPS_PER_FRAME * scene.frames.start, HOPS_PER_FRAME * scene.frames.stop)
        return Soundtrack(
            power=F.pad(power[:, hops], [MARGIN_HOPS, MARGIN_HOPS]) + 1e-10,
            stage1_power=F.pad(stage1_power[:, hops], [MARGIN_HOPS, MARGIN_HOPS]) + 1e-10,
            labels=labels[:, hops][:, HOPS_PER_FRAME * scene.query_indices],
        )
