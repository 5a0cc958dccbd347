"""Random clips in the authors' layout, for benchmarks and tests where no data set is available."""

import base64
import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import wavfile

from core.files import write_csv


def write_random_clips(directory: Path, clip_count: int, sample_rate: int, seconds: float) -> list[str]:
    """Write 640×360 frames, flow and 16-bit audio of `clip_count` clips to `directory`, and return their ids."""
    rng = np.random.default_rng(0)
    images = {"frames": ((45, 80, 3), (640, 360)), "flow/flow_x": ((9, 9), (224, 224))}
    images["flow/flow_y"] = images["flow/flow_x"]
    for name in *images, "audio":
        (directory / name).mkdir(parents=True)
    clip_ids = []
    for _ in range(clip_count):
        clip_id = f"{base64.b64encode(rng.bytes(8), b'xy').decode()[:11]}_000030"
        for name, (noise_shape, size) in images.items():
            noise = Image.fromarray(rng.integers(256, size=noise_shape, dtype=np.uint8))
            noise.resize(size).save(directory / name / f"{clip_id}.jpg")
        samples = rng.uniform(-1, 1, round(seconds * sample_rate)) * rng.uniform(1000, 9000)
        wavfile.write(directory / f"audio/{clip_id}.wav", sample_rate, samples.astype(np.int16))
        clip_ids.append(clip_id)
    return clip_ids


def list_pairs(clip_ids: list[str], pair_count: int) -> list[tuple[str, str]]:
    """Return `pair_count` pairs, each of a clip and the next."""
    return [(clip_ids[index % len(clip_ids)], clip_ids[(index + 1) % len(clip_ids)]) for index in range(pair_count)]


def write_duet_annotations(directory: Path, clip_ids: list[str]) -> None:
    """Write VGGSound-Duet's two files to `directory`. As there, each clip is in two pairs; its box is random."""
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 0.6, 0.6], [0.4, 0.4, 1, 1], (len(clip_ids), 1, 4)).tolist()
    classes = {clip_id: f"class_{index % 100}" for index, clip_id in enumerate(clip_ids)}
    records = [{"file": name, "class": classes[name], "bbox": box} for name, box in zip(clip_ids, boxes, strict=True)]
    rows = [(left, classes[left], right, classes[right]) for left, right in list_pairs(clip_ids, len(clip_ids))]
    write_csv(directory / "vggsound_duet_test.csv", rows)
    (directory / "vggss.json").write_text(json.dumps(records))
