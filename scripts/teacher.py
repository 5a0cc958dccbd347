"""The instance head's supervised teacher: SAM 2.1, prompted by DETR's boxes and by the peaks of a SCAV model.

Boxes are (x0, y0, x1, y1), as fractions of the image's size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, box_convert, box_iou, masks_to_boxes, nms
from torchvision.transforms.functional import normalize
from transformers import DetrForObjectDetection, Sam2Config, Sam2Model

from core.backbones import IMAGENET_STATISTICS

DETECTOR = "facebook/detr-resnet-50"
SEGMENTER = "facebook/sam2.1-hiera-tiny"
DETECTOR_SIDE = 448  # pixels; the geometric mean of the input's sides
SEGMENTER_SIDE = 512  # half of SAM's own size, which is four times as fast and enough for 224-pixel frames
MIN_DETECTION_SCORE = 0.8
DUPLICATE_IOU = 0.7
MAX_DETECTIONS = 12
# DETR's other classes are furniture, clothes and food, which would only divide the objects that make sounds.
AUDIBLE_CLASSES = frozenset(
    "person bicycle car motorcycle airplane bus train truck boat bird cat dog horse sheep cow elephant bear zebra"
    " giraffe toilet keyboard microwave clock".split()
)
MIN_AREA = 0.004  # of an instance, as a fraction of the image
MAX_PEAK_AREA = 0.6  # of a mask from a peak; a larger one is scenery
LARGE_BOX_AREA = 0.05  # from which a box with a poor mask rejects the whole frame
MIN_QUALITY = 0.4  # see `score_masks`
MIN_STABILITY = 0.7  # of a mask from a peak
MIN_HEATMAP_IOU = 0.25  # between a mask from a peak and that peak's heatmap
MIN_HELD_FRACTION = 0.4  # of a mask from a peak that must lie in a person's box for it to be a part of that person
CENTRE_SIGMA = 0.2  # of the box's size


def compute_stability(logits: Tensor) -> Tensor:
    """Return the IoU (N,) of each of the masks `logits` (N, H, W) at the thresholds 1 and -1."""
    return (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp_min(1)


def score_masks(logits: Tensor, box: Tensor) -> Tensor:
    """Return a quality (N,) in [0, 1] for `logits` (N, H, W): high if stable, spanning `box` and covering its centre.

    For a large box, SAM often proposes the background, which spans the box too.
    """
    height, width = logits.shape[1:]
    box = box * box.new_tensor([width, height, width, height])
    x0, y0, x1, y1 = box.tolist()
    y = (torch.arange(height, device=box.device)[:, None] - (y0 + y1) / 2) / (y1 - y0)
    x = (torch.arange(width, device=box.device) - (x0 + x1) / 2) / (x1 - x0)
    weights = (-(x**2 + y**2) / (2 * CENTRE_SIGMA**2)).exp()
    coverage = ((logits > 0) * weights).sum((1, 2)) / weights.sum()
    non_empty_masks = logits >= logits.amax((1, 2), keepdim=True).clamp_max(0)
    return compute_stability(logits) * box_iou(masks_to_boxes(non_empty_masks), box[None])[:, 0] * coverage.sqrt()


class Teacher:
    """Labels the instances of an image. `detector` and `segmenter` are Hugging Face names or directories."""

    def __init__(self, detector: str, segmenter: str, device: torch.device) -> None:
        options = {"use_kernels": False, "use_safetensors": True, "dtype": torch.float32}
        self.detector = DetrForObjectDetection.from_pretrained(detector, **options).to(device)
        config = Sam2Config.from_pretrained(segmenter)
        config.prompt_encoder_config.image_size = SEGMENTER_SIDE
        config.vision_config.backbone_feature_sizes = [[SEGMENTER_SIDE // stride] * 2 for stride in (4, 8, 16)]
        self.segmenter = Sam2Model.from_pretrained(segmenter, config=config, **options).to(device)

    def detect_objects(self, image: Tensor) -> tuple[Tensor, list[bool]]:
        """Return the boxes (N, 4) of AUDIBLE_CLASSES in the normalised `image` (1, 3, H, W), and which are people."""
        scale = DETECTOR_SIDE / image[0, 0].numel() ** 0.5
        output = self.detector(F.interpolate(image, scale_factor=scale, mode="bilinear"))
        scores, class_indices = output.logits[0].softmax(-1)[:, :-1].max(-1)
        boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
        classes = [self.detector.config.id2label[index] for index in class_indices.tolist()]
        is_valid = ((scores >= MIN_DETECTION_SCORE) & (box_area(boxes) >= MIN_AREA)).tolist()
        indices = nms(boxes, scores, DUPLICATE_IOU).tolist()
        indices = [index for index in indices if is_valid[index] and classes[index] in AUDIBLE_CLASSES][:MAX_DETECTIONS]
        return boxes[indices], [classes[index] == "person" for index in indices]

    def propose_masks(self, embeddings: list[Tensor], size: Sequence[int], **prompts: Tensor) -> Tensor:
        """Return SAM's three mask logits (N, 3, *size) for each of N `prompts`, in pixels of SEGMENTER_SIDE."""
        logits = self.segmenter(image_embeddings=embeddings, multimask_output=True, **prompts).pred_masks[0]
        return F.interpolate(logits, list(size), mode="bilinear")

    def segment_peak(self, embeddings: list[Tensor], heatmap: Tensor, is_free: Tensor) -> Tensor | None:
        """Return the mask (H, W) of the object at the peak of `heatmap` within `is_free`, or None if there is none."""
        height, width = heatmap.shape
        row, column = divmod(int(heatmap.argmax()), width)
        if not is_free[row, column]:
            return None
        point = heatmap.new_tensor([[[[column / width, row / height]]]]) * SEGMENTER_SIDE
        (logits,) = self.propose_masks(embeddings, heatmap.shape, input_points=point)
        masks = (logits > 0) & is_free & (compute_stability(logits) > MIN_STABILITY)[:, None, None]
        region = (heatmap >= heatmap.max() / 2) & is_free
        ious = (masks & region).sum((1, 2)) / (masks | region).sum((1, 2))
        mask = masks[ious.argmax()]
        return mask if ious.max() >= MIN_HEATMAP_IOU and MIN_AREA <= mask.float().mean() <= MAX_PEAK_AREA else None

    @torch.inference_mode()
    def label_instances(self, image: Tensor, heatmaps: Tensor) -> Tensor | None:
        """Return the instance index (H, W) of each pixel, 0 for the background, or None if the masks are unreliable.

        `image` is (1, 3, H, W) in [0, 1]. `heatmaps` (K, h, w) show sources, many of which no detector has a class for.
        """
        height, width = size = image.shape[2:]
        image = normalize(image, **IMAGENET_STATISTICS)
        boxes, is_person = self.detect_objects(image)
        embeddings = self.segmenter.get_image_embeddings(F.interpolate(image, SEGMENTER_SIDE, mode="bilinear"))
        labels = torch.zeros(size, dtype=torch.long, device=image.device)
        if len(boxes):
            logits = self.propose_masks(embeddings, size, input_boxes=boxes[None] * SEGMENTER_SIDE)
            qualities, best = torch.stack(list(map(score_masks, logits, boxes, strict=True))).max(1)
            if (qualities[box_area(boxes) > LARGE_BOX_AREA] < MIN_QUALITY).any():
                return None
            logits = logits.take_along_dim(best.view(-1, 1, 1, 1), 1)[:, 0]
            labels = torch.cat([torch.zeros_like(logits[:1]), logits]).argmax(0)
        pixel_boxes = (boxes * boxes.new_tensor([width, height, width, height])).round().long().tolist()
        for label, heatmap in enumerate(heatmaps, len(boxes) + 1):
            heatmap = F.interpolate(heatmap[None, None].float(), size, mode="bilinear")[0, 0]
            if (mask := self.segment_peak(embeddings, heatmap, labels == 0)) is None:
                continue
            # What a person holds, such as an instrument, is one source with them.
            fractions = {label: MIN_HELD_FRACTION}
            for index, (x0, y0, x1, y1) in enumerate(pixel_boxes):
                fractions[index + 1] = is_person[index] * float(mask[y0:y1, x0:x1].sum() / mask.sum())
            labels[mask] = max(fractions, key=fractions.__getitem__)
        return labels
