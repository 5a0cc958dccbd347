"""The baseline of `official`: the released model's description followed step by step, under the authors' key names.

It runs in fp32, reads JPEG files and calls SciPy for each sample, evaluates one scene at a time, and scores with
scikit-learn. Only the ResNet's definition comes from SCAV, so the tests also use it as a reference.

    python -m benchmarks.plain_official WEIGHTS_DIRECTORY DATA ANNOTATIONS DEVICE
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import signal
from scipy.io import wavfile
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.utils.data import Dataset

from core.backbones import ResNet18

MEANS = np.array([0.48145466, 0.4578275, 0.40821073, 0.5, 0.5], np.float32)
STDS = np.array([0.26862954, 0.26130258, 0.27577711, 0.5, 0.5], np.float32)
IMAGE_DIRECTORIES = ("frames", "flow/flow_x", "flow/flow_y")


def compute_spectrogram(waveform: np.ndarray) -> Tensor:
    """Return the log spectrogram (1, 257, 276) of `waveform`, repeated to 66,150 samples."""
    _, _, density = signal.spectrogram(np.resize(waveform, 66_150), 22_050, nperseg=512, noverlap=274)
    return torch.from_numpy(np.log(density + 1e-7) / 12).float()[None]


def normalise_pixels(pixels: np.ndarray) -> Tensor:
    """Return the network's input (5, H, W) for uint8 `pixels` (H, W, 5)."""
    return torch.from_numpy((pixels.astype(np.float32) / 255 - MEANS) / STDS).permute(2, 0, 1)


def load_clip(directory: Path, clip_id: str, training: bool) -> tuple[Tensor, Tensor]:
    """Return the panel (5, 224, 224) and the spectrogram of `clip_id` in `directory`, augmented if `training`."""
    position = np.random.rand(2)
    planes = []
    for name in IMAGE_DIRECTORIES:
        image = Image.open(directory / name / f"{clip_id}.jpg")
        width, height = np.array(image.size) * 246 // min(image.size) if training else (224, 224)
        left, top = (position * (width - 223, height - 223)).astype(int)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
        planes.append(pixels[top : top + 224, left : left + 224])
    panel = normalise_pixels(np.dstack(planes))
    rate, samples = wavfile.read(directory / f"audio/{clip_id}.wav")
    if not training:
        samples = samples[int(len(samples) / 2 - 1.5 * rate) : int(len(samples) / 2 + 1.5 * rate)]
    return panel.flip(2) if training and np.random.rand() < 0.5 else panel, compute_spectrogram(samples / 32_767)


class PairDataset(Dataset[tuple[Tensor, Tensor]]):
    """Each item is a pair's image (5, 224, 448) and the mean of its two spectrograms."""

    def __init__(self, directory: Path, pairs: list[tuple[str, str]], training: bool) -> None:
        self.directory = directory
        self.pairs = pairs
        self.training = training

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        clips = [load_clip(self.directory, clip_id, self.training) for clip_id in self.pairs[index]]
        panels, spectrograms = zip(*clips, strict=True)
        return torch.cat(panels, 2), torch.stack(spectrograms).mean(0)


def scale_maps(maps: Tensor) -> Tensor:
    """Return `maps` (..., P) min-max scaled."""
    low = maps.amin(-1, keepdim=True)
    return (maps - low) / (maps.amax(-1, keepdim=True) - low)


def pool_scores(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive and the within-frame negative score of `maps` (..., P)."""
    masks = torch.sigmoid((maps - 0.65) / 0.03), 1 - torch.sigmoid((maps - 0.4) / 0.03)
    positive, negative = ((mask * maps).sum(-1) / (mask.sum(-1) + 1e-8) for mask in masks)
    return positive, negative


class Stage1(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.imgnet = ResNet18(3).requires_grad_(False)
        self.flownet = ResNet18(2)
        self.audnet = ResNet18(1)
        self.flowatt = nn.MultiheadAttention(512, 8, batch_first=True)
        self.attention_proj = nn.Conv2d(512, 512, 1)

    def encode_pairs(self, images: Tensor, spectrograms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return V (B, P, C), V' (B, C, h, w) and `a` (B, C)."""
        visual = self.imgnet.forward_features(images[:, :3])
        patches = visual.flatten(2).mT
        attended, _ = self.flowatt(patches, self.flownet.forward_features(images[:, 3:]).flatten(2).mT, patches)
        attended = self.attention_proj(attended.mT.reshape(visual.shape))
        return patches, visual + attended, self.audnet.forward_features(spectrograms).amax((2, 3))

    def compute_outputs(self, images: Tensor, spectrograms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return S (B, P), V (B, P, C) and the loss."""
        patches, visual, audio = self.encode_pairs(images, spectrograms)
        all_maps = torch.einsum("ic,jcp->ijp", F.normalize(audio), F.normalize(visual.flatten(2)))
        maps = all_maps.diagonal().T
        positive, negative = pool_scores(maps)
        is_other = ~torch.eye(len(maps), dtype=torch.bool, device=maps.device)
        return maps, patches, F.softplus(negative + all_maps[is_other].mean() - positive).mean()


def compute_prior(maps: Tensor, patches: Tensor) -> Tensor:
    """Return M_dom (B, P) from S and V."""
    weighted = patches * maps[..., None]
    background = (weighted * (1 - torch.sigmoid((maps - 0.65) / 0.03))[..., None]).mean(1, keepdim=True)
    seed = weighted[torch.arange(len(maps)), maps.argmax(1)][:, None]
    return scale_maps((weighted - background + 1e-6).norm(dim=-1) - (weighted - seed + 1e-6).norm(dim=-1))


def create_positions() -> Tensor:
    """Return the positional encoding (1, 512, 7, 14)."""
    angles = torch.arange(14)[:, None] * 10_000 ** (-torch.arange(0, 256, 2) / 256)
    table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1).T
    return torch.cat([table[:, :7, None].expand(-1, 7, 14), table[:, None].expand(-1, 7, 14)])[None]


class Stage2(Stage1):
    def __init__(self) -> None:
        super().__init__()
        self.vis_proj = nn.Conv2d(512, 512, 1)
        self.vis_norm = nn.GroupNorm(32, 512)
        self.aud_proj = nn.Linear(512, 512)
        self.aud_norm = nn.LayerNorm(512)
        self.pos_encoder = nn.Module()
        self.pos_encoder.register_buffer("pe", create_positions())
        transformer = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True), 4)
        self.visual_decoupler = nn.ModuleDict({"decoupling_transformer": transformer})
        attention = nn.MultiheadAttention(512, 8, batch_first=True)
        self.audio_decoupler = nn.ModuleDict({"cross_attn": attention, "norm": nn.LayerNorm(512)})

    def forward(self, images: Tensor, spectrograms: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Return both maps (B, 2, P) and the loss."""
        _, visual, audio = self.encode_pairs(images, spectrograms)
        patches = (self.vis_norm(self.vis_proj(visual)) + self.pos_encoder.get_buffer("pe")).flatten(2).mT
        query = self.aud_norm(self.aud_proj(audio))[:, None]
        branch_maps = []
        for gate in prior, 1 - prior:
            f_v = self.visual_decoupler["decoupling_transformer"](patches * gate[..., None])
            f_a = self.audio_decoupler["norm"](query + self.audio_decoupler["cross_attn"](query, f_v, f_v)[0])
            branch_maps.append(F.cosine_similarity(f_v, f_a, dim=-1))
        maps = torch.stack(branch_maps, 1)
        positive, negative = pool_scores(maps)
        return maps, F.softplus((negative - positive) / 0.07).mean(0).sum()


class Pipeline(nn.Module):
    """Both stages in evaluation mode, with untrained weights or with those in `weights_directory`."""

    def __init__(self, weights_directory: Path | None = None) -> None:
        super().__init__()
        self.stage1 = Stage1()
        self.stage2 = Stage2()
        if weights_directory:
            for name, stage in self.named_children():
                stored = torch.load(weights_directory / f"best-{name}.pth", "cpu", weights_only=True)
                stage.load_state_dict(stored["model_state_dict"])
        self.eval()

    def save_weights(self, directory: Path) -> None:
        """Write best-stage1.pth and best-stage2.pth to `directory`, in the layout of the authors' checkpoints."""
        for name, stage in self.named_children():
            torch.save({"model_state_dict": stage.state_dict(), "epoch": 0}, directory / f"best-{name}.pth")

    @torch.no_grad()
    def forward(self, image: Tensor, spectrogram: Tensor) -> np.ndarray:
        """Return the maps (2, 7, 14) of one scene."""
        inputs = [tensor[None].to(self.stage1.attention_proj.weight.device) for tensor in (image, spectrogram)]
        similarity, patches, _ = self.stage1.compute_outputs(*inputs)
        maps, _ = self.stage2(*inputs, compute_prior(similarity, patches))
        return maps.view(2, 7, 14).cpu().numpy()


def score_scene(maps: np.ndarray, ground_truths: np.ndarray) -> tuple[list[float], list[float], float]:
    """Return two sources' IoUs and APs under the better of the two assignments, and the scene's PIAP."""
    upsampled = F.interpolate(torch.from_numpy(maps)[None], ground_truths.shape[1:], mode="bicubic")
    heatmaps = scale_maps(upsampled[0].flatten(1)).numpy()
    targets = ground_truths.reshape(2, -1)
    ious = np.array([[(mask & target).sum() / (mask | target).sum() for mask in heatmaps >= 0.6] for target in targets])
    assignment = [1, 0] if ious[0, 1] + ious[1, 0] > ious[0, 0] + ious[1, 1] else [0, 1]
    precisions = [average_precision_score(*pair) for pair in zip(targets, heatmaps[assignment], strict=True)]
    return ious[[0, 1], assignment].tolist(), precisions, average_precision_score(targets.any(0), heatmaps.mean(0))


def summarise_scores(scores: list[tuple[list[float], list[float], float]]) -> dict[str, float]:
    """Return the metrics in percent, from each scene's `score_scene`."""
    ious, precisions, piaps = (np.ravel(column) for column in zip(*scores, strict=True))
    thresholds = np.arange(21) / 20
    auc = np.trapezoid([np.mean(ious >= threshold) for threshold in thresholds], thresholds)
    fractions = {"cap": precisions.mean(), "piap": piaps.mean(), "ciou@0.3": np.mean(ious >= 0.3), "auc": auc}
    return {name: 100 * float(fraction) for name, fraction in fractions.items()}


def evaluate_benchmark(weights_directory: Path, data: Path, annotations: Path, device: str) -> dict[str, float]:
    """Return the scores on the VGGSound-Duet pairs that `annotations` lists."""
    pipeline = Pipeline(weights_directory).to(device)
    boxes = {record["file"]: record["bbox"] for record in json.loads((annotations / "vggss.json").read_text())}
    rows = csv.reader((annotations / "vggsound_duet_test.csv").read_text().splitlines())
    dataset = PairDataset(data, [(row[0], row[2]) for row in rows], training=False)
    scores = []
    for index, pair in enumerate(dataset.pairs):
        ground_truths = np.zeros((2, 224, 2, 224), bool)
        for panel, clip_id in enumerate(pair):
            for left, top, right, bottom in (np.clip(boxes[clip_id], 0, 1) * 224).astype(int):
                ground_truths[panel, top:bottom, panel, left:right] = True
        scores.append(score_scene(pipeline(*dataset[index]), ground_truths.reshape(2, 224, 448)))
    return summarise_scores(scores)


if __name__ == "__main__":
    print(json.dumps(evaluate_benchmark(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])))
