"""Shot detection, and the splitting of shots into chunks. Frame indices count a video's frames at MODEL_FPS."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np

from media import FRAMES_PER_TIMESTEP, MODEL_FPS
from media.framing import create_thumbnail, is_blank_thumbnail

CHUNK_FRAMES = 16 * MODEL_FPS  # analysed at a time
CONTEXT_FRAMES = 2 * MODEL_FPS  # given to the model on either side of a chunk
WINDOW_RADIUS = MODEL_FPS + 1  # frames on either side that can affect the detection of a cut
MIN_SHOT_FRAMES = 6
MAX_REPEAT_CHANGE = 0.005  # a frame that changes by no more than this repeats the previous one
MIN_CUT_CHANGE = 0.35
MIN_CUT_RATIO = 2.5  # of a cut's change to the largest neighbouring change
NEIGHBOUR_CHANGE_COUNT = 4  # on either side of a cut
DISSOLVE_HALF_LENGTHS = 4, 6, 9, 13  # frames
MAX_DISSOLVE_SIMILARITY = 0.2  # cosine between the gradients at the two ends of a dissolve
MIN_SHOT_SIMILARITY_MARGIN = 0.35  # by which the cosine within each shot must exceed that
MIN_EXPLAINED_FRACTION = 0.65  # of the middle frame's gradients, by a mix of the two ends
MIN_BLEND_WEIGHT = 0.3  # of each end in that mix


class FrameFeatures(NamedTuple):
    """A frame and its features, normalised for brightness and contrast so that dark and bright shots compare."""

    image: np.ndarray
    change: float  # mean absolute difference from the last frame that was not blank
    gradients: np.ndarray | None  # of unit norm; None if the frame is blank


def extract_frame_features(images: Iterable[np.ndarray]) -> Iterator[FrameFeatures]:
    """Yield the features of each of the consecutive RGB `images`."""
    previous = None
    for image in images:
        thumbnail = create_thumbnail(image)
        if is_blank_thumbnail(thumbnail):
            yield FrameFeatures(image, 0.0, None)
            continue
        thumbnail = (thumbnail - thumbnail.mean()) / thumbnail.std()
        grey = thumbnail @ np.ones(3, np.float32)
        gradients = np.concatenate([(grey[1:] - grey[:-1]).ravel(), (grey[:, 1:] - grey[:, :-1]).ravel()])
        change = 0.0 if previous is None else float(np.abs(thumbnail - previous).mean())
        yield FrameFeatures(image, change, gradients / (np.linalg.norm(gradients) + 1e-6))
        previous = thumbnail


def is_hard_cut(window: Sequence[FrameFeatures]) -> bool:
    """Return whether the centre of `window` has an isolated large change. A flash or a fast pan has several."""
    change = window[WINDOW_RADIUS].change
    if change < MIN_CUT_CHANGE:
        return False
    neighbour_changes: list[float] = []
    for side in window[WINDOW_RADIUS - 1 :: -1], window[WINDOW_RADIUS + 1 :]:
        changes = (frame.change for frame in side if frame.change > MAX_REPEAT_CHANGE)
        neighbour_changes += islice(changes, NEIGHBOUR_CHANGE_COUNT)
    return change > MIN_CUT_RATIO * max(neighbour_changes, default=0)


def is_dissolve(frames: Sequence[FrameFeatures]) -> bool:
    """Return whether the middle of five evenly spaced `frames` blends two dissimilar shots that are each stable."""
    gradients = [frame.gradients for frame in frames if frame.gradients is not None]
    if len(gradients) < len(frames):
        return False
    first, before, middle, after, last = gradients
    end_similarity = before @ after
    if end_similarity > MAX_DISSOLVE_SIMILARITY:
        return False
    if min(first @ before, after @ last) < end_similarity + MIN_SHOT_SIMILARITY_MARGIN:
        return False
    # Least-squares weights of `before` and `after` in `middle`.
    before_similarity = middle @ before
    after_similarity = middle @ after
    determinant = 1 - end_similarity**2 + 1e-6
    before_weight = (before_similarity - end_similarity * after_similarity) / determinant
    after_weight = (after_similarity - end_similarity * before_similarity) / determinant
    explained_fraction = before_weight * before_similarity + after_weight * after_similarity
    return bool(after_weight >= before_weight >= MIN_BLEND_WEIGHT and explained_fraction > MIN_EXPLAINED_FRACTION)


def detect_cuts(images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each image and whether a shot starts with it: at a hard cut, after a fade, or midway through a dissolve."""
    padding = [FrameFeatures(np.empty(0), 0.0, None)] * WINDOW_RADIUS
    stream = chain(padding, extract_frame_features(images), padding)
    frames_since_cut = WINDOW_RADIUS
    window = list(islice(stream, 2 * WINDOW_RADIUS))
    for features in stream:
        window = [*window[-2 * WINDOW_RADIUS :], features]
        dissolves = (is_dissolve(window[WINDOW_RADIUS - 2 * step :: step][:5]) for step in DISSOLVE_HALF_LENGTHS)
        is_cut = frames_since_cut >= MIN_SHOT_FRAMES and is_hard_cut(window)
        is_cut = is_cut or (frames_since_cut >= WINDOW_RADIUS and any(dissolves))
        frames_since_cut = 0 if is_cut else frames_since_cut + 1
        yield window[WINDOW_RADIUS].image, is_cut


@dataclass(frozen=True)
class Chunk:
    """Consecutive frames of one shot."""

    shot: int
    first_index: int  # the frame index of images[0]
    images: list[np.ndarray]
    output_range: range  # the frame indices to report; the other images are context

    @property
    def timesteps(self) -> list[range]:
        """`output_range`, split at the multiples of FRAMES_PER_TIMESTEP."""
        first = self.output_range.start
        starts = [index for index in self.output_range if index % FRAMES_PER_TIMESTEP == 0 or index == first]
        return [range(start, stop) for start, stop in pairwise([*starts, self.output_range.stop])]


def get_first_frame_index(start: float) -> int:
    """Return where to start decoding, so that the chunk at the second `start` is the same as in a run from zero."""
    # A shot that ends within CONTEXT_FRAMES of a chunk boundary is not split there.
    boundary = (math.floor(start * MODEL_FPS) - CONTEXT_FRAMES) // CHUNK_FRAMES * CHUNK_FRAMES
    return max(0, boundary - CONTEXT_FRAMES - WINDOW_RADIUS)


def split_into_chunks(images: Iterable[np.ndarray], first_index: int = 0) -> Iterator[Chunk]:
    """Yield chunks of `images`, which start at frame `first_index`, split at cuts and at multiples of CHUNK_FRAMES."""
    shot = 0
    output_start = first_index
    buffer: list[np.ndarray] = []
    for index, (image, is_cut) in enumerate(detect_cuts(images), first_index):
        if is_cut and buffer:
            yield Chunk(shot, first_index, buffer, range(output_start, index))
            shot += 1
            first_index = index
            output_start = index
            buffer = []
        elif (index - CONTEXT_FRAMES) % CHUNK_FRAMES == 0 and len(buffer) > 2 * CONTEXT_FRAMES:
            yield Chunk(shot, first_index, buffer, range(output_start, index - CONTEXT_FRAMES))
            first_index = index - 2 * CONTEXT_FRAMES
            output_start = index - CONTEXT_FRAMES
            buffer = buffer[-2 * CONTEXT_FRAMES :]
        buffer.append(image)
    if buffer:
        yield Chunk(shot, first_index, buffer, range(output_start, first_index + len(buffer)))
