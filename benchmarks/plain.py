"""The baseline: the same networks, run as the field's released code runs them.

That means fp32, eager execution, the default memory format, SciPy spectrograms and no cache.
"""

import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import signal
from scipy.io import wavfile
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
lazy import av

from benchmarks import plain_official
from benchmarks.generated import list_pairs
from core.backbones import RESNET, Backbone
from core.devices import CPU_COUNT
from core.model import Model, to_image_tensor
from scav import Paper
lazy from media.audio import AudioReader
lazy from media.drawing import SOURCE_COLOURS
lazy from media.encoding import VideoWriter

MAX_WORKER_COUNT = 12
OVERLAY_OPACITY = 0.6

type LossFunction = Callable[[Tensor, Tensor], Tensor]


def compute_spectrogram(waveform: np.ndarray) -> Tensor:
    """Return the log spectrogram (1, 552, 121) of 3 s of audio at 22,050 Hz."""
    _, _, power = signal.spectrogram(np.pad(waveform, 551), nperseg=1102, noverlap=551)
    return torch.from_numpy(np.log(power + 1e-7) / 12).float()[None]


class PlainPaper(Paper):
    """`Paper` with spectrograms as its audio input, in place of waveforms."""

    def encode_audio(self, audio: Tensor) -> Tensor:
        return self.encode_spectrogram(audio)


class DuetDataset(Dataset[tuple[Tensor, Tensor]]):
    """Each item is a duet's image and spectrogram, read from two JPEG frames and two WAV files."""

    def __init__(self, directory: Path, pairs: list[tuple[str, str]]) -> None:
        self.directory = directory
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        panels = []
        waveforms = []
        for clip_id in self.pairs[index]:
            panels.append(Image.open(self.directory / f"frames/{clip_id}.jpg").convert("RGB").resize((224, 224)))
            _, samples = wavfile.read(self.directory / f"audio/{clip_id}.wav")
            waveforms.append(samples[22_050:88_200] / 32_768)
        return torch.from_numpy(np.hstack(panels)).permute(2, 0, 1) / 255, compute_spectrogram(np.sum(waveforms, 0))


def create_objective(recipe_name: str, stage: int, device: torch.device) -> tuple[nn.Module, LossFunction]:
    """Return an untrained model of `paper` or `official`, and its loss as a function of images and spectrograms."""
    if recipe_name == "paper":
        model = PlainPaper(Paper.default, stage).to(device).train()
        backbone = Backbone(RESNET, pretrained=False).to(device)
        return model, lambda images, spectrograms: model.duet_loss(backbone(images), model.encode_audio(spectrograms))
    if stage == 1:
        stage1 = plain_official.Stage1().to(device)
        return stage1, lambda *inputs: stage1.compute_outputs(*inputs)[2]
    stage2 = plain_official.Stage2().to(device)
    prior = torch.rand(1, 98, device=device)  # The authors compute their priors before training, which is not timed.
    return stage2, lambda *inputs: stage2(*inputs, prior)[1]


def measure_training_rate(
    recipe_name: str, stage: int, directory: Path, batch_size: int, step_count: int, device: torch.device
) -> float:
    """Return the duets per second on the clips in `directory`, after a warm-up that drains the prefetched batches."""
    worker_count = min(MAX_WORKER_COUNT, CPU_COUNT) if device.type == "cuda" else 0
    warmup_steps = 1 + 2 * worker_count
    pairs = list_pairs([path.stem for path in directory.glob("audio/*")], batch_size * (warmup_steps + step_count))
    is_official = recipe_name == "official"
    dataset = plain_official.PairDataset(directory, pairs, True) if is_official else DuetDataset(directory, pairs)
    model, compute_loss = create_objective(recipe_name, stage, device)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-4)
    for step, (images, spectrograms) in enumerate(DataLoader(dataset, batch_size, num_workers=worker_count), 1):
        loss = compute_loss(images.to(device), spectrograms.to(device))
        optimizer.zero_grad()
        loss.backward()
        if is_official and stage == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        loss.item()
        if step == warmup_steps:
            start_time = time.perf_counter()
    return batch_size * step_count / (time.perf_counter() - start_time)


class OfficialLocaliser:
    """Runs the plain `official`, with untrained weights and constant flow, on one 224×448 frame at a time."""

    def __init__(self, device: torch.device) -> None:
        self.pipeline = plain_official.Pipeline().to(device)

    def __call__(self, image: np.ndarray, waveform: np.ndarray) -> np.ndarray:
        pixels = plain_official.normalise_pixels(np.pad(image, [(0, 0), (0, 0), (0, 2)]))
        return self.pipeline(pixels.contiguous(), plain_official.compute_spectrogram(waveform))


class Localiser(nn.Module):
    """Runs `model` on one frame at a time."""

    def __init__(self, model: Model, device: torch.device, pretrained: bool) -> None:
        super().__init__()
        self.model = model
        if isinstance(model, Paper):
            self.model = PlainPaper(model.recipe, model.stage)
            self.model.load_state_dict(model.get_weights())
        assert model.recipe.backbone
        self.backbone = Backbone(model.recipe.backbone, pretrained)
        self.device = device
        self.to(device).eval()

    @torch.no_grad()
    def forward(self, image: np.ndarray, waveform: np.ndarray) -> np.ndarray:
        """Return two maps (2, h, w) for an RGB `image` (H, W, 3) and a `waveform` (T,)."""
        audio = compute_spectrogram(waveform) if isinstance(self.model, Paper) else torch.from_numpy(waveform)
        images = to_image_tensor(image[None], self.device).contiguous()
        encoded_audio = self.model.encode_audio(self.model.audio_features(audio[None].to(self.device)))
        maps, _ = self.model.locate(images, self.backbone(images), encoded_audio, 2)
        return maps[0].cpu().numpy()


def write_overlay(localiser: Localiser, clip: Path, output_path: Path, rate: float = 4.0) -> None:
    """Analyse `rate` frames per second of `clip`, blend in NumPy, and encode with SCAV's encoder settings."""
    recipe = localiser.model.recipe
    analysed_count = 0
    with av.open(str(clip)) as container, AudioReader(clip, recipe.sample_rate) as audio:
        stream = container.streams.video[0]
        assert stream.guessed_rate
        fps = Fraction(stream.guessed_rate.numerator, stream.guessed_rate.denominator)
        size = stream.codec_context.width, stream.codec_context.height
        input_width = round(224 * size[0] / size[1] / recipe.size_multiple) * recipe.size_multiple
        with VideoWriter(output_path, size, fps) as writer:
            for index, frame in enumerate(container.decode(stream)):
                image = frame.to_ndarray(format="rgb24")
                if index / fps >= analysed_count / rate:
                    resized = np.array(Image.fromarray(image).resize((input_width, 224)))
                    maps = localiser(resized, audio.read_window(analysed_count / rate, 3))
                    heatmaps = [Image.fromarray(heatmap).resize(size, Image.Resampling.BILINEAR) for heatmap in maps]
                    alphas = [OVERLAY_OPACITY * np.asarray(heatmap)[..., None] for heatmap in heatmaps]
                    analysed_count += 1
                blended = image.astype(np.float32)
                for alpha, colour in zip(alphas, SOURCE_COLOURS, strict=False):
                    blended = blended * (1 - alpha) + colour * alpha
                output_frame = av.VideoFrame.from_ndarray(blended.astype(np.uint8), "rgb24").reformat(format="yuv420p")
                writer.write_frame(output_frame, float(index / fps), float((index + 1) / fps))
            with AudioReader(clip, VideoWriter.SAMPLE_RATE) as stereo:
                writer.write_audio(stereo.read_samples(0, round(stereo.find_end_time() * VideoWriter.SAMPLE_RATE)))
