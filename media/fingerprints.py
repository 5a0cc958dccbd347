"""File digests, and perceptual fingerprints that identify a clip after re-encoding and trimming.

A fingerprint hashes one frame and a window of audio. A clip has one for its middle, and one for each anchor: a time
at which the audio's energy is the highest of its neighbourhood. Trimming moves the middle, but not the anchors.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image
lazy from scipy.fft import dctn
lazy from scipy.ndimage import gaussian_filter1d, maximum_filter1d
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from core.files import require_file
from media import SILENCE_RMS
lazy from media.audio import AudioReader
lazy from media.container import END_TOLERANCE_SECONDS

DIGEST_END_BYTES = 1 << 15  # bytes that the short digest reads at each end of a file
SHORT_DIGEST_LENGTH = 20  # hexadecimal digits

FINGERPRINT_SAMPLE_RATE = 8000
FINGERPRINT_SECONDS = 10.0  # audio around the middle that is hashed, and around a sample time that has anchors
FINGERPRINT_BYTES = 32  # 128 bits for the image, then 128 bits for the audio
MAX_IMAGE_DISTANCE = 40  # Hamming distance between copies
MAX_AUDIO_DISTANCE = 18
SORT_COUNT = 48  # sort orders in which `_find_matching_pairs` searches
NEIGHBOUR_COUNT = 3  # following fingerprints that each is compared with, in each order

FINGERPRINTS_PER_SAMPLE = 16  # the middle's, then the anchors'
ANCHOR_WINDOW_SAMPLES = 8192  # hashed around an anchor; no other anchor is in this window
ENERGY_HOP_SAMPLES = 16
ENERGY_SMOOTHING_SAMPLES = 320  # standard deviation of the Gaussian
BAND_EDGES = np.geomspace(8, 208, 25).astype(int)  # bins of a 512-point FFT: 125 to 3,250 Hz


def compute_file_digest(path: Path) -> str:
    """Return a hexadecimal digest of the bytes of `path`."""
    status = require_file(path)
    return _compute_cached_digest(path.absolute(), status.st_size, status.st_mtime_ns)


@lru_cache(64)  # many clips may be segments of one long file
def _compute_cached_digest(path: Path, size: int, _modification_time: int) -> str:
    """Return a hash of the size and both ends (the short digest of formats 1 and 2), then a hash of every byte."""
    with path.open("rb") as file:
        head = file.read(DIGEST_END_BYTES)
        file.seek(max(0, size - DIGEST_END_BYTES))
        short_digest = hashlib.blake2b(b"%d" % size + head + file.read(), digest_size=SHORT_DIGEST_LENGTH // 2)
        file.seek(0)
        return short_digest.hexdigest() + hashlib.file_digest(file, "sha256").hexdigest()[:SHORT_DIGEST_LENGTH]


def _hash_image(image: np.ndarray) -> np.ndarray:
    """Return the signs of the 128 lowest-frequency DCT coefficients of the RGB `image`, without the mean."""
    grey = np.asarray(Image.fromarray(image).convert("F").resize((32, 32), Image.Resampling.BOX))
    order = np.argsort(np.add.outer(np.arange(16), np.arange(16)).ravel(), kind="stable")[1:129]
    return dctn(grey, norm="ortho")[:16, :16].ravel()[order] > 0.01


def _transform_audio(waveform: np.ndarray) -> np.ndarray:
    """Return the DCT (time, frequency) of the log spectrogram of `waveform`. Only row 0 depends on equalisation."""
    padded = np.pad(waveform, (0, max(0, 8192 - len(waveform))))
    windows = np.lib.stride_tricks.sliding_window_view(padded, 512)[::128]
    power = np.abs(np.fft.rfft(windows * np.hanning(512))) ** 2
    band_power = np.add.reduceat(power, BAND_EDGES, 1)[:, :-1]
    return dctn(np.log(band_power / (band_power.mean() + 1e-12) + 0.01), norm="ortho")


def _pack_hashes(image: np.ndarray, audio_coefficients: np.ndarray) -> np.ndarray:
    return np.packbits(np.concatenate([_hash_image(image), audio_coefficients.ravel() > 0.01]))


def compute_fingerprint(image: np.ndarray, waveform: np.ndarray) -> np.ndarray:
    """Return a perceptual hash, uint8 (FINGERPRINT_BYTES,), that re-encoding changes little.

    `image` is the clip's middle frame. `waveform` is its middle FINGERPRINT_SECONDS at FINGERPRINT_SAMPLE_RATE, or
    all of its audio if that is shorter.
    """
    return _pack_hashes(image, _transform_audio(waveform)[1:17, :8])


def _find_anchors(waveform: np.ndarray) -> np.ndarray:
    """Return the sample indices of the strongest anchors whose windows lie inside `waveform`."""
    frequencies = np.fft.rfftfreq(len(waveform)) * 512
    in_band = (frequencies >= BAND_EDGES[0]) & (frequencies < BAND_EDGES[-1])  # encoders alter the rest
    power = np.fft.irfft(np.fft.rfft(waveform) * in_band, len(waveform)) ** 2
    energy = np.add.reduceat(power, np.arange(0, len(power), ENERGY_HOP_SAMPLES)) / ENERGY_HOP_SAMPLES
    energy = gaussian_filter1d(energy, ENERGY_SMOOTHING_SAMPLES / ENERGY_HOP_SAMPLES)
    radius = ANCHOR_WINDOW_SAMPLES // 2 // ENERGY_HOP_SAMPLES
    is_peak = (energy == maximum_filter1d(energy, 2 * radius + 1)) & (energy > SILENCE_RMS**2)
    peaks = radius + np.flatnonzero(is_peak[radius : -radius - 1])
    return peaks[np.argsort(-energy[peaks])[: FINGERPRINTS_PER_SAMPLE - 1]] * ENERGY_HOP_SAMPLES


def _transform_anchors(audio: AudioReader, time: float) -> dict[float, np.ndarray]:
    """Return the audio coefficients (8, 16) of each anchor near `time`, by the anchor's time in seconds."""
    waveform = audio.read_window(time, FINGERPRINT_SECONDS)
    half_window = ANCHOR_WINDOW_SAMPLES // 2
    coefficients = {}
    for index in _find_anchors(waveform).tolist():
        anchor_time = round(time - FINGERPRINT_SECONDS / 2 + index / FINGERPRINT_SAMPLE_RATE, 3)
        # Column 0 is omitted: it is the energy over time, which has the same peak at every anchor.
        coefficients[anchor_time] = _transform_audio(waveform[index - half_window : index + half_window])[1:9, 1:17]
    return coefficients


def compute_sample_fingerprints(
    audio_path: Path,
    times: Sequence[float],
    duration: float,
    load_images: Callable[[list[float]], Sequence[np.ndarray]],
) -> np.ndarray:
    """Return uint8 (len(`times`), FINGERPRINTS_PER_SAMPLE, FINGERPRINT_BYTES) for a clip of `duration` seconds.

    Each of the ascending sample `times` gets the fingerprint of the clip's middle, those of the anchors near it, and
    then the middle's again as padding. `load_images` returns the clip's RGB images at ascending times. It is asked for
    `times` too, so that the caller can keep those images and decode only once.
    """
    with AudioReader(audio_path, FINGERPRINT_SAMPLE_RATE) as audio:
        end_time = audio.find_end_time()
        middle_waveform = audio.read_window(end_time / 2, min(max(end_time, 0.1), FINGERPRINT_SECONDS))
        track_index = audio.track_index
    with AudioReader(audio_path, FINGERPRINT_SAMPLE_RATE, track_index) as audio:
        anchors = [_transform_anchors(audio, time) for time in times]
    anchor_times = {
        time for sample_anchors in anchors for time in sample_anchors if 0 <= time < duration - END_TOLERANCE_SECONDS
    }
    image_times = sorted({*times, *anchor_times})
    images = {}
    if image_times and image_times[0] - FINGERPRINT_SECONDS < duration / 2 < image_times[-1] + FINGERPRINT_SECONDS:
        image_times = sorted({*image_times, duration / 2})
    else:  # a seek is faster than decoding the frames in between
        (images[duration / 2],) = load_images([duration / 2])
    images.update(zip(image_times, load_images(image_times), strict=True))
    middle = compute_fingerprint(images[duration / 2], middle_waveform)
    fingerprints = np.tile(middle, (len(times), FINGERPRINTS_PER_SAMPLE, 1))
    for sample_fingerprints, sample_anchors in zip(fingerprints, anchors, strict=True):
        for index, time in enumerate(sorted(anchor_times.intersection(sample_anchors)), 1):
            sample_fingerprints[index] = _pack_hashes(images[time], sample_anchors[time])
    return fingerprints


def pack_fingerprints(fingerprints: np.ndarray) -> bytes:
    """Return the concatenation of the distinct `fingerprints` (..., FINGERPRINT_BYTES), in their order."""
    return b"".join(dict.fromkeys(split_fingerprints(fingerprints.tobytes())))


def split_fingerprints(packed: bytes) -> list[bytes]:
    """Return each fingerprint in a result of `pack_fingerprints`."""
    return [packed[start : start + FINGERPRINT_BYTES] for start in range(0, len(packed), FINGERPRINT_BYTES)]


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the fingerprints `first` and `second` (..., FINGERPRINT_BYTES) match in both image and audio."""
    distances = np.bitwise_count(first.view(np.uint64) ^ second.view(np.uint64))
    image_distance = distances[..., 0] + distances[..., 1]
    audio_distance = distances[..., 2] + distances[..., 3]
    return (image_distance <= MAX_IMAGE_DISTANCE) & (audio_distance <= MAX_AUDIO_DISTANCE)


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the connected component (`node_count`,) of each node in the undirected graph with `edges` (E, 2)."""
    adjacency = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return connected_components(adjacency, directed=False)[1]


def _find_matching_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """Return the indices (E, 2) of pairs of `fingerprints` (N, FINGERPRINT_BYTES) that are copies.

    The search is locality-sensitive hashing: each pass sorts by four random bytes and compares neighbours. Copies
    agree in most bytes, so some pass makes them adjacent.
    """
    rng = np.random.default_rng(0)
    indices = np.arange(len(fingerprints), dtype=np.uint64)
    pairs = [np.empty((0, 2), int)]
    for _ in range(SORT_COUNT):
        key_bytes = fingerprints[:, rng.choice(FINGERPRINT_BYTES, 4, replace=False)]
        keys = np.ascontiguousarray(key_bytes).view(np.uint32)[:, 0].astype(np.uint64)
        order = np.sort(keys << 32 | indices).astype(np.uint32)  # a stable argsort, several times faster
        ordered = fingerprints.take(order, 0)
        for offset in range(1, NEIGHBOUR_COUNT + 1):
            matches = np.flatnonzero(are_copies(ordered[:-offset], ordered[offset:]))
            pairs.append(np.stack([order[matches], order[matches + offset]], 1))
    return np.concatenate(pairs)


def group_packed_copies(packed: Sequence[bytes]) -> np.ndarray:
    """Return a label (N,) for each result of `pack_fingerprints`. Two have the same label if any fingerprints match."""
    fingerprints = np.frombuffer(b"".join(packed), np.uint8).reshape(-1, FINGERPRINT_BYTES)
    counts = np.array([len(item) // FINGERPRINT_BYTES for item in packed], int)
    owners = np.repeat(np.arange(len(packed)), counts)
    return label_components(len(packed), owners[_find_matching_pairs(fingerprints)])
