"""A model without networks, and small clips for it, so that tests of `infer`'s bookkeeping run in milliseconds."""

import csv
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

import scav
from core.model import RECIPES
from inference import localiser
from media.demo import write_shapes_video

SAMPLE_RATE = 48_000


class LoudnessModel(scav.Model):
    """Gives the brightness of an image as every heatmap. Source k has the audio's peak over k + 1 as its confidence."""

    def __init__(self, threshold=0.5, **recipe_settings):
        super().__init__(replace(RECIPES["plus"].default, **recipe_settings), 2)
        self.device_marker = torch.nn.Parameter(torch.zeros(1))
        self.threshold = threshold
        self.input_shapes = set()

    def encode_image(self, images):
        self.input_shapes.add(tuple(images.shape[2:]))
        return F.avg_pool2d(images.mean(1, keepdim=True), 14)

    def encode_audio(self, audio):
        return audio.abs().amax(1)[:, None, None]

    def locate(self, images, features, audio, sources):
        return features.expand(-1, sources, -1, -1), audio[:, 0] / torch.arange(1, sources + 1)


def install_model(monkeypatch, model):
    """Make every `Localiser` use `model`, under the name of the checkpoint that it is given or "stub"."""

    def choose_checkpoint(source, allow_demo):
        return SimpleNamespace(model=model, name=source or "stub")

    monkeypatch.setattr(localiser, "choose_checkpoint", choose_checkpoint)
    monkeypatch.setattr(localiser, "prepare_for_inference", lambda model, device: model)
    return model


def create_tone(amplitude, seconds=0.4):
    """Return a 440 Hz tone at SAMPLE_RATE."""
    return amplitude * np.sin(2 * np.pi * 440 * np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE)


def write_tone_clip(name, amplitude=0.7, seconds=0.4):
    """Write a video of a ball with a tone of `amplitude`, and return its path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_shapes_video(path, [("ball", 30, 30, 15, 0)], create_tone(amplitude, seconds), (64, 64), 5, 0)
    return path


def read_output_table(name, directory="scav-out"):
    return list(csv.DictReader(Path(directory, name).read_text("utf-8").splitlines()))
