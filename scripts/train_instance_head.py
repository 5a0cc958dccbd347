"""Distil the teacher's labels into the instance head: python -m scripts.train_instance_head --help."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from core.backbones import DINO, Backbone
from core.devices import autocast, choose_device, choose_precision, prefetch
from core.model import to_image_tensor
from media import PANEL_SIZE, Size
from plus.instances import WEIGHTS_PATH, InstanceHead, Votes, get_patch_positions

PATCH_SIZE = 14
GRID_WIDTHS = 16, 21, 28, 32  # patches across a training image
MIN_WIDE_GRID = 24  # from which a layout may have more columns than rows
LAYOUT_PROBABILITIES = {(1, 1): 0.6, (1, 2): 0.22, (1, 3): 0.06, (2, 2): 0.06, (2, 3): 0.06}  # by (rows, columns)
MAX_STRETCH = 1.5  # of a crop's aspect ratio
MIN_ZOOM = 0.75  # a crop's width, as a fraction of the widest possible one
PASTE_PROBABILITY = 0.3  # of adding one more instance from another frame, which teaches occlusion
MAX_PASTED_AREA = 0.3
MAX_WEIGHTED_INSTANCES = 3  # a frame is sampled in proportion to its instances, up to this many
MIN_COVERAGE = 0.3  # of a patch by an instance, from which the patch votes
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.1

type LabelledFrame = tuple[Image.Image, Image.Image]  # RGB, and instance indices
type View = tuple[np.ndarray, np.ndarray]  # the same as arrays (H, W, 3) and (H, W)


def crop_randomly(frame: LabelledFrame, size: Size, min_zoom: float, rng: np.random.Generator) -> View:
    """Return a random part of `frame`, resized to `size` and mirrored half of the time."""
    image, labels = frame
    aspect_ratio = size[0] / size[1]
    aspect_ratio *= np.clip(image.width / image.height / aspect_ratio, 1 / MAX_STRETCH, MAX_STRETCH) ** rng.random()
    width = min(image.width, image.height * aspect_ratio) * rng.uniform(min_zoom, 1)
    height = min(image.height, width / aspect_ratio)
    left = rng.random() * (image.width - width)
    top = rng.random() * rng.random() * (image.height - height)  # mostly near the top, where heads are
    box = left, top, min(image.width, left + width), min(image.height, top + height)
    step = rng.choice([-1, 1])
    cropped_labels = np.array(labels.resize(size, Image.Resampling.NEAREST, box), np.int64)
    return np.array(image.resize(size, Image.Resampling.BICUBIC, box))[:, ::step], cropped_labels[:, ::step]


def paste_instance(view: View, frame: LabelledFrame, rng: np.random.Generator) -> None:
    """Draw a random instance of `frame` over `view`, aligned with its bottom edge."""
    image, labels = view
    height, width = labels.shape
    source_height = int(height * rng.uniform(0.6, 1))
    source_width = min(width, source_height * frame[0].width // frame[0].height)
    source_image, source_labels = crop_randomly(frame, (source_width, source_height), 1, rng)
    if not source_labels.any():
        return
    rows, columns = np.nonzero(source_labels == rng.choice(source_labels[source_labels > 0]))
    target_columns = columns + rng.integers(-source_width // 3, width - 2 * source_width // 3 + 1)
    is_visible = (target_columns >= 0) & (target_columns < width)
    if is_visible.sum() <= MAX_PASTED_AREA * labels.size:
        target = rows[is_visible] + height - source_height, target_columns[is_visible]
        image[target] = source_image[rows[is_visible], columns[is_visible]]
        labels[target] = labels.max() + 1


def compose_view(sample_frame: Callable[[], LabelledFrame], grid_width: int, rng: np.random.Generator) -> View:
    """Return a random layout of random frames, PANEL_SIZE high and `grid_width` patches wide."""
    layouts = list(LAYOUT_PROBABILITIES)
    row_count, column_count = layouts[rng.choice(len(layouts), p=list(LAYOUT_PROBABILITIES.values()))]
    if grid_width < MIN_WIDE_GRID:
        column_count = row_count
    width = grid_width * PATCH_SIZE
    image = np.zeros((PANEL_SIZE, width, 3), np.uint8)
    labels = np.zeros((PANEL_SIZE, width), np.int64)
    for row, column in product(range(row_count), range(column_count)):
        rows = slice(row * PANEL_SIZE // row_count, (row + 1) * PANEL_SIZE // row_count)
        columns = slice(column * width // column_count, (column + 1) * width // column_count)
        size = columns.stop - columns.start, rows.stop - rows.start
        image[rows, columns], tile_labels = crop_randomly(sample_frame(), size, MIN_ZOOM, rng)
        labels[rows, columns] = np.where(tile_labels > 0, tile_labels + labels.max(), 0)
    while row_count == 1 and rng.random() < PASTE_PROBABILITY:
        paste_instance((image, labels), sample_frame(), rng)
    return image, labels


def compute_targets(labels: Tensor) -> Tensor:
    """Return each patch's objectness, vote weight, centre and extent (B, P, 6) from instance `labels` (B, H, W)."""
    coverage = F.avg_pool2d(F.one_hot(labels[:, 1::2, 1::2]).permute(0, 3, 1, 2).float(), PATCH_SIZE // 2)
    positions = get_patch_positions(coverage.shape[2:], labels.device)
    coverage = coverage.flatten(2)
    areas = coverage.sum(2, keepdim=True) + 1e-6
    centres = coverage @ positions / areas
    extents = ((coverage @ positions**2 / areas - centres**2).relu() + 0.25).sqrt()
    objectness = 1 - coverage[:, 0, :, None]
    coverage[:, 0] = 0
    fractions, owners = coverage.mT.max(2, keepdim=True)
    weights = fractions * (fractions > MIN_COVERAGE) * areas.take_along_dim(owners, 1).clamp_min(4).rsqrt()
    return torch.cat([objectness, weights, centres.take_along_dim(owners, 1), extents.take_along_dim(owners, 1)], 2)


def compute_vote_loss(votes: Votes, targets: Tensor) -> Tensor:
    """Return the objectness loss plus the L1 errors of centres and extents, relative to each object's extent."""
    objectness, weights, centres, extents = targets.split([1, 1, 2, 2], 2)
    errors = (votes.centres - centres).abs() / (extents + 1) + (votes.log_extents - extents.log()).abs() / 4
    vote_loss = (weights * errors).sum() / weights.sum().clamp_min(1e-6)
    return F.binary_cross_entropy_with_logits(votes.objectness, objectness[..., 0]) + vote_loss


@click.command(context_settings={"show_default": True})
@click.argument("label_directory", type=Path)
@click.option("--out", type=Path, default=WEIGHTS_PATH, help="The weights file to write.")
@click.option("--batches", default=1200, help="Batches of augmented views whose features are cached in memory.")
@click.option("--batch-size", default=32, help="Each view's features take 0.3 MB.")
@click.option("--epochs", default=8)
@click.option("--device", "device_name", default="auto")
def main(label_directory: Path, out: Path, batches: int, batch_size: int, epochs: int, device_name: str) -> None:
    """Train on the frames that scripts.label_instances wrote to LABEL_DIRECTORY."""
    device = choose_device(device_name)
    torch.manual_seed(0)
    paths = sorted(label_directory.glob("*.png"))
    frames = list(prefetch(lambda path: (Image.open(path.with_suffix(".jpg")).copy(), Image.open(path).copy()), paths))
    weights = np.array([min(MAX_WEIGHTED_INSTANCES, np.count_nonzero(labels.histogram()[1:])) for _, labels in frames])
    cumulative_weights = np.cumsum(weights + 0.5)

    def compose_batch(seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)

        def sample_frame() -> LabelledFrame:
            return frames[cumulative_weights.searchsorted(rng.uniform(0, cumulative_weights[-1]))]

        grid_width = int(rng.choice(GRID_WIDTHS))
        images, labels = zip(*(compose_view(sample_frame, grid_width, rng) for _ in range(batch_size)), strict=True)
        return np.stack(images), np.stack(labels)

    backbone = Backbone(DINO).to(device)
    examples = []
    for images, labels in tqdm(prefetch(compose_batch, range(batches)), "features", batches, disable=None):
        with torch.no_grad(), autocast(device, choose_precision(device)):
            features = backbone(to_image_tensor(images, device))
        examples.append((features.half(), compute_targets(torch.from_numpy(labels).to(device))))

    head = InstanceHead().to(device)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, epochs * batches, pct_start=0.1)
    for epoch in range(epochs):
        losses = []
        for index in torch.randperm(batches).tolist():
            features, targets = examples[index]
            loss = compute_vote_loss(head(features.float()), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.detach())
        click.echo(f"Epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")
    save_file({name: tensor.half().cpu().contiguous() for name, tensor in head.state_dict().items()}, out)


if __name__ == "__main__":
    main()
