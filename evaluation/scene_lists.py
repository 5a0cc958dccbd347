"""The scenes of a user's data set: from a scene list, or from seeded pairs of its test clips."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from core.clips import LOSSY_MASK_SUFFIXES, MASK_SUFFIXES, Clip, normalise_clip_id
from core.discovery import find_child, walk_files
from core.files import InputError, read_table
from core.lists import ClipIndex, find_clips
from evaluation.ground_truth import check_box_format
from evaluation.scenes import Scene, SceneList, choose_wrong_audio_indices, create_side_by_side_scene
from media import MAX_SOURCES

SHARED_FRAME_COLUMNS = ("first", "second")
PANEL_COLUMN_LAYOUTS = (  # panel_1, panel_2, ... is the fallback
    ("top_left", "top_right", "bottom_left", "bottom_right"),
    *(("left", middle, "right") for middle in ("middle", "centre", "center")),
    ("left", "right"),
    SHARED_FRAME_COLUMNS,
)
MAX_PANELS = 8


def _find_numbered_columns(columns: Iterable[str], prefix: str) -> tuple[str, ...]:
    """Return the columns named `prefix`_1, `prefix`_2, ... in numeric order."""
    names = [column for column in columns if re.fullmatch(rf"{prefix}_\d{{1,2}}", column)]
    return tuple(sorted(names, key=lambda name: int(name.partition("_")[2])))


def _find_panel_columns(header: set[str]) -> tuple[str, ...]:
    layouts = (layout for layout in PANEL_COLUMN_LAYOUTS if header.issuperset(layout))
    return next(layouts, _find_numbered_columns(header, "panel"))


def read_scene_list(path: Path, clips: Sequence[Clip]) -> list[Scene]:
    """Return the scenes listed in `path`. All panels are active, unless sounding_1, sounding_2, ... name some."""
    table = read_table(path, _find_panel_columns)
    if not table:
        raise InputError(
            f"{path}: no scenes; expected rows under a header such as left,right or panel_1,panel_2,panel_3"
        )
    header = set(table[0][1])
    panel_columns = _find_panel_columns(header)
    active_columns = _find_numbered_columns(table[0][1], "sounding")
    if len(panel_columns) > MAX_PANELS:
        raise InputError(f"{path}: has {len(panel_columns)} panels in each scene; the maximum is {MAX_PANELS}")
    clip_index = ClipIndex(clips, [cell for _, row in table for cell in row.values() if cell], path)

    def find_clip(name: str, location: str) -> Clip:
        indices = clip_index.find_indices(name) or clip_index.find_indices(normalise_clip_id(name))
        if len(indices) != 1:
            subject = "several test clips have" if indices else "no test clip has"
            raise InputError(f"{location}: {subject} the id '{name}'")
        return clips[indices[0]]

    scenes = []
    for line_number, row in table:
        location = f"{path}, line {line_number}"
        panels = tuple(find_clip(row[column], location) for column in panel_columns)
        active_clips = panels
        if active_columns:
            active_clips = tuple(find_clip(row[column], location) for column in active_columns if row[column])
        if not 1 <= len(active_clips) == len(set(active_clips)) <= MAX_SOURCES:
            raise InputError(f"{location}: a scene needs from 1 to {MAX_SOURCES} distinct sounding ids")
        if not set(active_clips) <= set(panels):
            raise InputError(f"{location}: a sounding id is not one of the row's panels")
        if panel_columns != SHARED_FRAME_COLUMNS:
            scenes.append(Scene(panels, tuple((clip, panels.index(clip)) for clip in active_clips)))
        elif panels[0].visual == panels[1].visual:
            scenes.append(Scene(panels[:1], tuple((clip, 0) for clip in active_clips)))
        else:
            raise InputError(f"{location}: the two ids do not share a frame")
    return scenes


def attach_masks(clips: list[Clip], mask_directory: Path | None) -> list[Clip]:
    """Return `clips` with their masks taken from `mask_directory`, or unchanged if it is None."""
    if not mask_directory:
        return clips
    files = list(walk_files(mask_directory))
    paths = [path for path in files if path.suffix.lower() in MASK_SUFFIXES]
    paths = paths or [path for path in files if path.suffix.lower() in LOSSY_MASK_SUFFIXES]
    if not paths:
        raise InputError(f"{mask_directory}: contains no masks (<id>.png or <id>.pkl)")
    mask_clips = [Clip(normalise_clip_id(path.relative_to(mask_directory).as_posix()), mask=path) for path in paths]
    mask_index = ClipIndex(mask_clips, [clip.id for clip in clips], mask_directory)
    return [replace(clip, mask=mask_index.find_unique_clip(clip.id).mask) for clip in clips]


def load_data_scenes(
    data: Path, scene_list_path: Path | None, use_masks: bool, mask_directory: Path | None, seed: int
) -> SceneList:
    """Return the scenes of `scene_list_path`, else of duet.csv in `data`, else seeded pairs of the test clips."""
    clips = attach_masks(find_clips(data, "test"), mask_directory)
    if use_masks and not any(clip.mask for clip in clips):
        raise InputError(f"{data}: no masks to score against; give a 'mask' column, a masks/ directory or --masks")
    if not use_masks:
        if not any(clip.boxes for clip in clips):
            raise InputError(f"{data}: no boxes to score against; give a 'box' column, --mask or --benchmark")
        check_box_format(clips, data)
    directory = data if data.is_dir() else data.parent
    offscreen_list = find_child(directory, "offscreen.csv")
    if scene_list_path and not scene_list_path.exists() and (directory / scene_list_path).exists():
        scene_list_path = directory / scene_list_path
    if not scene_list_path and data.is_dir():
        scene_list_path = find_child(data, "duet.csv")
    if scene_list_path:
        return SceneList(str(scene_list_path), read_scene_list(scene_list_path, clips), use_masks, offscreen_list)
    partner_indices = choose_wrong_audio_indices([create_side_by_side_scene(clip) for clip in clips], seed)
    pairs = zip(clips, partner_indices, strict=True)
    scenes = [create_side_by_side_scene(clip, clips[index]) for clip, index in pairs if index is not None]
    if not scenes:
        raise InputError(f"{data}: no two clips differ in video and class, so none can be paired; give --scenes")
    return SceneList(f"seeded pairs of {data}", scenes, use_masks, offscreen_list)
