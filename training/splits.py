"""The training set: which clips of --data are excluded, which are trained on, and which are used for validation."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from core.clips import Clip
from core.devices import log_message
from core.exclusions import remove_test_clips
from core.files import InputError, get_default_cache_directory
from core.identity import ClipIdentity, ClipSet, DataSelection, group_recordings
from core.lists import find_clips, read_list, select_clips
from core.model import Model, Samples
from media.demo import is_demo_video
from media.fingerprints import SHORT_DIGEST_LENGTH
from media.images import is_image
from training.cache import CachedClips, CacheEntry, Failure
from training.features import (
    create_feature_cache,
    create_fingerprint_cache,
    create_motion_cache,
)

MIN_VALIDATION_SIZE = 8  # samples
MAX_VALIDATION_SIZE = 1024  # samples
MIN_RECORDING_COUNT = 10  # with fewer, validation takes the end of each long recording instead of whole recordings
MAX_VALIDATION_FRACTION = 0.2  # of the recordings, or of the duration of each
MAX_MOTION_SAMPLES = 2048  # 6 GB of cached motion, which is enough for the small synchrony network


@dataclass(frozen=True)
class TrainingSet:
    """The cached samples of a run, and what its checkpoint records about them."""

    samples: Samples
    validation_samples: Samples | None
    validation_clips: list[Clip]  # one for each validation sample
    identities: list[ClipIdentity]
    skipped: list[Failure]
    is_demo: bool
    digest: str  # changes when the clips do
    selection: DataSelection  # with its exclusions resolved


def compute_data_digest(entries: Sequence[CacheEntry]) -> str:
    """Return the digest that --resume compares. Its first half is format 2's, which covers only the visual files."""
    visual_files = [(entry.clip.id, entry.visual_digest[:SHORT_DIGEST_LENGTH]) for entry in entries]
    contents = [(entry.content_digest, entry.clip.time, entry.clip.start) for entry in entries]
    return "".join(hashlib.md5(repr(part).encode()).hexdigest() for part in (visual_files, contents))


def remove_silent_clips(cached: CachedClips, data_path: Path) -> CachedClips:
    """Move the clips with no audible sample to `failures`. Raise InputError, naming `data_path`, if most are silent."""
    rows = np.array([row for entry in cached.entries for row in entry.rows], int)
    audible_rows = set(rows[cached.columns["audible"][rows]].tolist())
    silent_clips = [entry.clip for entry in cached.entries if audible_rows.isdisjoint(entry.rows)]
    if 2 * len(silent_clips) > len(cached.entries):
        raise InputError(
            f"{data_path}: {len(silent_clips):,} of {len(cached.entries):,} clips are silent,"
            f" such as {silent_clips[0].audio}. Training needs their audio."
        )
    if silent_clips:
        log_message(f"{len(silent_clips):,} clips are silent, and are skipped")
    entries = [entry for entry in cached.entries if not audible_rows.isdisjoint(entry.rows)]
    failures = [(clip.id, f"{clip.audio}: is silent") for clip in silent_clips]
    return CachedClips(cached.columns, entries, cached.failures + failures)


def select_validation_samples(recording_ids: np.ndarray, clip_ids: Sequence[str], fraction: float) -> np.ndarray:
    """Return a boolean mask (N,) of about `fraction` of the samples, given the recording and the clip of each.

    Whole recordings are selected by a hash of their first clip's id, so the split does not depend on the seed.
    """
    sample_count = len(recording_ids)
    recording_sizes = np.bincount(recording_ids)
    recording_count = len(recording_sizes)
    if recording_count < MIN_RECORDING_COUNT:
        is_validation = np.zeros(sample_count, bool)
        for recording_id, size in enumerate(recording_sizes):
            training_size = size - math.floor(MAX_VALIDATION_FRACTION * size)
            is_validation[np.flatnonzero(recording_ids == recording_id)[training_size:]] = True
        return is_validation
    target_size = min(MAX_VALIDATION_SIZE, max(MIN_VALIDATION_SIZE, fraction * sample_count))
    _, first_samples = np.unique(recording_ids, return_index=True)
    hashes = [hashlib.md5(clip_ids[index].encode()).digest() for index in first_samples.tolist()]
    eligible_ids = np.flatnonzero(recording_sizes <= MAX_VALIDATION_FRACTION * sample_count).tolist()
    candidates = sorted(eligible_ids, key=hashes.__getitem__)
    selected_count = max(
        MIN_VALIDATION_SIZE, int(np.searchsorted(recording_sizes[candidates].cumsum(), target_size)) + 1
    )
    selected_count = min(selected_count, int(MAX_VALIDATION_FRACTION * recording_count))
    return np.isin(recording_ids, candidates[:selected_count])


def add_motion_columns(samples: Samples, cached: CachedClips, model: Model, cache_root: Path) -> Samples:
    """Return `samples` with the cached motion of about MAX_MOTION_SAMPLES of those that come from videos."""
    entries = [entry for entry in cached.entries if entry.clip.visual and not is_image(entry.clip.visual)]
    entries.sort(key=lambda entry: entry.visual_digest)
    cumulative_sizes = np.cumsum([len(entry.rows) for entry in entries])
    entries = entries[: np.searchsorted(cumulative_sizes, MAX_MOTION_SAMPLES) + 1]
    if not entries:
        return samples
    motion = create_motion_cache(cache_root, model).load([entry.clip for entry in entries])
    feature_rows = {entry.clip: entry.rows for entry in entries}
    motion_row_by_feature_row: dict[int, int] = {}
    for entry in motion.entries:
        motion_row_by_feature_row.update(zip(feature_rows[entry.clip], entry.rows, strict=True))
    motion_rows = np.array([motion_row_by_feature_row.get(row, -1) for row in samples.rows.tolist()])
    return replace(samples, columns={**samples.columns, **motion.columns}, motion_rows=motion_rows)


def load_training_set(
    selection: DataSelection, model: Model, cache_root: Path | None, evaluation_clips: Sequence[Clip] = ()
) -> TrainingSet:
    """Find the clips of `selection`, exclude the test clips, cache the rest with `model`'s backbone, and split them."""
    cache_root = cache_root or get_default_cache_directory()
    data_path = selection.data[0]
    clips = [clip for path in selection.data for clip in find_clips(path, "train")]
    if selection.list_path:
        clips = select_clips(clips, read_list(selection.list_path, clips))
    remaining_clips, test_clips, excluded_names = remove_test_clips(clips, selection, evaluation_clips)
    if not remaining_clips:
        raise InputError(f"{data_path}: the test list or --exclude names all {len(clips):,} of its clips")
    # Every copy of VGGSound lacks some listed clips. They are reported, but do not count towards the failure rate.
    missing = [
        (clip.id, f"{clip.id}: listed, but not in the data directory") for clip in remaining_clips if not clip.visual
    ]
    present_clips = [clip for clip in remaining_clips if clip.visual]
    if not present_clips:
        raise InputError(f"{data_path}: contains none of the {len(missing):,} listed clips, such as {missing[0][0]}")
    cached = remove_silent_clips(create_feature_cache(cache_root, model).load(present_clips), data_path)

    excluded_count = sum(bool(clip.visual) for clip in clips) - len(present_clips)
    excluded_clips = selection.excluded_clips
    if present_test_clips := list(dict.fromkeys(clip for clip in test_clips if clip.visual)):
        fingerprinted = create_fingerprint_cache(cache_root).load(present_test_clips, strict=False)
        excluded_clips |= ClipSet.from_identities(fingerprinted.get_identities())
    if excluded_clips.names:
        is_copy = excluded_clips.contains_each(cached.get_identities())
        entries = [entry for entry, is_excluded in zip(cached.entries, is_copy, strict=True) if not is_excluded]
        cached = replace(cached, entries=entries)
        excluded_count += sum(is_copy)
    if excluded_names or excluded_clips.names:
        log_message(
            f"Excluded {excluded_count:,} clips that a test list or --exclude names,"
            " or that share their recording or content"
        )
    sample_counts = [len(entry.rows) for entry in cached.entries]
    if sum(sample_counts) < 2:
        raise InputError(f"{data_path}: training needs at least two clips")

    identities = cached.get_identities()
    clips = [entry.clip for entry in cached.entries]
    clip_indices = np.repeat(np.arange(len(clips)), sample_counts)
    recording_ids = group_recordings(identities, [str(clip.audio) for clip in clips])[clip_indices]
    is_video = np.array([not is_image(clip.visual) for clip in clips if clip.visual])[clip_indices]
    rows = np.array([row for entry in cached.entries for row in entry.rows])
    samples = Samples(cached.columns, rows, recording_ids, is_video, np.full(len(rows), -1))
    if model.recipe.uses_motion[model.stage - 1]:
        samples = add_motion_columns(samples, cached, model, cache_root)
    clip_ids = [clips[index].id for index in clip_indices]
    is_validation = select_validation_samples(recording_ids, clip_ids, model.recipe.validation_fraction)
    return TrainingSet(
        samples=samples.select_subset(np.flatnonzero(~is_validation)),
        validation_samples=samples.select_subset(np.flatnonzero(is_validation)) if is_validation.any() else None,
        validation_clips=[clips[index] for index in clip_indices[is_validation]],
        identities=identities,
        skipped=cached.failures + missing,
        is_demo=all(is_demo_video(clip.visual) for clip in clips if clip.visual),
        digest=compute_data_digest(cached.entries),
        selection=replace(selection, exclude=(), excluded_names=tuple(excluded_names), excluded_clips=excluded_clips),
    )
