"""The scenes of the published benchmarks, read from their original annotation files."""

import math
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

from core.clips import Box, Clip, normalise_clip_id
from core.discovery import find_child, read_directory
from core.files import InputError, read_json, read_rows
from core.lists import BENCHMARK_ID, ClipIndex
from evaluation.scene_lists import attach_masks
from evaluation.scenes import Scene, SceneList, create_side_by_side_scene

VGGSS_FRAME_SECONDS = 5.0  # the time of the annotated frame
BENCHMARK_FILENAMES = {  # in order of preference
    "vggss": ["vggss.json"],
    "vggsound-duet": ["vggsound_duet_test.csv"],
    "vggsound-instruments": ["vgginstruments_multi_test.csv"],
    "music-duet": ["duettest.json", "music_duet.json"],
}

type SourceAnnotation = tuple[str, tuple[Box, ...]]  # a class and its boxes
type PairRow = tuple[int, list[str]]  # a line number, and the cells id, class, id, class


def _parse_box(values: Any, is_xywh: bool = False) -> Box:
    """Return the corners of a box given as x0, y0, x1, y1 or, if `is_xywh`, as x, y, width, height."""
    x0, y0, x1, y1 = map(float, values)
    if not math.isfinite(x0 + y0 + x1 + y1):
        raise ValueError(f"box {values}")
    return (x0, y0, x0 + x1, y0 + y1) if is_xywh else (x0, y0, x1, y1)


def _read_box_annotations(path: Path, is_music: bool) -> dict[str, list[SourceAnnotation]]:
    """Return the sources of each clip id in VGG-SS's JSON file, or in either of MUSIC-Duet's."""
    content = read_json(path)
    annotations: dict[str, list[SourceAnnotation]] = {}
    try:
        if not is_music:
            for entry in content:
                boxes = tuple(map(_parse_box, entry["bbox"]))
                annotations[normalise_clip_id(entry["file"])] = [(str(entry["class"]), boxes)]
        elif isinstance(content, list):
            for entry in content:
                annotations[normalise_clip_id(entry["file"])] = [
                    (str(entry[f"class_src{index}"]), (_parse_box(entry[f"bbox_src{index}"], is_xywh=True),))
                    for index in (1, 2)
                ]
        else:
            for name, entry in content.items():
                if len(entry["bbox"]) == 2:
                    annotations[normalise_clip_id(name)] = [
                        (f"category {box['category_id']}", (_parse_box(box["normbox"], is_xywh=True),))
                        for box in entry["bbox"]
                    ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}: not the benchmark's annotation file ({type(error).__name__}: {error})") from error
    return annotations


def _read_pair_rows(path: Path) -> list[PairRow]:
    rows = list(dropwhile(lambda row: not BENCHMARK_ID.search(row[1][0]), read_rows(path)))  # skip titles and headers
    for line_number, cells in rows:
        if len(cells) != 4:
            raise InputError(f"{path}, line {line_number}: expected id,class,id,class")
    return rows


def _find_annotation_file(directory: Path, filenames: list[str]) -> Path:
    for filename in filenames:
        if path := find_child(directory, filename):
            return path
    raise InputError(f"{directory / filenames[0]}: no such file; give --annotations the directory that contains it")


def _index_clips(data: Path | None, clip_ids: list[str]) -> ClipIndex:
    return ClipIndex(read_directory(data) if data else [], clip_ids, data)


def _load_music_scenes(path: Path, data: Path | None) -> list[Scene]:
    """Return MUSIC-Duet's scenes, each of which has both sources in one panel."""
    annotations = _read_box_annotations(path, is_music=True)
    clip_index = _index_clips(data, list(annotations))
    scenes = []
    for clip_id, sources in annotations.items():
        clip = clip_index.find_unique_clip(clip_id)
        scenes.append(Scene((clip,), tuple((replace(clip, label=label, boxes=boxes), 0) for label, boxes in sources)))
    return scenes


def _load_vggsound_clips(name: str, path: Path, pair_rows: list[PairRow], data: Path | None) -> list[Clip]:
    """Return the benchmark's clips with their classes, and with VGG-SS's boxes where it uses them."""
    if name == "vggsound-instruments":
        labels = {normalise_clip_id(cells[column]): cells[column + 1] for _, cells in pair_rows for column in (0, 2)}
        clip_index = _index_clips(data, list(labels))
        return [replace(clip_index.find_unique_clip(clip_id), label=label) for clip_id, label in labels.items()]
    box_path = path if name == "vggss" else _find_annotation_file(path.parent, BENCHMARK_FILENAMES["vggss"])
    annotations = _read_box_annotations(box_path, is_music=False)
    clip_index = _index_clips(data, list(annotations))
    return [
        replace(clip_index.find_unique_clip(clip_id), label=label, boxes=boxes, time=VGGSS_FRAME_SECONDS)
        for clip_id, [(label, boxes)] in annotations.items()
    ]


def _load_vggsound_scenes(
    name: str, path: Path, data: Path | None, use_masks: bool, mask_directory: Path | None
) -> list[Scene]:
    pair_rows = [] if name == "vggss" else _read_pair_rows(path)
    clips = _load_vggsound_clips(name, path, pair_rows, data)
    if use_masks and not mask_directory and not any(clip.mask for clip in clips):
        mask_directory = (data and find_child(data, "masks")) or find_child(path.parent, "masks")
    clips = attach_masks(clips, mask_directory)
    if use_masks and not any(clip.mask for clip in clips):
        raise InputError(f"{mask_directory or data or path.parent}: none of the benchmark's masks; give --masks DIR")
    if name == "vggss":
        return [create_side_by_side_scene(clip) for clip in clips]
    clips_by_id = {clip.id: clip for clip in clips}
    scenes = []
    for line_number, cells in pair_rows:
        names = cells[::2]
        if unknown_names := [name for name in names if normalise_clip_id(name) not in clips_by_id]:
            raise InputError(f"{path}, line {line_number}: vggss.json has no clip '{unknown_names[0]}'")
        scenes.append(create_side_by_side_scene(*(clips_by_id[normalise_clip_id(name)] for name in names)))
    return scenes


def load_benchmark_scenes(
    name: str, annotations: Path, data: Path | None, use_masks: bool, mask_directory: Path | None
) -> SceneList:
    """Return the scenes of the benchmark `name`. `annotations` is its main file, or the directory of its files."""
    path = annotations if annotations.is_file() else _find_annotation_file(annotations, BENCHMARK_FILENAMES[name])
    if name == "music-duet" and use_masks:
        raise InputError(f"{path}: MUSIC-Duet has boxes and no masks; omit --mask")
    use_masks = use_masks or name == "vggsound-instruments"
    if name == "music-duet":
        scenes = _load_music_scenes(path, data)
    else:
        scenes = _load_vggsound_scenes(name, path, data, use_masks, mask_directory)
    if not scenes:
        raise InputError(f"{path}: contains no scenes")
    mask_benchmark_name = f"VGGSound-DuetMask ({path.name})" if name == "vggsound-duet" else None
    return SceneList(f"{name} ({path.name})", scenes, use_masks, mask_benchmark_name=mask_benchmark_name)
