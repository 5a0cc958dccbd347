"""A scene list prepared for scoring: its decoded media, its ground truth, and the scenes that were skipped."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from tqdm import tqdm

from core.clips import Clip
from core.devices import prefetch
from core.files import InputError
from core.identity import ClipIdentity
from core.loader import ClipLoader
from evaluation.ground_truth import AmbiguousGroundTruthError, check_box_format, rasterise_boxes, read_mask
from evaluation.scenes import Scene, SceneList, choose_wrong_audio_indices
from media import AUDIO_SECONDS, PANEL_SIZE
from media.fingerprints import compute_file_digest, pack_fingerprints
from metrics import Window
lazy from core.model import Model
lazy from data import get_media_paths, get_sample_times, read_duration


class SceneMedia:
    """Each clip's panel and waveform, decoded once into a temporary file, since several scenes can use a clip."""

    def __init__(self, scenes: Iterable[Scene], loader: ClipLoader, fingerprint: bool) -> None:
        """Decode the clips of `scenes`. Their identities have fingerprints only if `fingerprint` is true."""
        self.loader = loader
        self._fingerprint = fingerprint
        probe = loader.create_probe()
        self._record_dtype = np.dtype(
            [("panel", np.uint8, probe["panel"].shape[1:]), ("waveform", np.float32, probe["waveform"].shape[1:])]
        )
        self._offsets: dict[Clip, int] = {}
        self._errors: dict[Clip, str] = {}
        self._identities: dict[Clip, ClipIdentity] = {}
        self._lock = Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

        clips = (clip for scene in scenes for clip in [*scene.panels, *scene.audio_clips])
        keys = list(dict.fromkeys(map(self._get_key, clips)))
        results = prefetch(self._decode_clip, tqdm(keys, "decode", unit="clip", disable=None, leave=False))
        for key, result in zip(keys, results, strict=True):
            if isinstance(result, str):
                self._errors[key] = result
                continue
            panel, waveform, self._identities[key] = result
            self._offsets[key] = self._file.tell()
            self._file.write(np.array((panel, waveform), self._record_dtype).tobytes())

    @staticmethod
    def _get_key(clip: Clip) -> Clip:
        """Return `clip` without its annotations, which do not affect decoding."""
        return replace(clip, boxes=None, mask=None, label="")

    def _decode_clip(self, clip: Clip) -> tuple[np.ndarray, np.ndarray, ClipIdentity] | str:
        """Return the clip's panel, waveform and identity, or an error message."""
        try:
            duration = read_duration(clip)
            arrays = self.loader.load_samples(clip, get_sample_times(clip, duration), duration, self._fingerprint)
            digest = compute_file_digest(get_media_paths(clip)[0])
        except InputError as error:
            return str(error)
        identity = ClipIdentity(clip.id, digest, pack_fingerprints(arrays["fingerprint"]), clip.recording)
        return arrays["panel"][0], arrays["waveform"][0], identity

    def _read_record(self, clip: Clip) -> Any:
        with self._lock:
            self._file.seek(self._offsets[self._get_key(clip)])
            return np.frombuffer(self._file.read(self._record_dtype.itemsize), self._record_dtype)[0]

    def get_error(self, scene: Scene) -> str | None:
        """Return the first decoding error among the scene's clips, or None."""
        errors = (self._errors.get(self._get_key(clip)) for clip in [*scene.panels, *scene.audio_clips])
        return next(filter(None, errors), None)

    def get_identities(self, scenes: Iterable[Scene]) -> list[ClipIdentity]:
        """Return the identity of each distinct panel of `scenes`, for the leak guard."""
        keys = dict.fromkeys(self._get_key(clip) for scene in scenes for clip in scene.panels)
        return [self._identities[key] for key in keys]

    def read_panel(self, clip: Clip) -> np.ndarray:
        """Return the clip's panel (PANEL_SIZE, PANEL_SIZE, C). The first three channels are RGB."""
        return self._read_record(clip)["panel"]

    def read_image(self, scene: Scene) -> np.ndarray:
        """Return the scene's image (H, W, C). The first three channels are RGB."""
        return scene.compose_image([self.read_panel(clip) for clip in scene.panels])

    def read_waveforms(self, scene: Scene) -> np.ndarray:
        """Return the unmixed waveforms (S, T) of the scene's active clips."""
        return np.stack([self._read_record(clip)["waveform"] for clip in scene.audio_clips])


@dataclass(frozen=True)
class EvaluationSample:
    """A scene with its ground truth."""

    list_index: int  # the scene's index in its SceneList
    scene: Scene
    sources: list[tuple[Clip, int]]  # the scene's sources whose ground truth is not empty
    packed_masks: list[np.ndarray]  # their panel-sized ground truths, from numpy.packbits

    @property
    def windows(self) -> list[Window]:
        return [self.scene.get_window(panel_index) for _, panel_index in self.sources]

    def unpack_ground_truths(self) -> np.ndarray:
        """Return the sources' boolean masks (S, H, W) in scene coordinates."""
        ground_truths = np.zeros((len(self.sources), *self.scene.shape), bool)
        for ground_truth, window, packed_mask in zip(ground_truths, self.windows, self.packed_masks, strict=True):
            ground_truth[window] = np.unpackbits(packed_mask).reshape(PANEL_SIZE, PANEL_SIZE)
        return ground_truths


@dataclass(frozen=True)
class EvaluationSet:
    """The scorable scenes of a list. The model and the controls are all scored on these."""

    scene_list: SceneList
    samples: list[EvaluationSample]
    wrong_audio_indices: list[int | None]  # for each sample, the sample that provides its wrong audio
    media: SceneMedia | None
    skipped: list[tuple[Scene, str]]  # each with its error message
    empty_source_ids: list[str]
    ground_truth_type: str  # "boxes", "masks" or "model-labelled masks"
    seed: int

    @property
    def digest(self) -> str:
        """A hash of the scenes and their ground truth."""
        hasher = hashlib.blake2b(digest_size=8)
        for sample in self.samples:
            clip_ids = [clip.id for clip in sample.scene.panels]
            panel_indices = [panel_index for _, panel_index in sample.sources]
            hasher.update(repr((clip_ids, panel_indices)).encode())
            hasher.update(np.stack(sample.packed_masks).tobytes())
        return hasher.hexdigest()


def load_scene_media(
    scene_list: SceneList, sample_rate: int, optional: bool = False, fingerprint: bool = True
) -> SceneMedia | None:
    """Decode `scene_list` as RGB and audio at `sample_rate`. If `optional`, return None when no scene is readable.

    `fingerprint` is needed only by the leak guard, and doubles the decoding time.
    """
    media = SceneMedia(scene_list.scenes, ClipLoader(sample_rate, AUDIO_SECONDS), fingerprint)
    return None if optional and all(map(media.get_error, scene_list.scenes)) else media


def load_model_media(scenes: Iterable[Scene], model: Model, fingerprint: bool = True) -> SceneMedia:
    """Decode `scenes` as the input of `model`. `fingerprint` is needed only by the leak guard."""
    return SceneMedia(scenes, model.create_loader(training=False), fingerprint)


def load_evaluation_set(scene_list: SceneList, seed: int, media: SceneMedia | None) -> EvaluationSet:
    """Read the ground truth. Skip each scene whose ground truth, or whose entry in `media`, is unreadable."""

    @cache
    def read_packed_mask(clip: Clip) -> tuple[np.ndarray, bool]:
        if scene_list.uses_masks and clip.mask:
            mask, is_model_labelled = read_mask(clip.mask, clip.visual, scene_list.mask_range)
            return np.packbits(mask), is_model_labelled
        if scene_list.uses_masks or clip.boxes is None:
            raise InputError(f"{clip.id}: has no {'mask' if scene_list.uses_masks else 'box'}")
        return np.packbits(rasterise_boxes(clip.boxes)), False

    samples = []
    skipped = []
    empty_source_ids = []
    ground_truth_type = "masks" if scene_list.uses_masks else "boxes"
    for list_index, scene in enumerate(scene_list.scenes):
        try:
            if media and (message := media.get_error(scene)):
                raise InputError(message)
            ground_truths = [read_packed_mask(clip) for clip, _ in scene.sources]
        except AmbiguousGroundTruthError:
            raise
        except InputError as error:
            skipped.append((scene, str(error)))
            continue
        sources = []
        packed_masks = []
        for (clip, panel_index), (packed_mask, is_model_labelled) in zip(scene.sources, ground_truths, strict=True):
            if is_model_labelled:
                ground_truth_type = "model-labelled masks"
            if packed_mask.any():
                sources.append((clip, panel_index))
                packed_masks.append(packed_mask)
            else:
                empty_source_ids.append(clip.id)
        if sources:
            samples.append(EvaluationSample(list_index, scene, sources, packed_masks))
    if not samples:
        cause = skipped[0][1] if skipped else "the ground truth of every source is empty"
        raise InputError(f"{scene_list.name}: none of its {len(scene_list.scenes)} scenes can be scored; {cause}")
    wrong_audio_indices = choose_wrong_audio_indices([sample.scene for sample in samples], seed)
    return EvaluationSet(
        scene_list, samples, wrong_audio_indices, media, skipped, empty_source_ids, ground_truth_type, seed
    )


def convert_to_box_ground_truth(evaluation_set: EvaluationSet) -> EvaluationSet:
    """Return the same scenes with boxes as ground truth. Each `list_index` then indexes `evaluation_set.samples`."""
    scenes = [sample.scene for sample in evaluation_set.samples]
    check_box_format([clip for scene in scenes for clip, _ in scene.sources], Path(evaluation_set.scene_list.name))
    scene_list = replace(evaluation_set.scene_list, uses_masks=False, scenes=scenes)
    return load_evaluation_set(scene_list, evaluation_set.seed, evaluation_set.media)
