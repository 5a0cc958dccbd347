"""Clip identity, and the records of training and excluded clips that a checkpoint stores."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from core.files import InputError
from core.names import find_youtube_ids, get_path_suffixes, parse_youtube_id, search_youtube_ids
from media.fingerprints import (
    SHORT_DIGEST_LENGTH,
    compute_file_digest,
    group_packed_copies,
    label_components,
    split_fingerprints,
)
lazy from core.discovery import read_manifest

FLICKR_ID = re.compile(r"[1-9]\d{8,}")  # too long to be a counter
FILE_DIGEST = re.compile(rf"[0-9a-f]{{{SHORT_DIGEST_LENGTH},}}")


@dataclass(frozen=True, slots=True)
class ClipIdentity:
    """The attributes by which a clip can be recognised."""

    id: str
    digest: str  # of its video or image file
    fingerprint: bytes  # one or more, concatenated
    recording: str = ""  # as in `Clip`: the manifest's directory, a null character and its `recording` cell


def group_recordings(clips: Sequence[ClipIdentity], audio_paths: Sequence[str]) -> np.ndarray:
    """Return a label (N,) for each clip. Copies share one, as do clips of one YouTube id, recording or audio file."""
    copy_labels = group_packed_copies([clip.fingerprint for clip in clips])
    youtube_ids = find_youtube_ids(clip.id for clip in clips)
    first_index_by_attribute: dict[tuple[int, object], int] = {}
    edges = []
    for index, clip in enumerate(clips):
        youtube_id = parse_youtube_id(clip.id, youtube_ids)
        attributes = youtube_id, clip.recording, audio_paths[index], clip.digest, int(copy_labels[index]) + 1
        for position, value in enumerate(attributes):
            if value:
                edges.append((index, first_index_by_attribute.setdefault((position, value), index)))
    return label_components(len(clips), np.array(edges))


def _encode_recording(recording: str) -> str:
    """Return the stored form of `recording`: a hash of its directory, a colon and its name."""
    directory, _, name = recording.partition("\0")
    return recording and f"{hashlib.md5(os.fsencode(directory)).hexdigest()[:8]}:{name}"


@dataclass(frozen=True)
class ClipSet:
    """A set of clips, such as those that a model and its ancestors were trained on."""

    names: frozenset[str] = frozenset()  # clip ids, file digests and recordings
    fingerprints: frozenset[bytes] = frozenset()
    stems: frozenset[str] = frozenset()  # from format 1, which has no fingerprints, so any equal name is a match

    @classmethod
    def from_identities(cls, clips: Sequence[ClipIdentity]) -> ClipSet:
        attributes = ((clip.id, clip.digest, _encode_recording(clip.recording)) for clip in clips)
        names = frozenset(name for clip_attributes in attributes for name in clip_attributes if name)
        return cls(names, frozenset(part for clip in clips for part in split_fingerprints(clip.fingerprint)))

    def __or__(self, other: ClipSet) -> ClipSet:
        return ClipSet(self.names | other.names, self.fingerprints | other.fingerprints, self.stems | other.stems)

    def contains_file(self, path: Path) -> bool:
        """Return whether the file at `path` has the bytes of a clip's video or image file."""
        try:
            digest = compute_file_digest(path)
        except InputError, OSError:
            return False
        return not self.names.isdisjoint((digest, digest[:SHORT_DIGEST_LENGTH]))

    def _find_recordings(self, recordings: set[str]) -> set[str]:
        """Return those of `recordings` that the set has.

        Two data sets may both have a recording `r1`. So if the directory differs, as it does after a move, the
        recording matches only if a manifest in its directory assigns it a file that the set has.
        """
        matches = {recording for recording in recordings if _encode_recording(recording) in self.names}
        stored_names = {name.partition(":")[2] for name in self.names if ":" in name}
        candidates = {recording for recording in recordings - matches if recording.partition("\0")[2] in stored_names}
        directories = {Path(recording.partition("\0")[0]) for recording in candidates}
        for path in (path for directory in directories for path in directory.glob("*.[ct]sv", case_sensitive=False)):
            with suppress(InputError):  # the directory may contain other tables
                for clip in read_manifest(path, verbose=False) or []:
                    if clip.recording in candidates and clip.visual and self.contains_file(clip.visual):
                        candidates.remove(clip.recording)
                        matches.add(clip.recording)
        return matches

    def contains_each(self, clips: Sequence[ClipIdentity]) -> list[bool]:
        """Return, for each of `clips`, whether the set has it, a copy of it, or a clip of its YouTube id or recording.

        An equal name such as `001` is not a match, since any two directories may contain it.
        """
        labels = group_packed_copies([*(clip.fingerprint for clip in clips), *sorted(self.fingerprints)])
        is_copy = np.isin(labels[: len(clips)], labels[len(clips) :])
        stored_names = {name for name in self.names | self.stems if not FILE_DIGEST.fullmatch(name)}
        youtube_ids = find_youtube_ids(stored_names | {clip.id for clip in clips})
        stored_youtube_ids = {found for name in stored_names for found in search_youtube_ids(name, youtube_ids)}
        flickr_ids = set(filter(FLICKR_ID.fullmatch, map(os.path.basename, stored_names)))
        recordings = self._find_recordings({clip.recording for clip in clips if clip.recording})
        return [
            bool(is_copy[index] or search_youtube_ids(clip.id, stored_youtube_ids))
            or os.path.basename(clip.id) in flickr_ids
            or clip.recording in recordings
            or not self.names.isdisjoint((clip.digest, clip.digest[:SHORT_DIGEST_LENGTH]))
            or not self.stems.isdisjoint((clip.digest[:SHORT_DIGEST_LENGTH], *get_path_suffixes(clip.id)))
            for index, clip in enumerate(clips)
        ]


@dataclass(frozen=True)
class DataSelection:
    """Which clips a run trains on. The checkpoint stores it, and a run that builds on that checkpoint inherits it."""

    data: tuple[Path, ...] = ()
    list_path: Path | None = None
    exclude: tuple[Path, ...] = ()  # lists not read yet; once read, they become excluded_names and excluded_clips
    unmixed: bool | None = None
    excluded_names: tuple[str, ...] = ()
    excluded_clips: ClipSet = ClipSet()
