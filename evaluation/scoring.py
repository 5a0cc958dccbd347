"""Scoring predictions on an evaluation set, beside the centre and wrong-audio controls."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from core.devices import prefetch
from core.files import InputError
from evaluation.detection import match_detections, measure_false_alarms
from evaluation.evaluation_set import EvaluationSet
from evaluation.predictions import Prediction, read_predictions
from media import PANEL_SIZE
from metrics import Protocol, SceneScores, create_centre_maps, score_scene, summarise_scores
lazy from checkpoint import Checkpoint

GALLERY_SIZE = 8  # the number of best scenes, and of worst scenes
PROTOCOL_VERSION = 2  # 1 resized masks by pixel centres, and scored stage 1 on M_dom


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of one method and of its controls."""

    evaluation_set: EvaluationSet
    protocol: Protocol
    scores: dict[str, list[SceneScores]]  # for each result row, the `score_scene` of each scene
    examples: list[tuple[str, Prediction]]  # the best and the worst scenes, with captions
    detection: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON entries that describe the method

    def to_json(self) -> dict[str, Any]:
        """Return the content of `eval --json`."""
        evaluation_set = self.evaluation_set
        scene_list = evaluation_set.scene_list
        ground_truth_type = evaluation_set.ground_truth_type
        return {
            **dict.fromkeys(("model", "centre", "wrong_audio")),
            **{row: summarise_scores(scores, self.protocol.per_scene) for row, scores in self.scores.items()},
            "protocol": {
                **asdict(self.protocol),
                "version": PROTOCOL_VERSION,
                "text": str(self.protocol),
                "truth": ground_truth_type,
                "seed": evaluation_set.seed,
            },
            "scenes": {
                "name": (ground_truth_type == "masks" and scene_list.mask_benchmark_name) or scene_list.name,
                "listed": len(scene_list.scenes),
                "scored": len(evaluation_set.samples),
                "digest": evaluation_set.digest,
            },
            "skipped": [{"scene": scene.name, "cause": cause} for scene, cause in evaluation_set.skipped],
            "empty_truth": evaluation_set.empty_source_ids,
            **({"detection": self.detection} if self.detection else {}),
            **self.metadata,
        }


def score_predictions(
    evaluation_set: EvaluationSet, predictions: Iterable[Prediction], protocol: Protocol
) -> EvaluationResult:
    """Score one prediction for each sample, and the centre control."""
    get_centre_maps = cache(create_centre_maps)

    def score_prediction(prediction: Prediction) -> tuple[Prediction, dict[str, SceneScores], dict[str, list[bool]]]:
        sample = prediction.sample
        ground_truths = sample.unpack_ground_truths()
        rows = prediction.maps | {"centre": get_centre_maps(sample.scene.shape, PANEL_SIZE, len(sample.scene.sources))}
        row_scores = {row: score_scene(maps, ground_truths, sample.windows, protocol) for row, maps in rows.items()}
        if prediction.reported_maps is None:
            return prediction, row_scores, {}
        return prediction, row_scores, match_detections(sample, prediction.reported_maps, protocol)

    scores: dict[str, list[SceneScores]] = defaultdict(list)
    trials: dict[str, list[bool]] = defaultdict(list)
    extremes: list[tuple[float, Prediction]] = []
    progress = tqdm(predictions, "score", len(evaluation_set.samples), unit="scene", disable=None, leave=False)
    for prediction, row_scores, scene_trials in prefetch(score_prediction, progress):
        for row, scene_scores in row_scores.items():
            scores[row].append(scene_scores)
        for name, outcomes in scene_trials.items():
            trials[name] += outcomes
        if "model" in row_scores:
            extremes.append((row_scores["model"].ious.mean(), prediction))
            extremes.sort(key=lambda entry: -entry[0])
            del extremes[GALLERY_SIZE:-GALLERY_SIZE]
    examples = [
        (f"{'best' if 2 * rank < len(extremes) else 'worst'}: IoU {iou:.2f}", prediction)
        for rank, (iou, prediction) in enumerate(extremes)
    ]
    detection = {name: 100 * float(np.mean(outcomes)) for name, outcomes in trials.items() if outcomes}
    return EvaluationResult(evaluation_set, protocol, dict(scores), examples, detection)


def score_map_files(evaluation_set: EvaluationSet, map_paths: dict[str, Path], protocol: Protocol) -> EvaluationResult:
    """Score the .npy files of the rows "model" and "wrong_audio". If `map_paths` is empty, score only the centre."""
    result = score_predictions(evaluation_set, read_predictions(evaluation_set, map_paths), protocol)
    return replace(result, metadata={"maps": str(map_paths["model"])} if map_paths else {})


def split_dominant_sources(scene_scores: Iterable[SceneScores]) -> dict[str, list[SceneScores]]:
    """Return result rows for the source with the higher IoU and for the other one, over the two-source scenes."""
    rows = defaultdict(list)
    for scores in scene_scores:
        if len(scores.ious) == 2:
            dominant_index = int(scores.ious.argmax())
            rows["dominant_source"].append(scores.select_source(dominant_index))
            rows["other_source"].append(scores.select_source(1 - dominant_index))
    return rows


def count_leaked_clips(checkpoint: Checkpoint, evaluation_set: EvaluationSet, allow_seen: bool) -> int | None:
    """Return how many test clips the checkpoint was trained on, or None if unknown. Refuse any unless `allow_seen`."""
    assert evaluation_set.media
    identities = evaluation_set.media.get_identities(sample.scene for sample in evaluation_set.samples)
    leaked_count = sum(checkpoint.training_clips.contains_each(identities))
    if not leaked_count:
        return 0 if checkpoint.model.recipe.known_training_clips else None
    if allow_seen:
        return leaked_count
    cause = f"was trained on {leaked_count:,} of the {len(identities):,} test clips"
    advice = "retrain with --exclude and the test list"
    if checkpoint.substituted_clips and (starter_count := sum(checkpoint.substituted_clips.contains_each(identities))):
        cause = (
            f"its old format is loaded with layers of the starter, and the starter was trained on {starter_count:,} of"
            f" the {len(identities):,} test clips"
        )
        advice = "train a new checkpoint with --exclude and the test list"
    raise InputError(f"{checkpoint.name}: {cause}; {advice}, or add --allow-seen for a marked result")


def score_checkpoint(
    checkpoint: Checkpoint,
    evaluation_set: EvaluationSet,
    predictions: Iterable[Prediction],
    protocol: Protocol,
    allow_seen: bool = False,
) -> EvaluationResult:
    """Score the checkpoint's `predictions`. Refuse clips that it was trained on, unless `allow_seen`."""
    model = checkpoint.model
    leaked_count = count_leaked_clips(checkpoint, evaluation_set, allow_seen)
    result = score_predictions(evaluation_set, predictions, protocol)
    scores = result.scores
    if model.stage == 1:
        scores = scores | split_dominant_sources(scores["model"])
    detection = result.detection
    if model.threshold is not None:
        detection = detection | measure_false_alarms(model, evaluation_set)
    metadata = {
        "checkpoint": {"name": checkpoint.name, "stage": model.stage, "recipe": asdict(model.recipe)},
        "seen_in_training": leaked_count,
    }
    return replace(result, scores=scores, detection=detection, metadata=metadata)
