"""Recall and false matches of the fingerprints: python -m benchmarks.copies VIDEO_DIRECTORY. Requires ffmpeg."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np

from core.devices import prefetch
lazy from core.clips import Clip
lazy from core.discovery import expand_input_path
lazy from data import get_sample_times, load_panels, read_duration
lazy from media.fingerprints import (
    FINGERPRINT_BYTES,
    MAX_AUDIO_DISTANCE,
    MAX_IMAGE_DISTANCE,
    compute_sample_fingerprints,
    group_packed_copies,
    pack_fingerprints,
)

TRAINING_SET_SIZE = 150_000
TEST_SET_SIZE = 5_000
FINGERPRINTS_PER_CLIP = 7  # of the random clips; about that of a 10 s clip
ENCODINGS = {  # ffmpeg options, by the copy's file name
    "small.mp4": "-vf scale=-2:120 -preset ultrafast -crf 35 -b:a 24k -ar 16000",
    "squashed.avi": "-vf scale=256:256,fps=30 -c:v mpeg4 -q:v 10 -c:a libmp3lame -ar 44100 -ac 2",
    "slow.mkv": "-vf fps=10 -preset ultrafast -af volume=0.5 -c:a libopus",
    "trimmed-start.mp4": "-ss 0.5 -vf scale=-2:180 -preset ultrafast",
    "trimmed-both.mp4": "-ss 0.77 -t 2.5 -vf scale=-2:180 -preset ultrafast",
    "trimmed-small.mp4": "-ss 0.5 -vf scale=-2:120 -preset ultrafast -crf 35 -b:a 24k -ar 16000",
}


def read_fingerprints(path: Path) -> bytes:
    clip = Clip("", path, path)
    duration = read_duration(clip)
    times = get_sample_times(clip, duration, dense=True)
    load_images = partial(load_panels, clip, duration=duration)
    return pack_fingerprints(compute_sample_fingerprints(path, times, duration, load_images))


def read_copy_fingerprints(name: str, path: Path) -> bytes:
    """Return the fingerprints of a copy of `path` with the encoding `name`."""
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, name)
        subprocess.run(["ffmpeg", "-v", "error", "-i", path, *ENCODINGS[name].split(), copy_path], check=True)
        return read_fingerprints(copy_path)


def sample_random_clips(count: int) -> list[bytes]:
    rng = np.random.default_rng(0)
    return [rng.bytes(FINGERPRINTS_PER_CLIP * FINGERPRINT_BYTES) for _ in range(count)]


def report_recall(paths: Sequence[Path], originals: Sequence[bytes]) -> None:
    """Print how many copies of `paths` are matched with their `originals`, among random clips."""
    distractors = sample_random_clips(TRAINING_SET_SIZE)
    for name in ENCODINGS:  # one search each, so that no copy is matched through another
        copies = list(prefetch(partial(read_copy_fingerprints, name), paths))
        labels = group_packed_copies([*originals, *copies, *distractors])
        detected_count = np.sum(labels[: len(paths)] == labels[len(paths) : 2 * len(paths)])
        click.echo(f"{name}: {detected_count} of {len(paths)} copies detected among {TRAINING_SET_SIZE:,} other clips")


def report_false_matches(paths: Sequence[Path], clips: Sequence[bytes]) -> None:
    """Compare all fingerprints of different `clips`. Print the matches, and estimate their number in a large set."""
    words = [np.frombuffer(clip, np.uint64).reshape(-1, 2, 2) for clip in clips]
    owners = np.repeat(np.arange(len(clips)), [len(clip_words) for clip_words in words])
    all_words = np.concatenate(words)
    match_counts = np.zeros(2)
    pair_count = 0
    for index, clip_words in enumerate(words):
        is_later = owners > index
        distances = np.bitwise_count(clip_words[:, None] ^ all_words[is_later]).sum(-1)
        matches = distances <= (MAX_IMAGE_DISTANCE, MAX_AUDIO_DISTANCE)
        is_copy = matches.all(-1).any(0)
        for other_index in np.unique(owners[is_later][is_copy]):
            click.echo(f"matched: {paths[index].name} and {paths[other_index].name}")
        match_counts += matches.sum((0, 1))
        pair_count += distances[..., 0].size
    # Joint matches are too rare to count, so multiply the two marginal rates, with add-one smoothing.
    rates = (match_counts + 1) / pair_count
    click.echo(
        f"{len(clips)} clips, {len(owners)} fingerprints; match rate in image {rates[0]:.1e}, audio {rates[1]:.1e}"
    )
    expected_count = rates.prod() * TEST_SET_SIZE * TRAINING_SET_SIZE * FINGERPRINTS_PER_CLIP**2
    click.echo(
        f"false matches of {TEST_SET_SIZE:,} clips against {TRAINING_SET_SIZE:,}, if independent: {expected_count:.1f}"
    )


@click.command()
@click.argument("videos", type=click.Path(exists=True, path_type=Path))
@click.option("--every", default=8, help="Re-encode every Nth video.")
def main(videos: Path, every: int) -> None:
    paths = expand_input_path(videos, include_images=False)
    clips = list(prefetch(read_fingerprints, paths))
    report_false_matches(paths, clips)
    report_recall(paths[::every], clips[::every])
    for count in TRAINING_SET_SIZE // 10, TRAINING_SET_SIZE:
        random_clips = sample_random_clips(count)
        start_time = time.process_time()
        group_packed_copies(random_clips)
        click.echo(f"search among {count:,} clips: {time.process_time() - start_time:.1f} s of CPU time")


if __name__ == "__main__":
    main()
