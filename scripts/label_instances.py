"""Label frames of training sets with the teacher: python -m scripts.label_instances --help. Needs transformers."""

from pathlib import Path

import click
import torch
from PIL import Image
from tqdm import tqdm

from checkpoint import load
from core.devices import choose_device, get_rank, get_world_size
from core.files import write_atomically
from core.lists import find_clips
from core.model import to_image_tensor
from data import get_media_paths, load_panels, load_waveforms, read_duration
from media import AUDIO_SECONDS
from media.framing import compute_input_size
from media.images import is_image, resize_image
from scripts.teacher import DETECTOR, SEGMENTER, Teacher

VIDEO_POSITIONS = 0.3, 0.7  # the frames to label, as fractions of the duration
PEAK_COUNT = 2
MIN_PEAK_CONFIDENCE = 0.4


@click.command(context_settings={"show_default": True})
@click.option("--data", type=Path, multiple=True, required=True, help="Training directory or manifest; repeatable.")
@click.option("--out", type=Path, required=True, help="Output directory. A rerun resumes it, and ranks share it.")
@click.option("--checkpoint", default="starter", help="The plus model whose peaks prompt the segmenter.")
@click.option("--detector", default=DETECTOR, help="Hugging Face name or directory.")
@click.option("--segmenter", default=SEGMENTER, help="Hugging Face name or directory.")
@click.option("--device", default="auto")
def main(data: tuple[Path, ...], out: Path, checkpoint: str, detector: str, segmenter: str, device: str) -> None:
    """Write each frame as <name>.jpg and, unless the teacher rejects it, its instance indices as <name>.png."""
    model = load(checkpoint, device, fast=True)
    teacher = Teacher(detector, segmenter, choose_device(device))
    clips = [(f"{path.stem}-{clip.id}".replace("/", "-"), clip) for path in data for clip in find_clips(path, "train")]
    for name, clip in tqdm(clips[get_rank() :: get_world_size()], "label", disable=None):
        duration = read_duration(clip)
        for position in [0.5] if is_image(get_media_paths(clip)[0]) else VIDEO_POSITIONS:
            image_path = out / f"{name}-{position}.jpg"
            if image_path.exists():
                continue
            (frame,) = load_panels(clip, [position * duration], duration, None)
            frame = resize_image(frame, compute_input_size(frame.shape[1::-1], model.recipe.size_multiple))
            (waveform,) = load_waveforms(clip, [position * duration], model.sample_rate, AUDIO_SECONDS)
            image = to_image_tensor(frame[None], model.device)
            with torch.inference_mode():
                heatmaps, confidences = model(image, torch.tensor(waveform[None], device=model.device), PEAK_COUNT)
            labels = teacher.label_instances(image, heatmaps[confidences >= MIN_PEAK_CONFIDENCE])
            if labels is not None:
                with write_atomically(image_path.with_suffix(".png")) as temporary_path:
                    Image.fromarray(labels.byte().cpu().numpy()).save(temporary_path, "PNG")
            with write_atomically(image_path) as temporary_path:
                Image.fromarray(frame).save(temporary_path, "JPEG", quality=95)


if __name__ == "__main__":
    main()
