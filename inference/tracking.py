"""Tracking: interpolates the objects of key frames to every timestep, and gives each track an id within its shot."""

from itertools import pairwise

import numpy as np

from core.linking import NO_TRACK, compute_mask_descriptors, link_objects, match_greedily

MIN_ID_OVERLAP = 0.5  # for a new track to take the id of one that is no longer in view
MAX_IDS = 16  # per shot; beyond it, a new source takes the least recently used id


def compute_centroids(weights: np.ndarray) -> np.ndarray:
    """Return the row and column (..., 2) of the centre of mass of each of `weights` (..., h, w)."""
    marginals = weights.sum(-1), weights.sum(-2)
    return np.stack([marginal @ np.arange(marginal.shape[-1]) / marginal.sum(-1) for marginal in marginals], -1)


def shift_heatmap(heatmap: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return `heatmap` (h, w) translated by `offset` (rows, columns), rounded to whole cells and filled with zeros."""
    row_offset = round(offset[0])
    column_offset = round(offset[1])
    margin = max(abs(row_offset), abs(column_offset))
    shifted = np.pad(heatmap, margin)[margin - row_offset :, margin - column_offset :]
    return shifted[: heatmap.shape[0], : heatmap.shape[1]]


class KeyFrameObjects:
    """The objects on a chunk's N key frames, which can be interpolated along their tracks to any of its T timesteps.

    `key_timesteps` (N,) are the key frames' timesteps, `heatmaps` are (N, K, h, w) and `confidences` (N, K, T).
    Without `track_indices` (N, K) from the model, objects are linked by overlap. An `object_index` counts the objects
    of the key frame that is nearest to the timestep.
    """

    def __init__(
        self,
        key_timesteps: list[int],
        heatmaps: np.ndarray,
        confidences: np.ndarray,
        track_indices: np.ndarray | None = None,
    ) -> None:
        self.key_timesteps = np.array(key_timesteps)
        if track_indices is None:
            track_indices = link_objects(heatmaps, confidences=confidences.max(2))
        self.track_indices = track_indices
        is_present = (self.track_indices != NO_TRACK) & (heatmaps.max((2, 3)) > 0)
        self.heatmaps = heatmaps * is_present[..., None, None]
        self.confidences = confidences * is_present[..., None]
        self.centroids = compute_centroids(heatmaps**2 + 1e-12)
        self.links: dict[tuple[int, int], dict[int, int]] = {}  # (key frame, neighbour) -> object -> linked object
        for previous, current in pairwise(range(len(heatmaps))):
            is_linked = (self.track_indices[previous, :, None] == self.track_indices[current]) & is_present[current]
            pairs = np.argwhere(is_linked).tolist()
            self.links[previous, current] = {pair[0]: pair[1] for pair in pairs}
            self.links[current, previous] = {pair[1]: pair[0] for pair in pairs}

    def _find_neighbours(self, timestep: int) -> tuple[int, int, float]:
        """Return the key frame nearest to `timestep`, the one on its other side, and the latter's weight."""
        distances = np.abs(self.key_timesteps - timestep)
        near = int(distances.argmin())
        far = int(np.clip(near + np.sign(timestep - self.key_timesteps[near]), 0, len(distances) - 1))
        return near, far, 0.0 if far == near else distances[near] / (distances[near] + distances[far])

    def interpolate_confidences(self, timestep: int) -> np.ndarray:
        """Return the confidences (K,) at `timestep`, blended between linked objects."""
        near, far, weight = self._find_neighbours(timestep)
        confidences = self.confidences[near, :, timestep].copy()
        for index, linked_index in self.links.get((near, far), {}).items():
            confidences[index] += weight * (self.confidences[far, linked_index, timestep] - confidences[index])
        return confidences

    def get_track_indices(self, timestep: int) -> list[int]:
        """Return the track of each object at `timestep`."""
        near, _, _ = self._find_neighbours(timestep)
        return self.track_indices[near].tolist()

    def interpolate_heatmap(self, timestep: int, object_index: int) -> np.ndarray:
        """Return the object's heatmap (h, w): its own on both key frames, moved to its interpolated centroid."""
        near, far, weight = self._find_neighbours(timestep)
        heatmap = self.heatmaps[near, object_index]
        linked_index = self.links.get((near, far), {}).get(object_index)
        if linked_index is not None:
            displacement = self.centroids[far, linked_index] - self.centroids[near, object_index]
            near_heatmap = shift_heatmap(heatmap, weight * displacement)
            far_heatmap = shift_heatmap(self.heatmaps[far, linked_index], (weight - 1) * displacement)
            heatmap = (1 - weight) * near_heatmap + weight * far_heatmap
        return heatmap / max(heatmap.max(), 1e-6)


class Tracker:
    """Assigns ids to the tracks of one shot, in the order in which they are first reported."""

    def __init__(self) -> None:
        self.objects: KeyFrameObjects | None = None  # of the current chunk
        self.track_ids: dict[int, int] = {}  # track of the current chunk -> id
        self.descriptors: dict[int, np.ndarray] = {}  # id -> its last reported mask, least recent first

    def start_chunk(self, objects: KeyFrameObjects) -> None:
        """Pass the ids on the previous chunk's last key frame to the objects on the first key frame of `objects`."""
        track_ids = {}
        if self.objects:
            last, first = link_objects(np.stack([self.objects.heatmaps[-1], objects.heatmaps[0]]))
            for earlier, later in np.argwhere((last[:, None] == first) & (first != NO_TRACK)):
                if (source_id := self.track_ids.get(self.objects.track_indices[-1, earlier])) is not None:
                    track_ids[int(objects.track_indices[0, later])] = source_id
        self.objects = objects
        self.track_ids = track_ids

    def assign_ids(self, heatmaps: list[np.ndarray], tracks: list[int], visible_tracks: list[int]) -> list[int]:
        """Return the ids of the reported `tracks`, whose `heatmaps` are (h, w), at a timestep with `visible_tracks`.

        A new track takes the id of a track that is out of view and was last reported in the same position.
        """
        if not tracks:
            return []
        descriptors = dict(zip(tracks, compute_mask_descriptors(np.stack(heatmaps)), strict=True))
        for track in (track for track in tracks if track not in self.track_ids):
            visible_ids = {self.track_ids.get(visible_track) for visible_track in visible_tracks}
            hidden_ids = [source_id for source_id in self.descriptors if source_id not in visible_ids]
            overlaps = np.array([[descriptors[track] @ self.descriptors[source_id] for source_id in hidden_ids]])
            matched_ids = [hidden_ids[column] for column in match_greedily(overlaps, MIN_ID_OVERLAP).values()]
            unused_ids = range(len(self.descriptors), MAX_IDS)
            source_id = [*matched_ids, *unused_ids, *hidden_ids][0]
            self.track_ids = {other: its_id for other, its_id in self.track_ids.items() if its_id != source_id}
            self.track_ids[track] = source_id
            self.descriptors[source_id] = descriptors[track]
        for track in tracks:
            del self.descriptors[self.track_ids[track]]
            self.descriptors[self.track_ids[track]] = descriptors[track]
        return [self.track_ids[track] for track in tracks]
