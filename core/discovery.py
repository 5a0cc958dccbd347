"""Find clips in directories and manifests."""

import math
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from core.clips import (
    LOSSY_MASK_SUFFIXES,
    MASK_SUFFIXES,
    MEDIA_SUFFIXES,
    MUSIC_FRAME,
    SPLITS,
    TEST_SPLITS,
    Box,
    Clip,
    normalise_clip_id,
    parse_music_time,
)
from core.devices import log_message
from core.files import InputError, read_table
from media.container import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS, is_video
from media.images import is_image

NON_MEDIA_SUFFIXES = frozenset(
    ".csv .tsv .txt .md .json .jsonl .xml .srt .vtt .npy .npz .pt .py .sh .log .db .zip .pdf".split()
)
MODALITY_DIRECTORY = re.compile(r"(video_)?frames?|images?|videos?|audios?|sounds?|wavs?|masks?", re.IGNORECASE)
FRAME_DIRECTORY = re.compile(r"(video_)?frames?|images?", re.IGNORECASE)
NUMBERED_FRAME_DIRECTORY = re.compile(r"frame[_-]?\d+", re.IGNORECASE)
FLOW_DIRECTORIES = frozenset({"flow_x", "flow_y"})  # below flow/, in the layout of the authors' release
INFERENCE_OUTPUT = re.compile(r"(.*)\.(overlay\.mp4|overlay\.png|summary\.png)")
MANIFEST_COLUMNS = "id video frame audio time box mask mask_by class recording split".split()
MAX_TIME_SECONDS = 1e6
MAX_BOX_COORDINATE = 2  # annotations may overshoot the image, but a larger value is in pixels


# Directories


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the sorted files below `directory`, except hidden files, optical flow and `infer`'s outputs."""
    visited = set()
    for root, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(root))
        flow_directories = FLOW_DIRECTORIES if os.path.basename(root) == "flow" else set()
        subdirectories[:] = sorted(
            name
            for name in set(subdirectories) - flow_directories
            if not name.startswith(".") and os.path.realpath(f"{root}/{name}") not in visited
        )
        sibling_names = set(names)
        for name in sorted(names):
            match = INFERENCE_OUTPUT.fullmatch(name)
            is_output = match and f"{match[1]}.json" in sibling_names
            if not name.startswith(".") and not is_output:
                yield Path(root, name)


def find_media_files(directory: Path) -> list[Path]:
    """Return the image, video, audio and mask files below `directory`, and log the count of unrecognised files."""
    media_paths: list[Path] = []
    unrecognised_paths: list[Path] = []
    for path in walk_files(directory):
        suffix = path.suffix.lower()
        if suffix in NON_MEDIA_SUFFIXES:
            continue
        if suffix in MEDIA_SUFFIXES or is_image(path) or is_video(path):
            media_paths.append(path)
        else:
            unrecognised_paths.append(path)
    if unrecognised_paths:
        log_message(
            f"Skipped {len(unrecognised_paths):,} files that are not videos with audio, such as {unrecognised_paths[0]}"
        )
    return media_paths


def expand_input_path(path: Path, include_images: bool) -> list[Path]:
    """Return the videos below the directory `path`, and its images if `include_images`; otherwise `[path]`."""
    media_paths = find_media_files(path) if path.is_dir() else []
    return [file for file in media_paths if (include_images if is_image(file) else is_video(file))] or [path]


def find_child(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` that is called `name`, ignoring letter case."""
    if (directory / name).exists():
        return directory / name
    entries = sorted(os.listdir(directory)) if directory.is_dir() else []
    return next((directory / entry for entry in entries if entry.lower() == name.lower()), None)


def compute_pairing_key(parts: Sequence[str]) -> str:
    """Return the key that a clip's files share: the path `parts` without extensions and directories such as audio/."""
    directories = [
        normalise_clip_id(part) if "." in part else part
        for part in parts[:-1]
        if not MODALITY_DIRECTORY.fullmatch(part)
    ]
    stem = os.path.splitext(parts[-1])[0]
    return normalise_clip_id("/".join([*directories, f"{stem}.wav"]))


def _extract_numbers(path: Path) -> list[int]:
    """Return the integers in `path`, which sort frames in numeric order."""
    return [int(digits) for digits in re.findall(r"\d+", str(path))]


def _find_sequence_key(key: str, audio_keys: Container[str]) -> str | None:
    """Return the one of `audio_keys` of which `key` is a numbered frame: `a/007` and `frame_7/a` are frames of `a`."""
    clip_key = "/".join(part for part in key.split("/") if not NUMBERED_FRAME_DIRECTORY.fullmatch(part))
    if clip_key in audio_keys:
        return clip_key
    if key[-1:].isdecimal() and posixpath.dirname(key) in audio_keys:
        return posixpath.dirname(key)
    return None


def _pair_images(images: dict[str, Path], audio_files: dict[str, Path]) -> dict[str, Clip]:
    """Return a clip, by key, for each image or for each sequence of numbered images that share an audio file."""
    clips = {}
    sequences = defaultdict(list)
    for key, path in images.items():
        directory, stem = posixpath.split(key)
        if key in audio_files:
            clips[key] = Clip(key, path, audio_files[key])
        elif music_match := MUSIC_FRAME.fullmatch(stem):
            audio = audio_files.get(posixpath.join(directory, music_match[1]))
            clips[key] = Clip(key, path, audio, parse_music_time(music_match))
        elif sequence_key := _find_sequence_key(key, audio_files):
            sequences[sequence_key].append(path)
        else:
            clips[key] = Clip(key, path)
    for key, paths in sequences.items():
        frames = tuple(sorted(paths, key=_extract_numbers))
        clips[key] = Clip(key, frames[len(frames) // 2], audio_files[key], frames=frames)
    if frame_counts := [len(paths) for paths in sequences.values() if len(paths) > 1]:
        log_message(
            f"{len(frame_counts):,} ids have several frames each ({frame_counts[0]} in the first), "
            "which are spaced evenly over their audio"
        )
    return clips


def _is_extracted_frame(clip: Clip, directory: Path) -> bool:
    """Return whether `clip` has audio and its image is in a subdirectory of `directory` such as frames/."""
    if not clip.visual or not clip.audio:
        return False
    return any(map(FRAME_DIRECTORY.fullmatch, clip.visual.parts[len(directory.parts) : -1]))


def read_directory(directory: Path) -> list[Clip]:
    """Return the clips below `directory`. Files belong to one clip only if they have the same pairing key.

    An image with a video's key is its thumbnail and is ignored, unless it is an extracted frame with its own audio.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    images: dict[str, Path] = {}
    audio_files: dict[str, Path] = {}
    mask_files: dict[str, Path] = {}
    videos = []
    for path in find_media_files(directory):
        parts = path.parts[len(directory.parts) :]
        key = compute_pairing_key(parts)
        suffix = path.suffix.lower()
        modalities = {part.lower().removesuffix("s") for part in parts[:-1]}
        if "mask" in modalities and suffix in MASK_SUFFIXES:
            mask_files[key] = path
        elif parts[:-1] and parts[-2].lower() == "masks" and suffix in LOSSY_MASK_SUFFIXES:
            mask_files.setdefault(key, path)
        elif suffix in AUDIO_EXTENSIONS or ("audio" in modalities and suffix in VIDEO_EXTENSIONS):
            audio_files.setdefault(key, path)
        elif is_image(path):
            images[key + suffix if key in images else key] = path
        elif suffix not in MASK_SUFFIXES:
            videos.append((key, "/".join(parts), path))

    image_clips = _pair_images(images, audio_files)
    videos = [
        (key, name, path)
        for key, name, path in videos
        if key not in image_clips or not _is_extracted_frame(image_clips[key], directory)
    ]
    video_keys = {key for key, _, _ in videos}
    clips = [(key, clip) for key, clip in image_clips.items() if key not in video_keys]
    if videos and clips and not any(clip.audio for _, clip in clips):
        log_message(f"Skipped {len(clips):,} images that have no audio file, such as {clips[0][1].visual}")
        clips = []
    stem_counts = Counter(os.path.splitext(name)[0] for _, name, _ in videos)
    for key, name, path in videos:
        stem = os.path.splitext(name)[0]
        clip_id = normalise_clip_id(f"{stem}.mp4") if stem_counts[stem] == 1 else name
        clips.append((key, Clip(clip_id, path, audio_files.get(key, path))))
    return [replace(clip, mask=mask_files[key]) if key in mask_files else clip for key, clip in clips]


# Manifests


def _parse_numbers(text: str, location: str) -> list[float]:
    """Return the finite numbers in the cell `text`. `location` is the file and line, for error messages."""
    tokens = re.sub(r"[][();]", " ", text).split()
    has_decimal_commas = all(re.fullmatch(r"-?\d+(,\d+)?", token) for token in tokens)
    if has_decimal_commas:
        tokens = [token.replace(",", ".") for token in tokens]
    else:
        tokens = " ".join(tokens).replace(",", " ").split()
    try:
        numbers = [float(token) for token in tokens]
    except ValueError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{location}: expected numbers, but got '{text}'")
    return numbers


def _parse_time(text: str, location: str) -> float:
    """Return the seconds in a `time` cell."""
    numbers = _parse_numbers(text, location)
    if len(numbers) > 1 or not 0 <= numbers[0] < MAX_TIME_SECONDS:
        raise InputError(f"{location}: time '{text}' is not a number of seconds")
    return numbers[0]


def _parse_boxes(text: str, location: str) -> tuple[Box, ...]:
    """Return the boxes in a `box` cell, which holds four numbers for each."""
    numbers = _parse_numbers(text, location)
    if len(numbers) % 4 or max(numbers) > MAX_BOX_COORDINATE:
        raise InputError(f"{location}: box '{text}' is not x0 y0 x1 y1 as fractions of the image, from 0 to 1")
    return tuple(tuple(numbers[start : start + 4]) for start in range(0, len(numbers), 4))


def _parse_manifest_row(row: dict[str, str], directory: Path, recording_prefix: str, location: str) -> Clip:
    """Return the clip in `row`, whose paths are relative to `directory`."""

    def resolve_path(column: str) -> Path | None:
        return directory / row[column].replace("\\", "/") if row.get(column) else None

    visual = resolve_path("frame") or resolve_path("video")
    audio = resolve_path("audio") or resolve_path("video")
    if not visual or not audio:
        raise InputError(f"{location}: a row needs a 'video', or a 'frame' and an 'audio'")
    time = _parse_time(row["time"], location) if row.get("time") else None
    boxes = _parse_boxes(row["box"], location) if row.get("box") else None
    split = row.get("split", "").lower()
    if split and split not in SPLITS:
        raise InputError(f"{location}: split '{row['split']}' is not one of train, val and test")
    default_id = normalise_clip_id(row.get("frame") or row["video"])
    if time is not None:
        default_id += f"@{row['time']}"
    return Clip(
        id=row.get("id") or default_id,
        visual=visual,
        audio=audio,
        time=time,
        boxes=boxes,
        mask=resolve_path("mask"),
        label=row.get("class", ""),
        recording=f"{recording_prefix}{row['recording']}" if row.get("recording") else "",
        is_test=split in TEST_SPLITS,
    )


def _is_manifest_header(columns: set[str]) -> bool:
    return not columns.isdisjoint(("frame", "video"))


def read_manifest(path: Path, verbose: bool = True) -> list[Clip] | None:
    """Return the clips of the manifest at `path`, or None if it has no `frame` or `video` column.

    With `verbose`, log the columns that are ignored.
    """
    table = None if path.suffix.lower() == ".json" else read_table(path, _is_manifest_header)
    if table is None:
        return None
    columns = table[0][1] if table else {}
    ignored_columns = [column for column in columns if column and column not in MANIFEST_COLUMNS]
    if verbose and ignored_columns:
        log_message(f"{path}: these columns are ignored: {', '.join(ignored_columns)}")
    recording_prefix = f"{path.parent.resolve()}\0"  # two data sets may both have a recording `r1`
    clips: dict[str, Clip] = {}
    for line_number, row in table:
        location = f"{path}, line {line_number}"
        clip = _parse_manifest_row(row, path.parent, recording_prefix, location)
        if clips.setdefault(clip.id, clip) != clip:
            raise InputError(f"{location}: duplicate id '{clip.id}'; give each row a unique 'id'")
    return list(clips.values())
