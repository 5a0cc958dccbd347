"""A clip's JSON file, which holds all the state of `infer`, and the migration of those of earlier releases.

The first line of the file is its header: every key except `frames`. The tables need only that line.
"""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from core.files import InputError, read_table
from inference.sources import Frame, Source
from inference.summary import SEGMENT_COLUMNS, ClipSummary, Segment, find_segments, summarise_clip

LEGACY_SUFFIXES = [".json", ".npz", ".summary.png", ".overlay.mp4", ".overlay.png"]  # if a JSON has no "files" key
OUTPUT_SUFFIXES = [*LEGACY_SUFFIXES, ".csv", ".masks"]
MASK_FILENAME = re.compile(r"\d{6,}_\d+\.png")
CHECKSUM_LENGTH = 24  # hexadecimal digits
SIGNATURE_BYTES = 1 << 20  # read from the start of an input to recognise it after a move

type Json = dict[str, Any]


@dataclass(frozen=True)
class ClipRecord:
    """The header of a clip's JSON. The clip's files are `stem` followed by each of `suffixes`."""

    stem: Path
    input: str  # absolute path
    input_signature: str | None
    model: str
    job_digest: str | None
    suffixes: list[str]
    checksums: dict[str, str]  # by suffix, as written; empty in the records of earlier releases
    summary: ClipSummary
    segments: list[Segment]
    audio_track: int | None
    audio_track_count: int

    def get_path(self, suffix: str) -> Path:
        return Path(f"{self.stem}{suffix}")

    def get_preview_path(self) -> Path:
        """Return the path of the overlay, or of the summary image if there is no overlay."""
        suffixes = ".overlay.mp4", ".overlay.png", ".summary.png"
        return self.get_path(next(suffix for suffix in suffixes if suffix in self.suffixes))

    def is_unmodified(self, suffix: str) -> bool:
        """Return whether the existing output with `suffix` is known to be as `infer` wrote it."""
        if suffix == ".json":
            content = self.get_path(suffix).read_bytes()
            _, _, body = content.partition(b", ")
            return content == _prepend_checksum(body)
        return self.checksums.get(suffix) == compute_output_checksum(self.get_path(suffix))


def get_mask_filename(frame_index: int, source_id: int) -> str:
    return f"{frame_index:06}_{source_id}.png"


def list_output_files(path: Path) -> list[Path]:
    """Return the masks in `path` if it is a directory, else `[path]` if it is a regular file."""
    if path.is_dir():
        return sorted(mask for mask in path.iterdir() if MASK_FILENAME.fullmatch(mask.name))
    return [path] if path.is_file() else []


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:CHECKSUM_LENGTH]


def compute_output_checksum(path: Path) -> str:
    """Return the checksum of the file at `path`, or of all the masks if it is a directory."""
    digests = []
    for file_path in list_output_files(path):
        with file_path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return compute_checksum(b"".join(digests))


def compute_input_signature(path: Path) -> str | None:
    """Return a digest of the name, size and first bytes of the file `path`, or None if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return compute_checksum(ascii((path.name, path.stat().st_size)).encode() + file.read(SIGNATURE_BYTES))
    return None


def _prepend_checksum(body: bytes) -> bytes:
    return b'{"checksum": "%b", %b' % (compute_checksum(body).encode(), body)


def encode_result(result: Json) -> bytes:
    """Return `result` as JSON that starts with its own checksum and has `frames` on the second line."""
    header = {key: value for key, value in result.items() if key not in ("checksum", "frames")}
    return _prepend_checksum(f'{json.dumps(header)[1:-1]},\n"frames": {json.dumps(result["frames"])}}}'.encode())


def read_record(stem: Path) -> ClipRecord | None:
    """Return the record in `<stem>.json`, or None if that file is missing or is not a result of `infer`."""
    path = Path(f"{stem}.json")
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            line = file.readline()
        header = json.loads(line[:-2] + b"}" if line.endswith(b",\n") else path.read_bytes())
        if "segments" not in header:
            header = _migrate_result(stem, json.loads(path.read_bytes()))
        return ClipRecord(
            stem=stem,
            input=str(header["input"]),
            input_signature=header.get("input_signature"),
            model=header["model"],
            job_digest=header.get("job"),
            suffixes=[suffix for suffix in OUTPUT_SUFFIXES if suffix in header["files"]],
            checksums=dict(header.get("checksums", {})),
            summary=ClipSummary(*(header["clip"][column] for column in ClipSummary._fields)),
            segments=[Segment(*(segment[key] for key in Segment._fields)) for segment in header["segments"]],
            audio_track=header.get("audio_track"),
            audio_track_count=header.get("audio_track_count", 1),
        )
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        return None


def _migrate_result(stem: Path, result: Json) -> Json:
    """Return the JSON `result` of release 0.3 or earlier, with the keys that it lacks."""
    timesteps = _parse_legacy_frames(result)
    segments = _read_legacy_segments(Path(f"{stem}.csv")) if ".csv" in result.get("files", ()) else None
    if segments is None:
        segments = find_segments(timesteps) if len(timesteps) > 1 else []
    # Releases 0.1 and 0.2 stored neither a verdict nor the confidences that one needs.
    summary = summarise_clip(timesteps, None, result.get("damage") or "")
    defaults = {"files": LEGACY_SUFFIXES, "clip": summary._asdict()}
    return defaults | result | {"segments": [segment._asdict() for segment in segments]}


def _parse_legacy_frames(result: Json) -> list[Frame]:
    """Return the frames of `result`, without images or heatmaps. Each lasts for one interval of the output rate."""
    entries = result["frames"]
    interval = entries[1]["time"] - entries[0]["time"] if len(entries) > 1 else 0.0
    size = result["width"], result["height"]
    empty = np.empty(0)
    frames = []
    for entry in entries:
        sources = [
            Source(source["id"], source["confidence"], source["box"], source["peak"], empty, size)
            for source in entry["sources"]
        ]
        frames.append(Frame(entry["time"], entry.get("shot", 0), sources, empty, (0, 0), entry["time"] + interval, 0.0))
    return frames


def _read_legacy_segments(path: Path) -> list[Segment] | None:
    """Return the segments in a clip's CSV, or None if it is missing or an edit has made it unreadable."""
    try:
        table = read_table(path, set(SEGMENT_COLUMNS).issubset)
        if table is None:
            return None
        segments = []
        for _, row in table:
            start, end, shot, source_id, confidence, *box = (row[column] for column in SEGMENT_COLUMNS)
            mean_confidence = float(confidence) if confidence else None
            segments.append(
                Segment(float(start), float(end), int(shot), int(source_id), mean_confidence, tuple(map(int, box)))
            )
    except InputError, ValueError:
        return None
    return segments
