"""Localisation scores: upsampling, thresholding, matching maps to sources, pooling, and the centre control.

Shapes: N scenes of H × W pixels, each with S sources and K maps of h × w cells.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from core.files import InputError

Window = tuple[slice, slice]  # the rows and columns of a panel in its scene

METRIC_TITLES = {
    "cap": "CAP",
    "piap": "PIAP",
    "ciou@0.1": "CIoU@0.1",
    "ciou@0.3": "CIoU@0.3",
    "ciou@0.5": "CIoU@0.5",
    "auc": "AUC",
}
AUC_THRESHOLDS = np.arange(21) / 20
CIOU_THRESHOLDS = (0.1, 0.3, 0.5)
CENTRE_SIGMA_PIXELS = 64
BOOTSTRAP_COUNT = 1000
CUBIC_COEFFICIENT = -0.75  # the parameter of Keys' kernel in torch and OpenCV
UPSAMPLE_DESCRIPTIONS = {"bicubic": "bicubically", "bilinear": "bilinearly"}
THRESHOLD_DESCRIPTIONS = {
    "minmax": "min-max scaled and thresholded at {level:g}",
    "max": "thresholded at {level:g} of their maximum",
    "median": "thresholded at their median",
    "truth": "thresholded to the area of the ground truth",
}


@dataclass(frozen=True)
class Protocol:
    """The scoring conventions. The defaults are those of the authors' scripts."""

    threshold: str = "minmax"  # a key of THRESHOLD_DESCRIPTIONS
    level: float = 0.6  # the binarisation threshold of "minmax" and "max"
    source_wise: bool = False  # crop each map to its source's panel
    per_scene: bool = False  # average within each scene before pooling
    upsample: str = "bicubic"  # a key of UPSAMPLE_DESCRIPTIONS

    def __post_init__(self) -> None:
        for name, choices in {"threshold": THRESHOLD_DESCRIPTIONS, "upsample": UPSAMPLE_DESCRIPTIONS}.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name}: expected one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not 0 <= self.level <= 1:
            raise InputError(f"level: expected a number from 0 to 1, not {self.level}")

    def __str__(self) -> str:
        region = "source-wise (maps cropped to the source's panel)" if self.source_wise else "frame-wise"
        upsampling = UPSAMPLE_DESCRIPTIONS[self.upsample]
        rule = THRESHOLD_DESCRIPTIONS[self.threshold].format(level=self.level)
        unit = "scenes" if self.per_scene else "sources"
        return f"{region}; maps upsampled {upsampling}, {rule}; Hungarian matching on IoU; pooled over {unit}"


class SceneScores(NamedTuple):
    """The scores of one scene, as fractions. Each array has one entry for each source."""

    ious: np.ndarray
    average_precisions: np.ndarray
    map_indices: np.ndarray  # the map that is matched to each source
    piap: float | None  # None for a subset of the scene's sources

    def select_source(self, index: int) -> SceneScores:
        """Return the scores of the source at `index` alone."""
        return SceneScores(self.ious[[index]], self.average_precisions[[index]], self.map_indices[[index]], None)


@cache
def _plan_interpolation(input_size: int, output_size: int, mode: str) -> list[tuple[int, slice, np.ndarray]]:
    """Group the output rows by the input row above them. Return that row, the output rows and their weights (n, 4).

    The weights apply to the four nearest input rows. That of the row above is 1, since the other three rows enter
    as differences from it. A constant region therefore stays exactly constant, and ties remain ties.
    """
    positions = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    upper_rows = np.floor(positions).astype(int)
    distances = np.abs((positions - upper_rows)[:, None] - [-1, 0, 1, 2])
    if mode == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:
        inner = np.polyval([CUBIC_COEFFICIENT + 2, -CUBIC_COEFFICIENT - 3, 0, 1], distances)
        outer = CUBIC_COEFFICIENT * np.polyval([1, -5, 8, -4], distances)
        weights = np.where(distances <= 1, inner, outer)
    weights[:, 1] = 1
    groups = zip(*np.unique(upper_rows, return_index=True, return_counts=True), strict=True)
    return [(int(row), slice(start, start + count), weights[start : start + count]) for row, start, count in groups]


def _interpolate_rows(maps: np.ndarray, row_count: int, mode: str) -> np.ndarray:
    """Interpolate (K, h, w) to (K, row_count, w), in matrix products small enough for BLAS to use one thread."""
    plan = _plan_interpolation(maps.shape[1], row_count, mode)
    neighbour_rows = np.add.outer([row for row, _, _ in plan], [-1, 0, 1, 2])
    neighbours = maps.take(neighbour_rows, 1, mode="clip")  # (K, groups, 4, w)
    upper = neighbours[:, :, 1:2]
    neighbours[:, :, :1] -= upper
    neighbours[:, :, 2:] -= upper
    output = np.empty((len(maps), row_count, maps.shape[2]), maps.dtype)
    for group_index, (_, rows, weights) in enumerate(plan):
        np.matmul(weights, neighbours[:, group_index], out=output[:, rows], dtype=maps.dtype)
    return output


def upsample_maps(maps: np.ndarray, shape: tuple[int, ...], mode: str = Protocol.upsample) -> np.ndarray:
    """Resize (K, h, w) to (K, *shape) by "bicubic" or "bilinear", as torch does with `align_corners=False`."""
    maps = np.asarray(maps, np.float64 if maps.dtype == np.float64 else np.float32)
    if maps.shape[1:] == shape:
        return maps
    return _interpolate_rows(_interpolate_rows(maps.mT, shape[1], mode).mT, shape[0], mode)


def normalise_heatmap(heatmap: np.ndarray) -> np.ndarray:
    """Return `heatmap` min-max scaled to [0, 1]. A constant map becomes zero."""
    scaled = heatmap - heatmap.min()
    scaled /= scaled.max() or 1
    return scaled


def binarise_heatmap(heatmap: np.ndarray, protocol: Protocol, area: int = 0) -> np.ndarray:
    """Return the mask of `heatmap`, which is empty if it is constant. The "truth" rule keeps `area` pixels."""
    minimum = heatmap.min()
    maximum = heatmap.max()
    if minimum == maximum:
        return np.zeros(heatmap.shape, bool)
    if protocol.threshold == "median":
        return heatmap > np.median(heatmap)
    if protocol.threshold == "truth":
        return (heatmap >= np.partition(heatmap, -area, axis=None)[-area]) & (heatmap > minimum)
    if protocol.threshold == "max":
        return heatmap >= protocol.level * maximum
    scaled = heatmap - minimum
    scaled /= maximum - minimum
    return scaled >= protocol.level


def compute_iou(mask: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the intersection over union of two boolean masks, or 0 if both are empty."""
    return int(np.count_nonzero(mask & ground_truth)) / max(1, int(np.count_nonzero(mask | ground_truth)))


def compute_average_precision(heatmap: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the pixel average precision of the float `heatmap`, with ties treated as in scikit-learn.

    Non-negative floats are ordered like their bit patterns. Shifting out the sign bit makes room for the label, so
    one integer sort replaces an argsort, and places the positive pixels first in each group of ties.
    """
    keys = (heatmap - heatmap.min()).ravel().view(f"u{heatmap.itemsize}")
    keys <<= 1
    keys |= ~ground_truth.ravel()
    keys.sort()
    positive_ranks = np.flatnonzero(keys.astype(np.uint8) & 1 == 0)
    positive_keys = keys[positive_ranks]
    is_boundary = np.ones(len(positive_keys) + 1, bool)
    np.not_equal(positive_keys[1:], positive_keys[:-1], out=is_boundary[1:-1])
    boundaries = np.flatnonzero(is_boundary)
    tie_starts = boundaries[:-1]
    precision = (len(positive_keys) - tie_starts) / (len(keys) - positive_ranks[tie_starts])
    precision *= boundaries[1:] - tie_starts
    return float(precision.sum() / len(positive_keys))


def score_scene(
    maps: np.ndarray, ground_truths: np.ndarray, windows: Sequence[Window], protocol: Protocol
) -> SceneScores:
    """Score `maps` (K, h, w) against non-empty boolean `ground_truths` (S, H, W). If K < S, the last map is repeated.

    `windows` are the sources' panels, which only a source-wise protocol uses.
    """
    heatmaps = upsample_maps(maps, ground_truths.shape[1:], protocol.upsample)
    if not protocol.source_wise:
        windows = [(slice(None), slice(None))] * len(ground_truths)
    masks_depend_on_source = protocol.source_wise or protocol.threshold == "truth"
    ious = np.empty((len(ground_truths), len(heatmaps)))
    for source_index, (ground_truth, window) in enumerate(zip(ground_truths, windows, strict=True)):
        if source_index == 0 or masks_depend_on_source:
            area = int(np.count_nonzero(ground_truth))
            masks = [binarise_heatmap(heatmap[window], protocol, area) for heatmap in heatmaps]
        ious[source_index] = [compute_iou(mask, ground_truth[window]) for mask in masks]
    candidates = np.arange(max(ious.shape)).clip(max=len(heatmaps) - 1)
    source_indices, candidate_indices = linear_sum_assignment(ious[:, candidates], maximize=True)
    map_indices = candidates[candidate_indices]
    average_precisions = [
        compute_average_precision(heatmaps[map_index][window], ground_truth[window])
        for map_index, ground_truth, window in zip(map_indices, ground_truths, windows, strict=True)
    ]
    combined = normalise_heatmap(heatmaps[0])  # the sum ranks pixels as the mean does
    for heatmap in heatmaps[1:]:
        combined += normalise_heatmap(heatmap)
    piap = compute_average_precision(combined, ground_truths.any(0))
    return SceneScores(ious[source_indices, map_indices], np.array(average_precisions), map_indices, piap)


def summarise_scores(scene_scores: Sequence[SceneScores], per_scene: bool = False) -> dict[str, Any]:
    """Pool `scene_scores` into the metrics in percent, with their counts and 95% bootstrap intervals over scenes.

    PIAP is a mean over scenes. The other metrics are means over sources or, if `per_scene`, over scene means.
    """

    def concatenate_units(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([array.mean(keepdims=True) if per_scene else array for array in arrays])

    ious = concatenate_units(scores.ious for scores in scene_scores)
    unit_counts = np.array([1 if per_scene else len(scores.ious) for scores in scene_scores])
    values = {
        "cap": concatenate_units(scores.average_precisions for scores in scene_scores),
        **{f"ciou@{threshold}": (ious >= threshold).astype(float) for threshold in CIOU_THRESHOLDS},
        "auc": np.trapezoid((ious[:, None] >= AUC_THRESHOLDS).astype(float), AUC_THRESHOLDS),
    }
    scene_starts = unit_counts.cumsum() - unit_counts
    fractions = {metric: (np.add.reduceat(value, scene_starts), unit_counts) for metric, value in values.items()}
    scene_count = len(scene_scores)
    if scene_scores[0].piap is not None:
        fractions["piap"] = (np.array([scores.piap for scores in scene_scores]), np.ones(scene_count, int))
    metrics = [metric for metric in METRIC_TITLES if metric in fractions]
    terms = np.array([fractions[metric] for metric in metrics])  # (metrics, numerator or denominator, scenes)

    rng = np.random.default_rng(0)
    totals = [terms.sum(2)]
    for _ in range(BOOTSTRAP_COUNT):
        totals.append(terms @ np.bincount(rng.integers(scene_count, size=scene_count), minlength=scene_count))
    numerators, denominators = np.array(totals).transpose(2, 0, 1)
    percentages = 100 * numerators / denominators
    intervals = np.percentile(percentages[1:], [2.5, 97.5], axis=0).T
    return dict(zip(metrics, percentages[0].tolist(), strict=True)) | {
        "sources": sum(len(scores.ious) for scores in scene_scores),
        "scenes": scene_count,
        "interval95": dict(zip(metrics, intervals.tolist(), strict=True)),
    }


def check_maps(maps: np.ndarray, source_count: int, scene_shape: tuple[int, ...], name: str) -> None:
    """Refuse one scene's `maps` (K, h, w) if their score would be misleading. `name` starts the error message."""
    if len(maps) > source_count:
        raise InputError(
            f"{name}: has {len(maps)} maps for {source_count} sources, and spare maps raise the IoU;"
            " give one map for each source, with the axes (scenes, maps, h, w)"
        )
    height, width = maps.shape[1:]
    if height != width and height * scene_shape[0] == width * scene_shape[1]:
        raise InputError(
            f"{name}: its {height} × {width} maps are transposed relative to the {scene_shape[0]} × {scene_shape[1]}"
            " scene; give the axes (scenes, maps, h, w)"
        )
    if not np.isfinite(maps).all():
        raise InputError(f"{name}: contains NaN or infinity")


def _to_array(values: Any) -> np.ndarray:
    """Convert an array-like, or a tensor of any device and dtype, without importing torch."""
    return values.detach().cpu().float().numpy() if hasattr(values, "detach") else np.asarray(values)


def score_maps(
    maps: Iterable[Any],
    ground_truths: Iterable[Any],
    *,
    threshold: str = Protocol.threshold,
    level: float = Protocol.level,
    upsample: str = Protocol.upsample,
    per_scene: bool = False,
) -> dict[str, Any]:
    """Score `maps` (N, K, h, w) against binary `ground_truths` (N, S, H, W), with K <= S, as `eval` does.

    Both are arrays, tensors or iterables of scenes. The keywords are the options of `eval`. Sources with empty ground
    truth are left out. Returns each metric in percent, the counts "sources" and "scenes", and "interval95".
    """
    protocol = Protocol(threshold, level, per_scene=per_scene, upsample=upsample)
    scene_scores = []
    for index, pair in enumerate(zip(maps, ground_truths, strict=True)):
        scene_maps, masks = map(_to_array, pair)
        if scene_maps.ndim != 3 or masks.ndim != 3 or not scene_maps.size:
            shapes = f"{scene_maps.shape} and {masks.shape}"
            raise InputError(f"scene {index}: expected maps (K, h, w) and ground truths (S, H, W), not {shapes}")
        check_maps(scene_maps, len(masks), masks.shape[1:], f"maps[{index}]")
        if masks.dtype != bool and np.any((masks != 0) & (masks != 1)):
            raise InputError(f"ground_truths[{index}]: expected booleans, or only the values 0 and 1")
        if masks.any():
            scene_scores.append(score_scene(scene_maps, masks[masks.any((1, 2))].astype(bool), [], protocol))
    if not scene_scores:
        raise InputError("ground_truths: every mask is empty")
    return summarise_scores(scene_scores, per_scene)


def create_centre_maps(shape: tuple[int, ...], panel_size: int, source_count: int) -> np.ndarray:
    """Return the centre control (K, *shape): a Gaussian on each of the first max(2, source_count) panels.

    In a scene of one panel, `source_count` Gaussians are spaced evenly across its width.
    """
    column_count = shape[1] // panel_size
    if column_count == 1:
        centres = [((index + 0.5) / source_count, 0.5) for index in range(source_count)]
    else:
        centres = [(index % column_count + 0.5, index // column_count + 0.5) for index in range(max(2, source_count))]
    y, x = np.ogrid[: shape[0], : shape[1]]
    squared_distances = [
        (x + 0.5 - panel_size * column) ** 2 + (y + 0.5 - panel_size * row) ** 2 for column, row in centres
    ]
    return np.exp(-np.stack(squared_distances) / (2 * CENTRE_SIGMA_PIXELS**2)).astype(np.float32)
