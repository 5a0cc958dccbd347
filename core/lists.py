"""Read id lists in the formats of the benchmarks, and find the clips that they name."""

import os
import re
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

from core.clips import (
    MEDIA_SUFFIXES,
    MUSIC_FRAME,
    SPLITS,
    TEST_SPLITS,
    YOUTUBE_ID_PATTERN,
    Clip,
    normalise_clip_id,
    parse_music_time,
)
from core.devices import log_message
from core.discovery import MANIFEST_COLUMNS, compute_pairing_key, find_child, read_directory, read_manifest
from core.files import InputError, Table, read_json, read_rows, read_table
from core.names import NameMatcher, are_youtube_ids, find_youtube_ids, parse_start_time, parse_youtube_id

INSTRUMENTS_ID = re.compile(r"sample\d{4}")
BENCHMARK_ID = re.compile(rf"{YOUTUBE_ID_PATTERN}_\d{{6}}|{INSTRUMENTS_ID.pattern}")
NAME_COLUMNS = "id video frame file filename file_name path video_id videoid ytid youtube_id clip clip_id name".split()
SCENE_COLUMNS = re.compile(r"(top_|bottom_)?(left|right)|middle|cent(re|er)|first|second|(panel|sounding)_\d+|id_?\d")
MEDIA_COLUMNS = ["image", "audio"]  # as in the lists of AVSBench and IS3
START_COLUMNS = "start start_sec start_second start_seconds start_time time_start".split()

NUMBER = re.compile(r"\d+([.,]\d*)?([eE]\+?0?\d)?")  # as spreadsheets write them: 30, 30,0 or 3.00E+01


@dataclass(frozen=True, slots=True)
class ListRow:
    """One row of an id list."""

    names: list[str]
    split: str = ""
    start: str = ""  # the cell with the clip's start time, which counts only if the list's names are YouTube ids


class ClipIndex:
    """Look up the listed `names` among `clips`. `source` is the list's path, for error messages."""

    def __init__(self, clips: Sequence[Clip], names: Sequence[str], source: object) -> None:
        self.clips = clips
        self.source = source
        paths = [normalise_clip_id(clip.visual.as_posix()) if clip.visual else clip.id for clip in clips]
        self.matcher = NameMatcher([clip.id for clip in clips], names, paths)

    def find_indices(self, name: str, whole_recording: bool = False) -> list[int]:
        """Return the indices of the clips that `name` matches; with `whole_recording`, all of its YouTube video."""
        try:
            return self.matcher.find_related_clips(name) if whole_recording else self.matcher.find_clips(name)
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from error

    def find_clips(self, name: str) -> list[Clip]:
        """Return the clips that `name` matches or, if there are none, one clip without media files."""
        clips = [self.clips[index] for index in self.find_indices(name)]
        youtube_id = self.matcher.get_youtube_id(name)
        if music_match := MUSIC_FRAME.fullmatch(name):
            uncut_clips = [clip for clip in clips if clip.time is None and not self.matcher.find_by_path(name)]
            clips = [replace(clip, id=name, time=parse_music_time(music_match)) for clip in uncut_clips] or clips
        elif youtube_id and (start := parse_start_time(name, youtube_id)):
            clips = [replace(clip, start=start) for clip in clips]
        return clips or [Clip(name)]

    def find_unique_clip(self, name: str) -> Clip:
        """Return the only clip that `name` matches, with `name` as its id."""
        clips = self.find_clips(name)
        if len(clips) > 1:
            raise InputError(f"{self.source}: '{name}' could be {clips[0].id} or {clips[1].id}")
        return replace(clips[0], id=name)


@dataclass(frozen=True)
class IdList:
    """The names in a list file."""

    path: Path
    layout: str  # how the file was parsed, such as "column id" or "JSON"
    train: list[str]  # names in rows that are not marked as test
    test: list[str]
    unread_cells: list[str]  # the cells that were not taken as names

    @property
    def names(self) -> list[str]:
        return self.train + self.test

    def check_matches(self, index: ClipIndex, names: Sequence[str], whole_recording: bool) -> None:
        """Log how many of `names` match a clip of `index`. Raise `InputError` if the list was probably misparsed."""
        match_count = sum(bool(index.find_indices(name, whole_recording)) for name in names)
        log_message(f"Read {len(names):,} names from {self.path} ({self.layout}); {match_count:,} of them match a clip")
        unread_clip_names = [
            cell
            for cell in self.unread_cells
            if not cell.isdecimal() and cell.lower() in index.matcher.indices_by_suffix
        ]
        if len(unread_clip_names) > match_count:
            raise InputError(
                f"{self.path}: was read as {self.layout}, but '{unread_clip_names[0]}' is a clip; "
                "give its column the header 'id'"
            )
        # A benchmark's list may rightly match nothing, when it guards other data.
        benchmark_names = (
            name for name in names if index.matcher.get_youtube_id(name) or INSTRUMENTS_ID.fullmatch(name)
        )
        if not match_count and 2 * sum(1 for _ in benchmark_names) <= len(names):
            example = f", such as '{names[-1]}'," if names else ""
            raise InputError(f"{self.path}: none of its names{example} is a clip; ids look like '{index.clips[0].id}'")


def _has_media_extension(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in MEDIA_SUFFIXES


def _append_start_times(rows: list[ListRow]) -> list[ListRow]:
    """Return `rows` with each YouTube id and its start time joined as VGGSound does: `<id>_<start in 6 digits>`."""
    if not are_youtube_ids([row.names[0] for row in rows if NUMBER.fullmatch(row.start)]):
        return rows
    joined_rows = []
    for row in rows:
        if NUMBER.fullmatch(row.start) and re.fullmatch(YOUTUBE_ID_PATTERN, row.names[0]):
            seconds = int(float(row.start.replace(",", ".")))
            row = ListRow([f"{row.names[0]}_{seconds:06}"], row.split)
        joined_rows.append(row)
    return joined_rows


def _select_name_columns(columns: Collection[str]) -> list[str]:
    """Return the `columns` that hold names: id columns by priority, else a scene's panels, else media files."""
    if name_columns := [column for column in NAME_COLUMNS if column in columns]:
        return name_columns
    panel_columns = list(filter(SCENE_COLUMNS.fullmatch, columns))
    return panel_columns if len(panel_columns) > 1 else [column for column in MEDIA_COLUMNS if column in columns]


def _parse_row(row: dict[str, str], default_split: str = "") -> ListRow:
    """Return the names, split and start time in `row`, which maps columns to cells."""
    columns = [column for column in _select_name_columns(row) if row[column]]
    names = [normalise_clip_id(row[column]) for column in columns]
    split = row.get("split", default_split)
    if columns and columns[0] in NAME_COLUMNS:
        return ListRow(names[:1], split, next((row[column] for column in START_COLUMNS if column in row), ""))
    if columns and columns[0] in MEDIA_COLUMNS:  # frames/a.jpg and audio/a.wav both name the clip `a`
        names = [compute_pairing_key(f"{name}.wav".split("/")) for name in names]
    return ListRow(names, split)


def _parse_json_record(record: dict[str, Any]) -> dict[str, str]:
    """Return the scalar fields of the JSON object `record` as a row, without those that do not identify a clip."""
    row = {key.lower(): str(value) for key, value in record.items() if isinstance(value, str | int | float)}
    row.pop("name", None)  # of the data set or a class
    for column in MEDIA_COLUMNS:
        if not _has_media_extension(row.get(column, "")):
            row.pop(column, None)
        elif row.get("id", "").isdecimal():
            del row["id"]  # the record's index
    return row


def _iter_json_rows(content: Any, split: str = "") -> Iterator[ListRow]:
    """Yield a row for strings in arrays, objects with an id or media files, and keys that are file names."""
    if isinstance(content, list):
        for item in content:
            if isinstance(item, str | int):
                yield ListRow([normalise_clip_id(str(item))], split)
            else:
                yield from _iter_json_rows(item, split)
    elif isinstance(content, dict):
        record = _parse_json_record(content)
        row = _parse_row(record, split)
        if row.names and not record.keys().isdisjoint([*NAME_COLUMNS, *MEDIA_COLUMNS]):
            yield row
            return
        youtube_ids = find_youtube_ids(content)
        for key, value in content.items():
            if normalise_clip_id(key) != key or parse_youtube_id(key, youtube_ids):
                yield ListRow([normalise_clip_id(key)], split)
            else:
                yield from _iter_json_rows(value, key if key.lower() in SPLITS else split)


def _parse_headerless_row(cells: list[str], stems: Container[str]) -> ListRow:
    """Return the row whose names are the `cells` that are file names or benchmark ids, else the first cell."""
    split = next((cell for cell in cells[1:] if cell.lower() in SPLITS), "")
    if len(cells) == 1 and _get_stem(cells[0]) not in stems:
        cells = [_strip_trailing_fields(cells[0], stems)]
    if names := [name for cell in cells if (name := normalise_clip_id(cell)) != cell or BENCHMARK_ID.fullmatch(cell)]:
        return ListRow(names, split)
    if len(cells) < 4:
        return ListRow(cells[:1], split)
    is_number = [bool(NUMBER.fullmatch(cell)) for cell in cells]
    if is_number[:2] == is_number[2:] and not split:  # id, class, id, class
        return ListRow(cells[::2])
    return ListRow(cells[:1], split, start=cells[1])  # VGGSound: id, start, class, split; AudioSet: id, start, end, ...


def _is_title(cell: str, stems: Container[str]) -> bool:
    """Return whether `cell`, the first of a line above a list's rows, is several words that name no clip."""
    name = _strip_trailing_fields(cell, stems)
    return " " in name and not (_has_media_extension(name) or _get_stem(name) in stems or parse_youtube_id(name))


def _strip_trailing_fields(line: str, stems: Container[str]) -> str:
    """Return `my clip.mp4` for the `line` `my clip.mp4 3`. The name ends at an extension, or at one of `stems`."""
    for space in reversed(list(re.finditer(r"\s+", line))):
        name = line[: space.start()]
        if _has_media_extension(name) or _get_stem(name) in stems or BENCHMARK_ID.fullmatch(name):
            return name
    return line


def _get_stem(name: str) -> str:
    """Return `name` in lower case, without its directory and media extension."""
    return os.path.basename(normalise_clip_id(name)).lower()


def _parse_table(table: Table) -> tuple[str, list[ListRow], list[str]]:
    """Return the layout, the rows and the cells in unknown columns, of a list with a header."""
    name_columns = _select_name_columns(table[0][1] if table else ())
    known_columns = {*name_columns, *MANIFEST_COLUMNS}
    rows = [_parse_row(row) for _, row in table]
    unknown_cells = [cell for _, row in table for column, cell in row.items() if column not in known_columns]
    return f"column {', '.join(name_columns)}", rows, unknown_cells


def _read_headerless_list(path: Path, stems: Container[str]) -> tuple[str, list[ListRow], list[str]]:
    """Return the layout, the rows and all cells of the list at `path`, which has no header."""
    lines = [cells for _, cells in read_rows(path) if not cells[0].startswith("# ")]
    lines = list(dropwhile(lambda cells: _is_title(cells[0], stems), lines)) or lines
    numbered_lines = [cells for cells in lines if len(cells) in (2, 3) and NUMBER.fullmatch(cells[1])]
    if are_youtube_ids([cells[0] for cells in numbered_lines]):
        youtube_id, number = numbered_lines[0][:2]
        raise InputError(
            f"{path}: the {number} after '{youtube_id}' could be a start time or a class; "
            "add a header such as id,start or id,class"
        )
    rows = [_parse_headerless_row(cells, stems) for cells in lines]
    return "no header", rows, [cell for cells in lines for cell in cells]


def read_list(path: Path, clips: Sequence[Clip] = ()) -> IdList:
    """Return the names in the manifest, scene list, id list or benchmark annotation file at `path`.

    A line that could be a header or a name is a name if it matches one of `clips`.
    """
    stems = {_get_stem(clip.id) for clip in clips}
    cells: list[str] = []
    if path.suffix.lower() == ".json":
        layout = "JSON"
        rows = list(_iter_json_rows(read_json(path)))
    else:
        table = read_table(path, lambda header: _select_name_columns(sorted(header - stems)))
        layout, rows, cells = _read_headerless_list(path, stems) if table is None else _parse_table(table)
    rows = _append_start_times(rows)
    train = dict.fromkeys(name for row in rows if row.split.lower() not in TEST_SPLITS for name in row.names)
    test = dict.fromkeys(name for row in rows if row.split.lower() in TEST_SPLITS for name in row.names)
    unread_cells = set(map(normalise_clip_id, set(cells))) - {*train, *test}
    return IdList(path, layout, list(train), list(test), sorted(unread_cells))


def select_clips(clips: Sequence[Clip], id_list: IdList) -> list[Clip]:
    """Return the `clips` that `id_list` names, and a clip without media files for each name that matches none."""
    index = ClipIndex(clips, id_list.names, id_list.path)
    id_list.check_matches(index, id_list.names, whole_recording=False)
    selected = [clip for name in id_list.train for clip in index.find_clips(name)]
    selected += [replace(clip, is_test=True) for name in id_list.test for clip in index.find_clips(name)]
    return list(dict.fromkeys(selected))


def find_clips(data: Path, split: str) -> list[Clip]:
    """Return the clips of the directory or manifest `data` for `split`, which is "train" or "test".

    The result for "train" includes the rows that are marked as test, with `is_test` set.
    """
    if not data.exists():
        raise InputError(f"{data}: no such file or directory")
    list_path = find_child(data, f"{split}.csv") if data.is_dir() else data
    clips = read_manifest(list_path) if list_path else None
    if clips is None and list_path == data:
        raise InputError(
            f"{data}: no 'frame' or 'video' column; give a manifest or a directory (an id list goes to --list)"
        )
    if clips is None:
        clips = read_directory(data)
        if list_path and not clips:
            raise InputError(f"{list_path}: no 'frame' or 'video' column, and no media files in its directory")
        if list_path:
            clips = select_clips(clips, read_list(list_path, clips))
    if not clips:
        raise InputError(f"{data}: no clips; expected videos, images with audio files, or a manifest with rows")
    if split == "test":
        return [clip for clip in clips if clip.is_test] or clips
    return clips
