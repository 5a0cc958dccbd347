"""`make-masks`: segment a data set by prompting SAM with its boxes, the method used for VGGSound-DuetMask."""

import os
import shutil
from collections.abc import Callable
from itertools import batched
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torchvision.ops import box_iou
from tqdm import tqdm

from core.backbones import WEIGHTS_FILENAME, download_hub_file
from core.clips import Clip
from core.devices import log_message
from core.discovery import find_child
from core.files import InputError, write_atomically, write_csv
from data import get_media_paths, get_sample_times, load_panels, read_duration
from evaluation.ground_truth import LABELLER_KEY, rasterise_boxes, read_mask
from media import PANEL_SIZE, Size
from media.drawing import draw_outline, overlay_heatmaps
from media.fingerprints import compute_file_digest
from media.images import open_image
from media.sheets import write_contact_sheet

SAM_REPOSITORY = "facebook/sam-vit-base"
SAM_FILENAMES = ("config.json", "preprocessor_config.json", WEIGHTS_FILENAME)
NOTICE_FILENAME = "MODEL-LABELLED.txt"
SCENE_LIST_FILENAMES = ("duet.csv", "decoy.csv", "together.csv")
MASKS_PER_SHEET = 64
SHEET_COLUMN_COUNT = 8

Segmenter = Callable[[np.ndarray, np.ndarray], np.ndarray]  # image (h, w, 3), boxes (n, 4) in pixels -> mask (h, w)


def select_best_mask(candidates: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the mask among `candidates` (n, h, w) whose bounding box has the highest IoU with the prompt `box`."""
    bounding_boxes = torch.tensor([Image.fromarray(mask).getbbox() or (0, 0, 0, 0) for mask in candidates])
    return candidates[box_iou(bounding_boxes.double(), torch.from_numpy(box)[None]).argmax()]


def load_sam(name: str, device: torch.device) -> Segmenter:
    """Load SAM from the Hugging Face repository or the local directory `name`."""
    try:
        from transformers import SamModel, SamProcessor, logging
    except ImportError as error:
        raise InputError("make-masks needs transformers; install it with: pip install transformers") from error
    logging.disable_progress_bar()
    try:
        directory = Path(name)
        if not directory.is_dir():
            directory = [download_hub_file(name, filename) for filename in SAM_FILENAMES][-1].parent
        processor = SamProcessor.from_pretrained(directory)
        model = SamModel.from_pretrained(directory, use_safetensors=True)
    except Exception as error:  # the hub client also raises the exceptions of its HTTP library
        raise InputError(
            f"{name}: cannot be loaded; download https://huggingface.co/{SAM_REPOSITORY} and give --sam its directory"
        ) from error
    torch.nn.Module.to(model, device, torch.float32)  # regardless of the stored precision

    @torch.inference_mode()
    def segment_image(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        inputs = processor(Image.fromarray(image), input_boxes=[boxes.tolist()], return_tensors="pt").to(device)
        logits = model(**inputs, multimask_output=True).pred_masks.cpu()
        (masks,) = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
        return np.any(list(map(select_best_mask, masks.numpy(), boxes, strict=True)), 0)

    return segment_image


def _describe_prompt(clip: Clip, sam: str) -> str:
    """Return all the inputs of a clip's mask as text. It is stored in the PNG, so that a rerun can reuse the mask."""
    digest = compute_file_digest(get_media_paths(clip)[0])
    return f"model-labelled by {sam} from boxes {clip.boxes} on {digest} at {clip.time}"


def _is_up_to_date(mask_path: Path, prompt: str) -> bool:
    try:
        with open_image(mask_path) as image:
            return bool(image.info.get(LABELLER_KEY) == prompt)
    except InputError:
        return False


def _load_frame(clip: Clip, size: Size | None) -> np.ndarray:
    duration = read_duration(clip)
    return load_panels(clip, get_sample_times(clip, duration), duration, size)[0]


def get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, or absolute if the two are on different Windows drives."""
    path = path.resolve()
    directory = directory.resolve()
    return os.path.relpath(path, directory) if path.drive == directory.drive else str(path)


def _write_mask(clip: Clip, mask_path: Path, prompt: str, segment_image: Segmenter) -> None:
    image = _load_frame(clip, None)
    boxes = np.clip([box for box in clip.boxes or () if rasterise_boxes((box,)).any()], 0, 1)
    if not len(boxes):
        raise InputError(f"{clip.id}: its boxes are empty")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(LABELLER_KEY, prompt)
    height, width = image.shape[:2]
    mask = segment_image(image, boxes * [width, height, width, height])
    with write_atomically(mask_path) as temporary_path:
        Image.fromarray(mask.astype(np.uint8) * 255).save(temporary_path, "PNG", pnginfo=metadata)


def _write_manifest(clips: list[Clip], mask_paths: dict[Clip, Path], output_directory: Path) -> None:
    rows: list[list[object]] = [["id", "frame", "audio", "time", "mask", "box", "class", "mask_by"]]
    for clip in clips:
        if not (clip.visual and clip.audio):
            continue
        media_paths = [get_relative_path(path, output_directory) for path in (clip.visual, clip.audio)]
        time = clip.time
        mask = ""
        if clip in mask_paths:
            mask = mask_paths[clip].relative_to(output_directory).as_posix()
            if clip.start:
                time = get_sample_times(clip, read_duration(clip))[0]
        boxes = " ".join(str(min(max(value, 0), 1)) for box in clip.boxes or () for value in box)
        rows.append([clip.id, *media_paths, time, mask, boxes, clip.label, "model-labelled" if mask else ""])
    write_csv(output_directory / "test.csv", rows)


def _write_review_sheets(mask_paths: dict[Clip, Path], output_directory: Path) -> None:
    for page_number, page in enumerate(batched(mask_paths.items(), MASKS_PER_SHEET), 1):
        tiles = []
        for clip, mask_path in page:
            masks = read_mask(mask_path)[0][None].astype(np.float32)
            image = overlay_heatmaps(_load_frame(clip, (PANEL_SIZE, PANEL_SIZE)), masks, labels=False)
            tiles.append((draw_outline(image, rasterise_boxes(clip.boxes or ())), clip.id))
        write_contact_sheet(output_directory / f"sheet-{page_number:03}.png", tiles, SHEET_COLUMN_COUNT)


def make_masks(clips: list[Clip], data: Path, output_directory: Path, sam: str, segment_image: Segmenter) -> None:
    """Write masks/, a test.csv for `eval --mask`, the scene lists of `data` and contact sheets for review."""
    notice_path = output_directory / NOTICE_FILENAME
    has_files = output_directory.exists() and any(not name.startswith(".") for name in os.listdir(output_directory))
    if has_files and not notice_path.exists():
        raise InputError(
            f"{output_directory}: contains files that make-masks did not write; give --out a new directory"
        )
    with write_atomically(notice_path) as temporary_path:
        temporary_path.write_text(
            f"These masks are model-labelled: {sam} drew them from boxes. They are not DuetMask's.\n"
        )
    mask_paths = {}
    skipped = []
    reused_count = 0
    for clip in tqdm(clips, "masks", unit="clip", disable=None):
        mask_path = output_directory / "masks" / f"{quote(clip.id, safe='')}.png"
        try:
            prompt = _describe_prompt(clip, sam)
            if _is_up_to_date(mask_path, prompt):
                reused_count += 1
            else:
                _write_mask(clip, mask_path, prompt, segment_image)
            mask_paths[clip] = mask_path
        except InputError as error:
            if isinstance(error.__cause__, OSError) and str(error).startswith(str(output_directory)):
                raise  # a write error affects every clip
            skipped.append((clip.id, str(error)))
    if not mask_paths:
        raise InputError(f"{data}: none of its {len(clips):,} clips gave a mask; {skipped[0][1]}")

    _write_manifest(clips, mask_paths, output_directory)
    skipped_path = output_directory / "skipped.csv"
    write_csv(skipped_path, [("id", "cause"), *skipped])
    for filename in SCENE_LIST_FILENAMES:
        if scene_list_path := find_child(data, filename):
            shutil.copyfile(scene_list_path, output_directory / filename)
    _write_review_sheets(mask_paths, output_directory)
    log_message(
        f"{len(mask_paths):,} model-labelled masks in {output_directory} ({reused_count:,} from an earlier run);"
        " review them in sheet-*.png"
    )
    if skipped:
        log_message(f"Skipped {len(skipped):,} clips, listed in {skipped_path}; for example: {skipped[0][1]}")
