"""Figures with a row of heatmaps for each scene: `plot`, the gallery of `eval --report`, and training's samples."""

import warnings
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image
lazy from matplotlib import colormaps, rc_context
lazy from matplotlib.figure import Figure

from core.clips import Clip
from core.files import write_atomically
from evaluation.evaluation_set import EvaluationSample, SceneMedia, load_model_media
from evaluation.predictions import Prediction, has_prior_maps, predict_prior_maps
from evaluation.scenes import Scene, create_side_by_side_scene
from media.drawing import draw_outline, get_source_colour, overlay_heatmaps
from metrics import Protocol, binarise_heatmap, normalise_heatmap, score_scene, upsample_maps
lazy from core.model import Model
lazy from inference.images import encode_waveforms, locate_sources

TRAINING_SAMPLE_COUNT = 4  # duets
COLOURMAP = "turbo"
DPI = 100
# Dimensions in pixels.
COLUMN_GAP = 8
CAPTION_HEIGHT = 36
HEADER_HEIGHT = 68
BORDER_WIDTH = 5

type Cells = dict[str, np.ndarray]  # RGB images of one size, by column title


class FigureRow:
    """A caption, and the cells of one scene: those of its input, and then those of each method."""

    def __init__(self, caption: str, input_cells: Cells) -> None:
        self.caption = caption
        self.cells: dict[tuple[int, str, str], np.ndarray] = {}
        self.add_cells(-1, "", input_cells)

    def add_cells(self, method_index: int, method_name: str, cells: Cells) -> None:
        """Add `cells` to the columns of one method. `method_index` orders the methods."""
        self.cells |= {(method_index, method_name, title): image for title, image in cells.items()}


def write_figure(path: Path, rows: Sequence[FigureRow]) -> None:
    """Write `rows` as a PNG or a PDF, according to the suffix of `path`. Cells that a row lacks stay blank."""
    columns = sorted(dict.fromkeys(column for row in rows for column in row.cells), key=lambda column: column[0])
    cell_height, cell_width, _ = next(iter(rows[0].cells.values())).shape
    height = HEADER_HEIGHT + len(rows) * (cell_height + CAPTION_HEIGHT)
    width = COLUMN_GAP + len(columns) * (cell_width + COLUMN_GAP)
    lefts = range(COLUMN_GAP, width, cell_width + COLUMN_GAP)
    tops = range(HEADER_HEIGHT, height, cell_height + CAPTION_HEIGHT)
    figure = Figure((width / DPI, height / DPI), DPI)

    def add_text(text: str, x: float, y: float, size: int, alignment: str, is_math: bool = False) -> None:
        figure.text(x / width, 1 - y / height, text, size=size, ha=alignment, parse_math=is_math)

    for method_index, method_name in dict.fromkeys(column[:2] for column in columns):
        method_lefts = [left for left, column in zip(lefts, columns, strict=True) if column[0] == method_index]
        add_text(method_name, (method_lefts[0] + method_lefts[-1] + cell_width) / 2, 26, 17, "center")
    for left, (_, _, title) in zip(lefts, columns, strict=True):
        add_text(title, left + cell_width / 2, HEADER_HEIGHT - 11, 17, "center", is_math=True)
    for top, row in zip(tops, rows, strict=True):
        add_text(row.caption, COLUMN_GAP, top + cell_height + 22, 14, "left")
        for left, column in zip(lefts, columns, strict=True):
            if column in row.cells:
                figure.figimage(row.cells[column], left, height - top - cell_height, origin="upper")
    image_format = path.suffix.lower().removeprefix(".")
    with (
        write_atomically(path) as temporary_path,
        rc_context({"pdf.fonttype": 42}),  # publishers refuse the default Type 3 fonts
        warnings.catch_warnings(action="ignore", category=UserWarning),  # a clip id may use glyphs that the font lacks
    ):
        figure.savefig(temporary_path, format=image_format, dpi=DPI)


def blend_heatmap(image: np.ndarray, heatmap: np.ndarray, upsample: str = Protocol.upsample) -> np.ndarray:
    """Return the min-max scaled and colour-mapped `heatmap` over `image` in grey, so that hue shows only the map."""
    scaled = normalise_heatmap(upsample_maps(heatmap[None], image.shape[:2], upsample)[0])
    grey = np.asarray(Image.fromarray(image[..., :3]).convert("L"))[..., None]
    return grey // 2 + colormaps[COLOURMAP](scaled, bytes=True)[..., :3] // 2


def describe_sample(sample: EvaluationSample) -> str:
    """Return the scene's name, followed by the classes of its sources if they are known."""
    labels = " + ".join(clip.label for clip, _ in sample.sources if clip.label)
    return f"{sample.scene.name} ({labels})" if labels else sample.scene.name


def compute_scored_masks(prediction: Prediction, protocol: Protocol) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each source, the index of its matched map (S,) and the binary mask (S, H, W) that was scored."""
    sample = prediction.sample
    ground_truths = sample.unpack_ground_truths()
    heatmaps = upsample_maps(prediction.maps["model"], sample.scene.shape, protocol.upsample)
    map_indices = score_scene(heatmaps, ground_truths, sample.windows, protocol).map_indices
    masks = np.zeros_like(ground_truths)
    for source_index, map_index in enumerate(map_indices):
        window = sample.windows[source_index] if protocol.source_wise else np.s_[:, :]
        area = int(ground_truths[source_index].sum())
        masks[source_index][window] = binarise_heatmap(heatmaps[map_index][window], protocol, area)
    return map_indices, masks


def draw_ground_truth_cells(image: np.ndarray, sample: EvaluationSample) -> Cells:
    """Return the scene's `image` with each source's ground truth outlined and filled in that source's colour."""
    ground_truths = sample.unpack_ground_truths()
    tinted = overlay_heatmaps(image[..., :3], ground_truths.astype(np.float32), labels=False)
    return {"ground truth": draw_outline(tinted, ground_truths.any(0))}


def draw_prior_cells(model: Model, media: SceneMedia, scene: Scene) -> Cells:
    """Return the cells of S and M_dom, or no cells if the model's recipe does not define them."""
    if not has_prior_maps(model):
        return {}
    image = media.read_image(scene)
    audio = encode_waveforms(model, [media.read_waveforms(scene)])
    similarity, dominant_region = predict_prior_maps(model, [image], [audio])[0][0]
    return {"$S$": blend_heatmap(image, similarity), r"$M_\mathrm{dom}$": blend_heatmap(image, dominant_region)}


def draw_source_cells(image: np.ndarray, prediction: Prediction, protocol: Protocol, outline: bool = False) -> Cells:
    """Return the heatmap matched to each source, bordered in its colour. With `outline`, outline the scored mask."""
    cells = {}
    for source_index, (map_index, mask) in enumerate(zip(*compute_scored_masks(prediction, protocol), strict=True)):
        blended = blend_heatmap(image, prediction.maps["model"][map_index], protocol.upsample)
        interior = np.s_[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH]
        cell = np.full_like(blended, get_source_colour(source_index))
        cell[interior] = (draw_outline(blended, mask) if outline else blended)[interior]
        cells[f"source {source_index + 1}"] = cell
    return cells


def draw_gallery(
    path: Path, examples: Sequence[tuple[str, Prediction]], media: SceneMedia, protocol: Protocol, model: Model | None
) -> None:
    """Write a figure of captioned predictions, with their scored masks outlined, and with S and M_dom of `model`."""
    rows = []
    for caption, prediction in examples:
        sample = prediction.sample
        image = media.read_image(sample.scene)
        full_caption = f"{caption}, scene {sample.list_index}: {describe_sample(sample)}"
        row = FigureRow(full_caption, draw_ground_truth_cells(image, sample))
        prior_cells = draw_prior_cells(model, media, sample.scene) if model else {}
        row.add_cells(0, "", prior_cells | draw_source_cells(image, prediction, protocol, outline=True))
        rows.append(row)
    write_figure(path, rows)


def draw_training_samples(path: Path, model: Model, clips: Sequence[Clip]) -> None:
    """Write a figure of the model's maps on TRAINING_SAMPLE_COUNT duets of evenly spaced `clips`."""
    clip_count = 2 * TRAINING_SAMPLE_COUNT
    clips = list(dict.fromkeys(clips))
    clips = clips[:: max(1, len(clips) // clip_count)][:clip_count]
    clips += clips[: len(clips) % 2]  # all rows need the same layout
    scenes = [create_side_by_side_scene(*pair) for pair in batched(clips, 2)]
    media = load_model_media(scenes, model, fingerprint=False)
    rows = []
    for scene in scenes:
        if media.get_error(scene):
            continue
        image = media.read_image(scene)
        cells = draw_prior_cells(model, media, scene)
        if model.stage == 2 or not cells:  # the map of stage 1 is S
            audio = encode_waveforms(model, [media.read_waveforms(scene)])
            maps, _ = locate_sources(model, [image], [audio], min(2, model.max_sources))[0][0]
            cells |= {f"map {index + 1}": blend_heatmap(image, heatmap) for index, heatmap in enumerate(maps[:2])}
        rows.append(FigureRow(scene.name, {"image": image[..., :3]} | cells))
    if rows:
        write_figure(path, rows)
