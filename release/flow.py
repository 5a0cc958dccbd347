"""Optical flow as the authors compute it: OpenCV's TV-L1, with each component scaled to bytes."""

import hashlib
from types import ModuleType

import numpy as np
from filelock import FileLock
from PIL import Image

from core.files import MissingDependencyError, get_default_cache_directory, write_atomically
from media import PANEL_SIZE, Size
from media.images import open_image

JPEG_QUALITY = 95  # OpenCV's default, with which the authors save their flow.
MAX_REPEATED_FRAMES = 5  # More identical frames than this are a static scene.


def import_opencv() -> ModuleType:
    """Return `cv2`, or raise `MissingDependencyError` if it is absent or lacks the contrib modules."""
    try:
        import cv2
        import cv2.optflow
    except ImportError as error:
        raise MissingDependencyError(
            "the official recipe needs OpenCV for the optical flow of videos;"
            " install it with: pip install opencv-contrib-python-headless"
        ) from error
    return cv2


def compute_flow(previous_frame: np.ndarray, frame: np.ndarray, size: Size) -> np.ndarray:
    """Return the flow between two RGB frames as uint8 (height, width, 2), resized to `size`.

    The channels are x and y. Each is min-max scaled to 0..255, so identical frames give zeros.
    """
    cv2 = import_opencv()
    grey_frames = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (previous_frame, frame)]
    flow = cv2.optflow.DualTVL1OpticalFlow_create().calc(*grey_frames, None)
    components = [cv2.normalize(flow[..., axis], None, 0, 255, cv2.NORM_MINMAX).astype(np.uint8) for axis in (0, 1)]
    return cv2.resize(np.dstack(components), size, interpolation=cv2.INTER_LINEAR)


def load_panel_flow(previous_frame: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return `compute_flow` at the size of a panel, after JPEG compression.

    TV-L1 takes seconds, so the JPEG file stays in the cache directory under a digest of the two frames.
    """
    frames = np.stack([previous_frame, frame])
    digest = hashlib.blake2b(repr(frames.shape).encode() + frames.tobytes(), digest_size=16).hexdigest()
    path = get_default_cache_directory() / "flow" / f"{digest}.jpg"
    if not path.exists():
        flow = compute_flow(previous_frame, frame, (PANEL_SIZE, PANEL_SIZE))
        # x lies above y. A panel is a whole number of JPEG blocks, so each is compressed as it would be alone.
        stacked = Image.fromarray(np.vstack([flow[..., 0], flow[..., 1]]))
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")), write_atomically(path) as temporary_path:
            stacked.save(temporary_path, "JPEG", quality=JPEG_QUALITY)
    with open_image(path) as image:
        return np.dstack(np.vsplit(np.asarray(image), 2))


def compute_keyframe_flow(frames: np.ndarray, index: int) -> np.ndarray:
    """Return the flow (H, W, 2) that ends at `frames[index]`, for RGB `frames` (T, H, W, 3) at a fixed rate.

    A video with a lower frame rate has repeated frames, so the flow starts at the latest frame that differs.
    """
    frame = frames[index]
    earlier_frames = frames[max(0, index - MAX_REPEATED_FRAMES) : index][::-1]
    previous_frame = next((other for other in earlier_frames if not np.array_equal(other, frame)), frame)
    return compute_flow(previous_frame, frame, (frame.shape[1], frame.shape[0]))
