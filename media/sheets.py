"""Writing contact sheets, a clip's summary image and training curves."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
lazy from matplotlib.figure import Figure

from core.files import write_atomically
from media.drawing import get_source_colour, load_font
from media.images import resize_image

TEXT_COLOUR = "#222222"
LINE_COLOUR = "#999999"
# Dimensions in pixels.
MAX_TILE_HEIGHT = 400
CONTACT_SHEET_WIDTH = 1400
SUMMARY_WIDTH = 1200
TIMELINE_LEFT = 80
TIMELINE_RIGHT = 1180
TIMELINE_WIDTH = TIMELINE_RIGHT - TIMELINE_LEFT
WAVEFORM_HEIGHT = 56
SOURCE_ROW_HEIGHT = 30

Tile = tuple[np.ndarray, str]  # RGB image, caption


def _draw_tiles(tiles: Sequence[Tile], column_count: int, width: int, footer_height: int = 0) -> Image.Image:
    """Return an image of `width` with rows of captioned `tiles`, above an empty footer of `footer_height` pixels."""
    first_image, first_caption = tiles[0]
    cell_width = width // column_count
    height_ratio = first_image.shape[0] / first_image.shape[1]
    tile_height = round(min(MAX_TILE_HEIGHT, (cell_width - 8) * height_ratio))
    tile_width = round(tile_height / height_ratio)
    row_height = tile_height + 24 + 14 * first_caption.count("\n")
    row_count = math.ceil(len(tiles) / column_count)
    sheet = Image.new("RGB", (width, row_count * row_height + 4 + footer_height), "white")
    for index, (image, caption) in enumerate(tiles):
        row, column = divmod(index, column_count)
        centre = round((column + 0.5) * cell_width)
        top = (row + 1) * row_height - tile_height
        sheet.paste(Image.fromarray(resize_image(image, (tile_width, tile_height))), (centre - tile_width // 2, top))
        ImageDraw.Draw(sheet).text(
            (centre, top - 3), caption, TEXT_COLOUR, load_font(12), "md", align="center", spacing=2
        )
    return sheet


def write_contact_sheet(path: Path, tiles: Sequence[Tile], columns: int = 4) -> None:
    """Write `tiles` to the PNG `path`, `columns` to a row."""
    with write_atomically(path) as temporary_path:
        _draw_tiles(tiles, columns, CONTACT_SHEET_WIDTH).save(temporary_path, "PNG", compress_level=1)


def _draw_waveform(draw: ImageDraw.ImageDraw, top: int, audio_peaks: np.ndarray) -> None:
    starts = np.arange(TIMELINE_WIDTH) * audio_peaks.size // TIMELINE_WIDTH
    column_peaks = np.maximum.reduceat(audio_peaks.ravel(), starts)
    heights = column_peaks / max(audio_peaks.max(), 1e-3) * (WAVEFORM_HEIGHT - 6) / 2
    centre = top + WAVEFORM_HEIGHT / 2
    for x, height in enumerate(heights.tolist(), TIMELINE_LEFT):
        draw.line([(x, centre - height), (x, centre + height)], LINE_COLOUR)
    draw.text((TIMELINE_LEFT - 8, centre), "audio", TEXT_COLOUR, load_font(13), "rm")


def _draw_source_row(
    draw: ImageDraw.ImageDraw, baseline: int, confidences: np.ndarray, source_id: int, label: str
) -> None:
    """Draw a bar above `baseline` for each of `confidences` (TIMELINE_WIDTH,)."""
    colour = tuple(get_source_colour(source_id).tolist())
    for column in np.flatnonzero(confidences).tolist():
        x = TIMELINE_LEFT + column
        draw.line([(x, baseline), (x, baseline - (SOURCE_ROW_HEIGHT - 4) * confidences[column])], colour)
    draw.line([(TIMELINE_LEFT, baseline), (TIMELINE_RIGHT, baseline)], LINE_COLOUR)
    draw.text((TIMELINE_LEFT - 8, baseline - SOURCE_ROW_HEIGHT / 2), label, TEXT_COLOUR, load_font(13), "rm")


def write_summary_image(
    path: Path,
    key_frames: Sequence[Tile],
    time_edges: np.ndarray,
    confidences: np.ndarray,
    audio_peaks: np.ndarray,
    cut_times: Sequence[float],
) -> None:
    """Write a PNG with `key_frames` above the waveform and each source's timeline.

    `confidences` (T, K) holds each source's confidence between consecutive `time_edges` (T + 1,), in seconds.
    `audio_peaks` is the peak amplitude in equal intervals of the same time range.
    """
    first_image, _ = key_frames[0]
    max_columns = 3 if first_image.shape[0] < first_image.shape[1] else 6
    rows_height = WAVEFORM_HEIGHT + SOURCE_ROW_HEIGHT * confidences.shape[1]
    footer_height = rows_height + 40
    image = _draw_tiles(key_frames, min(len(key_frames), max_columns), SUMMARY_WIDTH, footer_height)
    draw = ImageDraw.Draw(image)
    top = image.height - footer_height + 6
    bottom = top + rows_height
    start = time_edges[0]
    duration = max(time_edges[-1] - start, 1e-3)

    _draw_waveform(draw, top, audio_peaks)
    column_times = start + (np.arange(TIMELINE_WIDTH) + 0.5) * duration / TIMELINE_WIDTH
    timesteps = np.clip(np.searchsorted(time_edges, column_times, "right") - 1, 0, len(confidences) - 1)
    for source_id, column_confidences in enumerate(confidences[timesteps].T):
        baseline = top + WAVEFORM_HEIGHT + SOURCE_ROW_HEIGHT * (source_id + 1)
        label = f"source {source_id}" if confidences.any() else "no source"
        _draw_source_row(draw, baseline, column_confidences, source_id, label)

    def convert_time_to_x(time: float) -> float:
        return float(TIMELINE_LEFT + (time - start) / duration * TIMELINE_WIDTH)

    for x in map(convert_time_to_x, cut_times):
        draw.line([(x, top), (x, bottom)], TEXT_COLOUR)
    decade = 10 ** math.floor(math.log10(duration / 5))
    tick_step = next(decade * factor for factor in (1, 2, 5, 10) if duration / (decade * factor) <= 12)
    for tick in np.arange(math.ceil(start / tick_step), time_edges[-1] / tick_step + 1e-6) * tick_step:
        x = convert_time_to_x(tick)
        draw.line([(x, bottom), (x, bottom + 4)], TEXT_COLOUR)
        draw.text((x, bottom + 7), f"{tick:g} s", TEXT_COLOUR, load_font(12), "ma")
    image.save(path, "PNG", compress_level=1)


def write_training_curves(path: Path, log: Sequence[dict[str, float]]) -> None:
    """Plot the "loss" and "validation" values in `log` against "step", to the PNG `path`."""
    figure = Figure((10, 3.5), layout="constrained")
    titles = {"loss": "training loss", "validation": "validation matching accuracy (%)"}
    keys = [key for key in titles if any(key in entry for entry in log)]
    for index, key in enumerate(keys, 1):
        axes = figure.add_subplot(1, len(keys), index, xlabel="step", title=titles[key])
        entries = [entry for entry in log if key in entry]
        axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], ".-", ms=3)
        if key == "validation":
            axes.axhline(50, color="grey", linestyle=":")  # chance level
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=100)
