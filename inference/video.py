"""Inference on video: the model runs on the key frames of each chunk, and every timestep gets its sources."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, pairwise

import numpy as np
import torch

from core.model import Model, extract_windows, is_audible
from inference.images import create_source, find_input_crop, get_grid_shape, get_input_size
from inference.shots import Chunk, get_first_frame_index, split_into_chunks
from inference.sources import TIME_TOLERANCE, Frame, SourceFilter
from inference.tracking import KeyFrameObjects, Tracker
from media import AUDIO_SECONDS, MODEL_FPS, Size
from media.arrays import ArrayAudioReader, ArrayVideoReader
from media.audio import AudioReader, downmix_to_mono
from media.framing import compute_decode_zoom, create_thumbnail, crop_model_input, is_blank, paste_maps_on_grid
from media.video import VideoReader

AUDIBLE_WINDOW_SECONDS = 0.4  # a timestep is audible if this window around it is not silent
LETTERBOX_SAMPLE_COUNT = 5  # frames sampled across a video to detect its letterbox
MAX_STATIC_CHANGE = 15.0  # mean grey levels of change per second up to which a shot counts as static
MIN_KEY_FRAMES = 3  # per chunk, unless the chunk is too short for them
STATIC_INTERVAL_FACTOR = 1.6  # lengthens a static shot's key-frame interval; more would lose small moving objects


def count_key_frames(images: list[np.ndarray], interval: float) -> int:
    """Return how many key frames `images` at MODEL_FPS need: one per `interval` seconds, or fewer if static."""
    seconds = len(images) / MODEL_FPS
    thumbnails = map(create_thumbnail, images[::MODEL_FPS])
    changes = [np.abs(current - previous).mean() for previous, current in pairwise(thumbnails)]
    is_static = np.median(changes or [0]) <= MAX_STATIC_CHANGE
    min_count = min(MIN_KEY_FRAMES, round(seconds / min(interval, 1)))
    return max(1, min_count, round(seconds / interval / (STATIC_INTERVAL_FACTOR if is_static else 1)))


def choose_key_timesteps(usable: np.ndarray, key_frame_count: int) -> list[int]:
    """Split the timesteps into `key_frame_count` segments, and return the `usable` one nearest each one's centre."""
    key_timesteps = []
    for segment in np.array_split(np.arange(len(usable)), min(len(usable), key_frame_count)):
        candidates = segment[usable[segment]]
        centre = segment[len(segment) // 2]
        if len(candidates):
            key_timesteps.append(int(candidates[np.abs(candidates - centre).argmin()]))
    return key_timesteps


@torch.inference_mode()
def locate_key_frame_objects(
    model: Model,
    chunk: Chunk,
    waveform: np.ndarray,
    query_indices: list[int],
    usable: np.ndarray,
    source_count: int,
    grid: Sequence[int],
) -> tuple[KeyFrameObjects | None, float | None]:
    """Run `model` on the key frames of `chunk`, and return their objects and the audio's lag in seconds.

    `query_indices` holds each timestep's index into `chunk.images`. Only timesteps that are `usable` become key
    frames; if there is none, both results are None.
    """
    queried_images = chunk.images[query_indices[0] : query_indices[-1] + 1]
    key_timesteps = choose_key_timesteps(usable, count_key_frames(queried_images, model.recipe.keyframe_interval))
    if not key_timesteps:
        return None, None
    keyframe_indices = [query_indices[timestep] for timestep in key_timesteps]
    crop = find_input_crop(model, (chunk.images[index] for index in keyframe_indices))
    frames = torch.from_numpy(crop_model_input(chunk.images, crop, model.recipe.size_multiple)).to(model.device)
    samples = torch.from_numpy(waveform).to(model.device)
    queries = torch.tensor(query_indices, device=model.device)
    heatmaps, confidences, *extras = model.video(frames, samples, keyframe_indices, queries, source_count)
    pasted = paste_maps_on_grid(heatmaps, crop, chunk.images[0].shape, grid)
    lag = round(extras[0].item(), 3) if extras and not extras[0].isnan() else None
    track_indices = extras[1].cpu().numpy() if len(extras) > 1 else None
    return KeyFrameObjects(key_timesteps, pasted, confidences.float().cpu().numpy(), track_indices), lag


def analyse_chunk(
    model: Model,
    chunk: Chunk,
    audio: AudioReader | ArrayAudioReader,
    tracker: Tracker,
    source_filter: SourceFilter,
    size: Size,
) -> Iterator[Frame]:
    """Yield a frame for each timestep of `chunk`, with ids from `tracker` and coordinates in a video of `size`."""
    sample_rate = model.sample_rate
    grid = get_grid_shape(model, size)
    first_sample = round((chunk.first_index / MODEL_FPS - AUDIO_SECONDS / 2) * sample_rate)
    sample_count = round((len(chunk.images) / MODEL_FPS + AUDIO_SECONDS) * sample_rate)
    waveform = downmix_to_mono(audio.read_samples(first_sample, sample_count))
    query_indices = [indices[len(indices) // 2] - chunk.first_index for indices in chunk.timesteps]
    queries = torch.tensor(query_indices)
    audible = is_audible(extract_windows(torch.from_numpy(waveform), queries, AUDIBLE_WINDOW_SECONDS, sample_rate))
    usable = audible.numpy() & [not is_blank(chunk.images[index]) for index in query_indices]
    objects, lag = locate_key_frame_objects(
        model, chunk, waveform, query_indices, usable, source_filter.max_sources, grid
    )
    if objects:
        tracker.start_chunk(objects)
    for timestep, frame_indices in enumerate(chunk.timesteps):
        sources = []
        max_confidence = 0.0 if audible[timestep] else None
        if objects and usable[timestep]:
            confidences = objects.interpolate_confidences(timestep)
            max_confidence = float(confidences.max())
            selected = source_filter.select_indices(confidences)
            heatmaps = [objects.interpolate_heatmap(timestep, index) for index in selected]
            tracks = objects.get_track_indices(timestep)
            source_ids = tracker.assign_ids(heatmaps, [tracks[index] for index in selected], tracks)
            for source_id, confidence, heatmap in sorted(zip(source_ids, confidences[selected], heatmaps, strict=True)):
                sources.append(create_source(model, source_id, confidence, heatmap, size))
        yield Frame(
            time=frame_indices.start / MODEL_FPS,
            shot=chunk.shot,
            sources=sources,
            image=chunk.images[query_indices[timestep]],
            grid=grid,
            end_time=frame_indices.stop / MODEL_FPS,
            max_confidence=max_confidence,
            lag=lag,
        )


def analyse_video(
    model: Model,
    video: VideoReader | ArrayVideoReader,
    audio: AudioReader | ArrayAudioReader,
    source_filter: SourceFilter,
    time_range: tuple[float, float],
) -> Iterator[Frame]:
    """Yield a frame for each timestep in `time_range`, in seconds. The range does not change any timestep's result."""
    start, end = time_range
    size = video.size
    first_index = get_first_frame_index(start)
    zoom = 1.0
    if model.recipe.crop_letterbox:
        zoom = compute_decode_zoom(video.sample_frames(LETTERBOX_SAMPLE_COUNT, get_input_size(model, size)), size)
    input_size = get_input_size(model, size, zoom)
    times = (index / MODEL_FPS for index in count(first_index))
    images = (image for _, image in video.iter_images(times, input_size, fast=size[0] >= 2 * input_size[0]))
    chunks = (chunk for chunk in split_into_chunks(images, first_index) if chunk.output_range.stop > start * MODEL_FPS)
    for shot, (_, shot_chunks) in enumerate(groupby(chunks, lambda chunk: chunk.shot)):
        tracker = Tracker()
        for chunk in shot_chunks:
            for frame in analyse_chunk(model, chunk, audio, tracker, source_filter, size):
                time = max(start, frame.time)
                end_time = min(end, frame.end_time, video.display_end_time)
                if time < end_time - TIME_TOLERANCE:
                    yield replace(frame, time=time, end_time=end_time, shot=shot)
            if chunk.output_range.stop >= end * MODEL_FPS:
                return
