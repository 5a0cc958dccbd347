"""The `Clip` record, and the normalised form of clip ids."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from media.container import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS
from media.images import IMAGE_EXTENSIONS

MASK_SUFFIXES = frozenset({".png", ".pkl"})
LOSSY_MASK_SUFFIXES = frozenset({".jpg", ".jpeg"})  # used only for a clip that has no lossless mask
MEDIA_SUFFIXES = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | AUDIO_EXTENSIONS | MASK_SUFFIXES

YOUTUBE_ID_PATTERN = r"[A-Za-z0-9_-]{11}"

# MUSIC-Duet names a frame `<YouTube id>_<second>_<frame>` or `<YouTube id>_0_1000/frame_<second>/<frame>`.
MUSIC_FPS = 30
MUSIC_FRAME = re.compile(rf"({YOUTUBE_ID_PATTERN})_(\d{{3,4}})_(\d{{5,6}})")
MUSIC_PATH = re.compile(rf"({YOUTUBE_ID_PATTERN})_0_1000(?:/frame_(\d+)/(\d+))?$")

TEST_SPLITS = frozenset({"test", "testing", "val", "valid", "validation", "dev", "eval"})
SPLITS = TEST_SPLITS | {"train", "training"}

Box = tuple[float, ...]  # x0, y0, x1, y1 as fractions of the image's width and height


@dataclass(frozen=True, slots=True)
class Clip:
    """The files and annotations of one video, or of one image with its audio."""

    id: str
    visual: Path | None = None  # a video or image file; None if it is missing
    audio: Path | None = None  # an audio file, or the video itself; None if it is missing
    time: float | None = None  # of the annotated frame, in seconds; None means the middle
    boxes: tuple[Box, ...] | None = None
    mask: Path | None = None
    label: str = ""  # the class, which only evaluation reads
    recording: str = ""  # shared by clips that must stay on one side of a split
    start: float = 0.0  # the clip's offset in seconds, used if its file is an uncut YouTube video
    frames: tuple[Path, ...] = ()  # images spaced evenly over the audio; `visual` is the middle one
    is_test: bool = False  # its row is marked as a test or validation row


def normalise_clip_id(name: str) -> str:
    """Return the path or list entry `name` with forward slashes and without its media extension.

    Both of MUSIC-Duet's spellings of a frame give `<YouTube id>_<second>_<frame>`.
    """
    name = name.replace("\\", "/").removeprefix("./")
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in MEDIA_SUFFIXES:
        name = stem
    match = MUSIC_PATH.search(name)
    return "_".join(filter(None, match.groups())) if match else name


def parse_music_time(match: re.Match[str]) -> float:
    """Return the time in seconds of the frame that `MUSIC_FRAME` matched.

    The frame index adds the fraction of a second only if it agrees with the second at `MUSIC_FPS`.
    """
    second = int(match[2])
    frame_time = int(match[3]) / MUSIC_FPS
    return frame_time if int(frame_time) == second else second
