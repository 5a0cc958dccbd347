"""What is cached of each clip: frozen features and audio, motion, or only a fingerprint."""

import hashlib
import inspect
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import CodeType
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock

from core.backbones import get_weights_path
from core.clips import Clip
from core.devices import autocast
from core.files import write_atomically
from core.model import Model, to_image_tensor
from data import get_media_paths, load_panels_and_fingerprint
from media import MODEL_FPS, PANEL_SIZE, SILENCE_RMS
from media.fingerprints import FINGERPRINT_BYTES, FINGERPRINTS_PER_SAMPLE, compute_file_digest
from media.video import VideoReader
from training.cache import Arrays, Cache, create_cache_error

CACHE_VERSION = 4  # part of each directory's name: increment it when clips would decode differently
FEATURE_METHODS = "encode_image", "audio_features", "cache_images"
PROBE_TOLERANCE = 0.05  # relative error that half precision may cause between two devices
ENCODING_BATCH_SIZES = {"cpu": 1, "cuda": 64}  # on a CPU, rounding also depends on the position in a batch


def _get_cache_directory(root: Path, name: str, *settings: object) -> Path:
    """Return the subdirectory of `root` for the cache `name`, with a hash of its `settings`."""
    settings_hash = hashlib.blake2b(repr((CACHE_VERSION, settings)).encode(), digest_size=4).hexdigest()
    return root / f"{name}-{settings_hash}"


def _describe_bytecode(code: CodeType) -> tuple[object, ...]:
    """Return the instructions, names and constants of `code`, which do not depend on its file or line numbers."""
    constants = [_describe_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, constants


def _describe_methods(model: Model, *names: str) -> list[object]:
    """Return the bytecode of each definition of the methods `names` in the class hierarchy of `model`."""
    methods = [vars(cls)[name] for cls in type(model).__mro__ for name in names if name in vars(cls)]
    return [_describe_bytecode(inspect.unwrap(method).__code__) for method in methods]


def _find_compatible_cache(directory: Path, probe_outputs: Arrays) -> Path:
    """Return the subdirectory of `directory` that was built with the same `probe_outputs`, creating it if needed.

    This detects changes in the functions that the cached methods call, and in the files that they read.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            for index in count():
                probe_path = directory / str(index) / "probe.npz"
                if not probe_path.exists():
                    with write_atomically(probe_path) as temporary_path, temporary_path.open("wb") as file:
                        np.savez(file, allow_pickle=False, **probe_outputs)
                with suppress(ValueError, EOFError, BadZipFile), np.load(probe_path) as stored:
                    has_same_columns = set(stored) == set(probe_outputs)
                    if has_same_columns and all(_are_close(stored[name], probe_outputs[name]) for name in stored):
                        break
    except OSError as error:
        raise create_cache_error(directory.parent, error) from error
    return probe_path.parent


def _are_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Return whether the arrays have the same shape, and a relative L2 error within PROBE_TOLERANCE."""
    if expected.shape != actual.shape:
        return False
    expected = np.nan_to_num(expected.astype(float))
    actual = np.nan_to_num(actual.astype(float))
    return bool(np.linalg.norm(expected - actual) <= PROBE_TOLERANCE * np.linalg.norm(expected))


def create_fingerprint_cache(root: Path) -> Cache:
    """Return the cache under `root` for the fingerprints of test clips, whose copies are excluded from training."""

    def decode_clip(clip: Clip, times: list[float], duration: float) -> Arrays:
        _, fingerprints = load_panels_and_fingerprint(clip, times, duration)
        return {"fingerprint": fingerprints}

    example: Arrays = {"fingerprint": np.zeros((1, FINGERPRINTS_PER_SAMPLE, FINGERPRINT_BYTES), np.uint8)}
    return Cache(_get_cache_directory(root, "fingerprints"), example, decode_clip)


def create_feature_cache(root: Path, model: Model) -> Cache:
    """Return the cache under `root` for each sample's frozen features and audio. `model` must have its backbone."""
    recipe = model.recipe
    loader = model.create_loader(training=True)

    @torch.inference_mode()
    def encode_rows(rows: Arrays) -> Arrays:
        with autocast(model.device, model.precision):
            tensors = model.cache_images(to_image_tensor(rows["panel"], model.device))
            tensors["audio"] = model.audio_features(torch.from_numpy(rows["waveform"]).to(model.device))
        arrays = {name: array for name, array in rows.items() if name not in ("panel", "waveform")}
        for name, tensor in tensors.items():
            arrays[name] = (tensor.half() if tensor.is_floating_point() else tensor).cpu().numpy()
        return arrays | {"audible": rows["waveform"].std(1) > SILENCE_RMS}

    probe_outputs = encode_rows(loader.create_probe())
    backbone_digest = recipe.backbone and compute_file_digest(get_weights_path(recipe.backbone))
    settings = (
        backbone_digest,
        type(loader).__qualname__,
        loader.sample_rate,
        loader.seconds,
        _describe_methods(model, *FEATURE_METHODS),
    )
    directory = _find_compatible_cache(_get_cache_directory(root, "features", *settings), probe_outputs)
    batch_size = ENCODING_BATCH_SIZES[model.device.type]
    return Cache(directory, probe_outputs, loader.load_samples, encode_rows, batch_size, loader.list_extra_files)


def create_motion_cache(root: Path, model: Model) -> Cache:
    """Return the cache under `root` for `model.cache_motion` of each video sample, over the segment of its audio."""
    seconds = model.recipe.cached_seconds
    frame_count = round(seconds * MODEL_FPS)
    black_frame = np.zeros((PANEL_SIZE, PANEL_SIZE, 3), np.uint8)

    def decode_clip(clip: Clip, times: list[float], duration: float) -> Arrays:
        rows = []
        video_path, _ = get_media_paths(clip)
        with VideoReader(video_path) as video:
            for time in times:
                frame_times = np.maximum(0, time - seconds / 2 + (np.arange(frame_count) + 0.5) / MODEL_FPS)
                timed_frames = video.iter_images(iter(frame_times.tolist()), (PANEL_SIZE, PANEL_SIZE))
                frames = [frame for _, frame in timed_frames] or [black_frame]
                frames += frames[-1:] * (frame_count - len(frames))
                rows.append(model.cache_motion(torch.from_numpy(np.stack(frames))))
        return {name: np.stack([row[name].numpy() for row in rows]) for name in rows[0]}

    # The probe is a panel, a shifted copy and a darker copy.
    panel = model.create_loader(training=True).create_probe()["panel"][0, ..., :3]
    probe_frames = np.stack([panel, np.roll(panel, 2, 1), panel - panel // 10])
    probe_outputs = {name: flow.numpy() for name, flow in model.cache_motion(torch.from_numpy(probe_frames)).items()}
    settings = seconds, _describe_methods(model, "cache_motion")
    directory = _find_compatible_cache(_get_cache_directory(root, "motion", *settings), probe_outputs)
    example = {name: np.zeros((1, frame_count, *flow.shape[1:]), flow.dtype) for name, flow in probe_outputs.items()}
    return Cache(directory, example, decode_clip)
