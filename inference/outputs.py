"""The files that `infer` writes for a clip: an overlay, a summary image, a JSON, a CSV, heatmaps and masks."""

import math
import tempfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import IO

import numpy as np
from PIL import Image
from tqdm import tqdm

from core.files import write_csv
from inference.localiser import Analysis
from inference.records import OUTPUT_SUFFIXES, Json, compute_output_checksum, encode_result, get_mask_filename
from inference.sources import Frame, resample_frames
from inference.summary import SEGMENT_COLUMNS
from media import FRAMES_PER_TIMESTEP, MODEL_FPS
from media.audio import AudioReader
from media.drawing import overlay_heatmaps
from media.encoding import VideoWriter
from media.overlay import write_overlay
from media.sheets import write_summary_image

PREVIEW_COUNT = 6  # frames in the summary image
PEAK_SAMPLE_RATE = 8000  # at which audio is decoded for the summary image
PEAK_COUNT = 2000
PEAK_BLOCK_COUNT = 20  # the audio is read in this many blocks, to bound memory


def show_progress(frames: Iterable[Frame], description: str, total: int | None) -> tqdm[Frame]:
    """Return `frames` with a progress bar that appears on a terminal after one second."""
    return tqdm(frames, description, total, unit="timestep", disable=None, leave=False, delay=1)


class ClipWriter:
    """Runs `analysis` and writes its files. Heatmaps are kept in `heatmap_file`, so that long clips fit in memory."""

    def __init__(self, analysis: Analysis, heatmap_file: IO[bytes]) -> None:
        self.analysis = analysis
        self.heatmap_file = heatmap_file
        start, end = analysis.time_range
        duration = min(end, analysis.end_time or math.inf) - start
        total = math.ceil(duration * MODEL_FPS / FRAMES_PER_TIMESTEP) if 0 < duration < math.inf else None
        # Evenly spaced candidates for the summary image, keyed by whether they have sources.
        previews: dict[bool, list[Frame]] = {True: [], False: []}
        strides = {True: 1, False: 1}
        counts = Counter[bool]()
        for frame in show_progress(analysis.iter_timesteps(), "analyse", total):
            for source in frame.sources:
                heatmap_file.write(source.map.astype(np.float16).tobytes())
            is_active = bool(frame.sources)
            if counts[is_active] % strides[is_active] == 0:
                previews[is_active].append(frame)
                if len(previews[is_active]) > 4 * PREVIEW_COUNT:
                    previews[is_active] = previews[is_active][::2]
                    strides[is_active] *= 2
            counts[is_active] += 1
        self.timesteps = analysis.timesteps
        self.previews = previews[True] or previews[False]
        source_filter = analysis.source_filter
        min_plane_count = source_filter.max_sources if source_filter.min_confidence == 0 else 1
        max_id = max((source.id for frame in self.timesteps for source in frame.sources), default=0)
        self.plane_count = max(min_plane_count, max_id + 1)

    def read_timesteps(self) -> Iterator[Frame]:
        """Yield the timesteps with their heatmaps."""
        grid = self.analysis.grid
        self.heatmap_file.seek(0)
        for frame in self.timesteps:
            sources = []
            for source in frame.sources:
                heatmap = np.frombuffer(self.heatmap_file.read(2 * math.prod(grid)), np.float16)
                sources.append(replace(source, map=heatmap.reshape(grid).astype(np.float32)))
            yield replace(frame, sources=sources)

    def resample_timesteps(self, timesteps: Iterable[Frame]) -> Iterable[Frame]:
        """Return a video's `timesteps` at the output rate, or an image's single one."""
        analysis = self.analysis
        if analysis.image is not None:
            return timesteps
        return resample_frames(timesteps, analysis.time_range[0], analysis.rate)

    def compute_shot_lags(self) -> dict[int, float]:
        """Return the median lag in seconds of each shot that has one, with the longest shot first."""
        lags_by_shot = defaultdict(list)
        for frame in self.timesteps:
            if frame.lag is not None:
                lags_by_shot[frame.shot].append(frame.lag)
        shots = sorted(lags_by_shot, key=lambda shot: -len(lags_by_shot[shot]))
        return {shot: median_low(lags_by_shot[shot]) for shot in shots}

    def write_json(self, path: Path, header: Json) -> None:
        """Write the clip's results after the keys of `header`."""
        analysis = self.analysis
        lags = self.compute_shot_lags()
        frames = []
        for frame in self.resample_timesteps(self.timesteps):
            sources = [
                {"id": source.id, "confidence": source.confidence, "box": source.box, "peak": source.peak}
                for source in frame.sources
            ]
            frames.append(
                {"time": round(frame.time, 6), "shot": frame.shot, "lag": lags.get(frame.shot), "sources": sources}
            )
        result = {
            "width": analysis.size[0],
            "height": analysis.size[1],
            "audio_track": analysis.audio_track,
            "audio_track_count": analysis.audio_track_count,
            "damage": analysis.damage,
            "lag": next(iter(lags.values()), None),
            "clip": analysis.summary._asdict(),
            "segments": [segment._asdict() for segment in analysis.segments],
            "frames": frames,
        }
        path.write_bytes(encode_result(header | result))

    def write_heatmaps(self, path: Path) -> None:
        """Write `maps` and `times` in the format of numpy.savez_compressed, one frame at a time."""
        times = [round(frame.time, 6) for frame in self.resample_timesteps(self.timesteps)]
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            with archive.open("maps.npy", "w", force_zip64=True) as file:
                shape = (len(times), self.plane_count, *self.analysis.grid)
                np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
                for frame in self.resample_timesteps(self.read_timesteps()):
                    file.write(self.stack_heatmaps(frame).tobytes())
            with archive.open("times.npy", "w") as file:
                np.save(file, np.array(times))

    def write_masks(self, directory: Path) -> None:
        """Create `directory`, with a binary PNG for each source in each output frame."""
        directory.mkdir()
        for frame_index, frame in enumerate(self.resample_timesteps(self.read_timesteps())):
            for source in frame.sources:
                path = directory / get_mask_filename(frame_index, source.id)
                Image.fromarray(source.mask).save(path, compress_level=1)

    def write_summary_image(self, path: Path) -> None:
        """Write preview frames above the waveform and a timeline of each source's confidence."""
        tiles = []
        for index in np.unique(np.linspace(0, len(self.previews) - 1, PREVIEW_COUNT).round().astype(int)):
            frame = self.previews[index]
            tiles.append((overlay_heatmaps(frame.image, self.stack_heatmaps(frame)), f"{frame.time:.2f} s"))
        confidences = np.zeros((len(self.timesteps), self.plane_count))
        for row, frame in zip(confidences, self.timesteps, strict=True):
            for source in frame.sources:
                row[source.id] = source.confidence or 1
        time_edges = np.array([*(frame.time for frame in self.timesteps), self.timesteps[-1].end_time])
        cut_times = [current.time for previous, current in pairwise(self.timesteps) if previous.shot != current.shot]
        with self.analysis.open_audio(PEAK_SAMPLE_RATE) as audio:
            audio_peaks = read_audio_peaks(audio, time_edges[0], time_edges[-1])
        write_summary_image(path, tiles, time_edges, confidences, audio_peaks, cut_times)

    def write_overlay_video(self, path: Path) -> None:
        """Write the video with its heatmaps drawn over it, and its audio."""
        analysis = self.analysis
        with (
            analysis.open_video() as video,
            analysis.open_audio(VideoWriter.SAMPLE_RATE) as audio,
            show_progress(self.read_timesteps(), "overlay", len(self.timesteps)) as frames,
        ):
            timesteps = ((frame.time, self.stack_heatmaps(frame)) for frame in frames)
            write_overlay(path, video, audio, timesteps, analysis.time_range)

    def stack_heatmaps(self, frame: Frame) -> np.ndarray:
        """Return the heatmaps (plane_count, h, w) of `frame`, indexed by source id and zero for absent sources."""
        heatmaps = np.zeros((self.plane_count, *frame.grid), np.float32)
        for source in frame.sources:
            heatmaps[source.id] = source.map
        return heatmaps


def read_audio_peaks(audio: AudioReader, start: float, end: float) -> np.ndarray:
    """Return the peak amplitude in each of PEAK_COUNT equal intervals between the seconds `start` and `end`."""
    samples_per_peak = max(1, round((end - start) * audio.sample_rate / PEAK_COUNT))
    block_size = samples_per_peak * PEAK_COUNT // PEAK_BLOCK_COUNT
    block_starts = np.linspace(start, end, PEAK_BLOCK_COUNT, endpoint=False) * audio.sample_rate
    blocks = (np.abs(audio.read_samples(round(block_start), block_size)) for block_start in block_starts)
    return np.concatenate([block.reshape(2, -1, samples_per_peak).max((0, 2)) for block in blocks])


def write_clip_outputs(
    analysis: Analysis, directory: Path, header: Json, *, write_video: bool, write_masks: bool
) -> list[str]:
    """Run `analysis` and write its files into the empty `directory`, each named by its suffix alone.

    The JSON starts with the keys of `header`. Returns the suffixes that were written.
    """
    with tempfile.TemporaryFile(dir=directory) as heatmap_file:
        writer = ClipWriter(analysis, heatmap_file)
        if analysis.image is not None:
            heatmaps = writer.stack_heatmaps(next(writer.read_timesteps()))
            overlay = Image.fromarray(overlay_heatmaps(analysis.image, heatmaps))
            overlay.save(directory / ".overlay.png", "PNG", compress_type=zlib.Z_RLE)  # faster, at a similar size
        else:
            if write_video:
                writer.write_overlay_video(directory / ".overlay.mp4")
            writer.write_summary_image(directory / ".summary.png")
            write_csv(directory / ".csv", [SEGMENT_COLUMNS, *(segment.to_row() for segment in analysis.segments)])
        if write_masks:
            writer.write_masks(directory / ".masks")
        writer.write_heatmaps(directory / ".npz")
        paths = (directory / suffix for suffix in OUTPUT_SUFFIXES)
        checksums = {path.name: compute_output_checksum(path) for path in paths if path.exists()}
        suffixes = [".json", *checksums]
        writer.write_json(directory / ".json", header | {"files": suffixes, "checksums": checksums})
    return suffixes
