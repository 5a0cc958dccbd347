"""Linking the objects of successive keyframes into tracks, by their positions and, if known, their appearance."""

import numpy as np

BLUR_FRACTION = 0.2  # width of the box blur applied before masks are compared, as a fraction of the short side
MIN_LINK_SCORE = 0.2  # from which two objects may be linked; without appearance, the score is their overlap
APPEARANCE_WEIGHT = 4.0  # adds the cosine of two objects' features to the score
NEUTRAL_COSINE = 0.86  # at which appearance neither raises nor lowers the score
GAP_PENALTY = 0.1  # for a track that the previous keyframe does not show
NO_TRACK = -1


def compute_mask_descriptors(heatmaps: np.ndarray) -> np.ndarray:
    """Return `heatmaps` (K, h, w) as blurred masks (K, h * w) of unit norm, whose dot products measure overlap."""
    masks = (heatmaps > heatmaps.max((1, 2), keepdims=True) / 2).astype(np.float32)
    radius = BLUR_FRACTION * min(heatmaps.shape[1:]) / 2
    row_blur, column_blur = (np.abs(np.arange(side) - np.arange(side)[:, None]) <= radius for side in masks.shape[1:])
    blurred = (row_blur @ masks @ column_blur).reshape(len(heatmaps), -1)
    return blurred / np.maximum(np.linalg.norm(blurred, axis=1, keepdims=True), 1e-6)


def match_greedily(scores: np.ndarray, min_score: float) -> dict[int, int]:
    """Return a one-to-one map from rows to columns of `scores`, taken in descending order down to `min_score`."""
    matches: dict[int, int] = {}
    for flat_index in np.argsort(-scores, axis=None, kind="stable").tolist():
        row, column = divmod(flat_index, scores.shape[1])
        if scores[row, column] < min_score:
            break
        if row not in matches and column not in matches.values():
            matches[row] = column
    return matches


def link_objects(
    heatmaps: np.ndarray, appearances: np.ndarray | None = None, confidences: np.ndarray | None = None
) -> np.ndarray:
    """Return the track index (N, K) of K objects on each of N keyframes, or NO_TRACK for an empty heatmap.

    `heatmaps` are (N, K, h, w), and `appearances` unit feature vectors (N, K, C). Each object is compared with the
    latest observation of every track, so a track survives keyframes that miss its object. Objects with high
    `confidences` (N, K) are linked first, so that a duplicate detection cannot take their link.
    """
    descriptors = np.stack([compute_mask_descriptors(objects) for objects in heatmaps])
    track_indices = np.full(heatmaps.shape[:2], NO_TRACK)
    latest: list[tuple[int, int]] = []  # each track's last (keyframe, object)
    for keyframe in range(len(heatmaps)):
        objects = np.flatnonzero(descriptors[keyframe].any(1))
        keyframes, indices = np.array(latest, int).reshape(-1, 2).T
        scores = descriptors[keyframe, objects] @ descriptors[keyframes, indices].T
        scores -= GAP_PENALTY * (keyframes < keyframe - 1)
        if appearances is not None:
            cosines = appearances[keyframe, objects] @ appearances[keyframes, indices].T
            scores += APPEARANCE_WEIGHT * (cosines - NEUTRAL_COSINE)
        if confidences is not None:
            scores *= 1 + (scores >= MIN_LINK_SCORE) * np.outer(
                confidences[keyframe, objects], confidences[keyframes, indices]
            )
        matches = match_greedily(scores, MIN_LINK_SCORE)
        for row, index in enumerate(objects.tolist()):
            track = matches.get(row, len(latest))
            latest[track : track + 1] = [(keyframe, index)]
            track_indices[keyframe, index] = track
    return track_indices
