"""Each statement and example of docs/extending.md."""

import inspect
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from synthetic_data import create_seeded_model
from synthetic_videos import write_flash_click_video

import scav
from checkpoint import prepare_for_inference, read_checkpoint
from core.model import RECIPES, Model
from inference.localiser import Localiser
from media.demo import synthesise_audio, write_shapes_video
from plus.model import Plus
from scav import Paper
from training import ablations
from training.features import create_feature_cache

MANUAL_TEXT = (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8")
NON_HOOK_METHODS = {
    "__init__",
    "__annotate_func__",
    "get_weights",
    "train",
    "forward",
    "encode_inputs",
    "_normalise_inputs",
}
SHORT_RUN = "--max-steps", 1, "--batch-size", 2


@pytest.fixture(autouse=True)
def unregister_recipe():
    yield
    RECIPES.pop("mine", None)


def define_recipe(base, hooks=(), **fields):
    """Register and return a subclass of `base` named "mine", with the methods `hooks` and the recipe `fields`."""
    return type("Mine", (base,), {"default": replace(base.default, name="mine", **fields), **dict(hooks)})


def save_untrained_backbone(name):
    save_file(timm.create_model(name).state_dict(), Path(os.environ["SCAV_WEIGHTS"], f"{name}.safetensors"))


def find_example(text):
    """Return the manual's one Python example that contains `text`."""
    [example] = (code for code in re.findall(r"```python\n(.*?)```", MANUAL_TEXT, re.DOTALL) if text in code)
    return example


def test_example_recipe_trains_scores_and_infers(run_cli, demo_directory, monkeypatch):
    Path("mine.py").write_text(find_example("class Mine"))
    monkeypatch.setenv("SCAV_RECIPES", str(Path("mine.py").absolute()))
    save_untrained_backbone("resnet50.a1_in1k")
    run_cli("train1", "--recipe", "mine", "--data", demo_directory, *SHORT_RUN)
    run_cli("train2", "--prior", "ckpt1.pt", *SHORT_RUN)
    assert "(mine recipe, stage 2)" in run_cli("eval", "--data", demo_directory)
    run_cli("infer", demo_directory / "videos/scav_demo_test_000.mp4", "--no-video", "--end", 0.5)
    assert len(json.loads(Path("scav-out/scav_demo_test_000.json").read_text())["frames"][0]["sources"]) == 2


def test_example_module_gives_maps_and_gradients():
    exec(find_example("requires_grad=True"), variables := {})
    assert variables["maps"].shape == (2, 4, 56, 112)
    assert variables["images"].grad is not None


def test_example_training_loop_runs(demo_directory):
    Path("videos").symlink_to(demo_directory)
    example = re.sub(r"epochs=\d+", "epochs=1", find_example("def train(")).replace("num_workers=4", "num_workers=0")
    exec(example, variables := {})
    assert variables["S"].shape == variables["M_dom"].shape == (2, 7, 14)
    assert variables["maps"].shape == (2, 2, 7, 14)
    assert 0 < variables["scores"]["cap"] <= 100
    stage1_weights = variables["stage1"].get_weights()
    saved_model = scav.load("mine.pt")
    assert not saved_model.recipe.known_training_clips
    assert stage1_weights["stage1_encoder.layer4.1.bn2.weight"].any()  # initially zero
    torch.testing.assert_close({key: saved_model.get_weights()[key] for key in stage1_weights}, stage1_weights)
    torch.testing.assert_close(saved_model(variables["images"], variables["waveforms"])[0], variables["maps"])


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("recipe_name", sorted(RECIPES))
def test_untrained_model_gives_a_loss_with_gradients(recipe_name, stage):
    torch.manual_seed(0)
    model = scav.create_model(recipe_name, stage)
    for waveform_shape in (2, 2), (2, 1), (2,):
        loss = model.compute_loss(torch.rand(2, 3, 56, 112), torch.randn(*waveform_shape, model.sample_rate) / 10)
        assert loss.isfinite()
    loss.backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())


def test_input_forms_give_equal_maps_or_a_clear_error():
    model = scav.create_model("paper").eval().requires_grad_(False)
    images = torch.rand(2, 3, 64, 96).bfloat16()
    waveforms = torch.randn(2, 2, model.sample_rate) / 10
    expected = model(images.float(), waveforms.sum(1))
    for equivalent in waveforms, waveforms.sum(1, keepdim=True):
        torch.testing.assert_close(model(images, equivalent), expected)
    for bad_images in images[0], images.byte(), images.permute(0, 2, 3, 1):
        with pytest.raises(scav.InputError, match="images: expected"):
            model(bad_images, waveforms)
    for bad_waveforms in waveforms[:1], waveforms.short(), waveforms.mT:
        with pytest.raises(scav.InputError, match="waveforms: expected"):
            model(images, bad_waveforms)
    with pytest.raises(scav.InputError, match="prior: stage 2 takes a stage-1 model of the plus recipe"):
        scav.create_model("plus", 2, prior=model)


@pytest.mark.parametrize("recipe_name", sorted(RECIPES))
def test_example_export_matches_the_module(recipe_name):
    torch.manual_seed(0)
    example = find_example("torch.export.export").replace("224, 448", "56, 112")
    if recipe_name != "plus":
        example = example.replace('scav.load("starter")', f'scav.create_model("{recipe_name}", 2).eval()')
    exec(example, variables := {})
    inputs = [torch.rand_like(tensor) for tensor in variables["inputs"]]
    expected = variables["model"](*inputs)
    torch.testing.assert_close(variables["program"].module()(*inputs), expected, atol=1e-3, rtol=0)


def test_derived_recipe_reuses_the_papers_stage1_and_cache(run_cli, demo_directory, checkpoint_directory):
    define_recipe(Paper, positive_threshold=0.5, lr=(1, 0.003))
    Path("link").symlink_to(demo_directory)
    options = "--prior", checkpoint_directory / "paper1.pt", "--recipe", "mine", "--data", "link", *SHORT_RUN
    output = run_cli("train2", *options)
    assert "Caching" not in output
    assert "learning rate 0.003" in output
    define_recipe(Paper, sample_rate=16_000)
    assert read_checkpoint("ckpt2.pt").model.recipe.positive_threshold == 0.5
    assert re.search("sample_rate.*16000", run_cli("train2", *options, "--overwrite", exit_code=1))


@pytest.mark.parametrize("field", ["positive_threshold", "negative_threshold", "sharpness", "temperature"])
def test_each_loss_constant_is_a_recipe_field(field):
    torch.manual_seed(0)
    features = torch.rand(3, 2, 4, 4)
    audio = torch.rand(3, 1, 4)
    default_loss = create_seeded_model("paper").duet_loss(features, audio)
    assert create_seeded_model("paper", **{field: 0.2}).duet_loss(features, audio) != default_loss


@pytest.mark.parametrize("method_name", ["encode_image", "audio_features"])
def test_modified_features_get_a_separate_cache(method_name):
    def get_cache_directory(method):
        model_class = define_recipe(Paper, {method_name: method} if method else {})
        model = prepare_for_inference(model_class(model_class.default, 1), torch.device("cpu"))
        return create_feature_cache(Path("cache"), model).directory

    def create_scaled_method(factor):  # the same bytecode for each factor, with different outputs
        return lambda self, x: getattr(Paper, method_name)(self, x) * factor

    def scale_slightly_more(self, x):  # different bytecode, with nearly the outputs of factor 2
        return getattr(Paper, method_name)(self, x) * 2.001

    methods = None, create_scaled_method(2), create_scaled_method(3), scale_slightly_more, create_scaled_method(2)
    directories = list(map(get_cache_directory, methods))
    assert len(set(directories)) == 4
    assert directories[1] == directories[4]


@pytest.mark.parametrize("base", [Paper, Plus])
def test_timm_vit_works_as_the_backbone(run_cli, demo_directory, base):
    backbone_name = "vit_tiny_patch16_224.augreg_in21k"
    save_untrained_backbone(backbone_name)
    channel_count = 512 if base is Paper else 384
    hooks = {"encode_image": lambda self, images: F.pad(base.encode_image(self, images), [0, channel_count - 192])}
    define_recipe(base, hooks, backbone=backbone_name)
    run_cli("train1", "--recipe", "mine", "--data", demo_directory, *SHORT_RUN)
    assert len(list(Localiser("ckpt1.pt").file(write_flash_click_video("a.mp4", aspect=2)))) == 20


@pytest.mark.parametrize("base", [Paper, Plus])
def test_every_hook_is_documented_and_called(run_cli, demo_directory, base):
    called_hooks = set()

    def create_spy(name):
        def call_hook(self, *arguments, **keywords):
            called_hooks.add(name)
            return getattr(base, name)(self, *arguments, **keywords)

        return call_hook

    def collect_hook_calls(*arguments):
        called_hooks.clear()
        run_cli(*arguments)
        return called_hooks

    hook_table = MANUAL_TEXT.partition("| Override |")[2].partition("##")[0]
    hooks = set(re.findall(r"`(\w+)`", hook_table)) & set(vars(Model))
    assert hooks == {name for name, value in vars(Model).items() if inspect.isfunction(value)} - NON_HOOK_METHODS
    if base is Plus:
        hooks.remove("compute_prior_maps")  # overriding it declares that the recipe has S and M_dom
    define_recipe(base, {name: create_spy(name) for name in hooks})
    waveform = synthesise_audio("ball", 52, np.random.default_rng(0))
    write_shapes_video(Path("one/long.mp4"), [("ball", 16, 16, 9, 0)], waveform, (32, 32), 2, 0)
    calls = collect_hook_calls("train1", "--recipe", "mine", "--data", "one", *SHORT_RUN)
    uncalled_hooks = {"video", "assess", "cache_motion", "compute_loss"}
    if base is Paper:
        uncalled_hooks.add("locate")  # the figure of its stage 1 shows S and M_dom
    assert hooks - calls == uncalled_hooks
    calls = collect_hook_calls("train1", "--recipe", "mine", "--data", demo_directory, "--out", "b.pt", *SHORT_RUN)
    assert "encode_audio" in calls
    calls = collect_hook_calls("train2", "--prior", "ckpt1.pt", *SHORT_RUN)
    assert ("cache_motion" in calls) == (base is Plus)
    calls = collect_hook_calls("train2", "--prior", "ckpt1.pt", "--init", "ckpt2.pt", "--out", "c.pt", *SHORT_RUN)
    assert ("assess" in calls) == (base is Plus)
    calls = collect_hook_calls("infer", "one/long.mp4", "--checkpoint", "ckpt2.pt", "--end", 1, "--no-video")
    assert calls >= {"video", "encode_image", "encode_audio", "audio_features"}
    assert ("locate" in calls) == (base is Paper)


def test_ablate_accepts_only_recipes_derived_from_paper(run_cli, demo_directory, monkeypatch):
    monkeypatch.setattr(ablations, "ABLATIONS", ablations.ABLATIONS[2:3])
    define_recipe(Paper)
    run_cli("ablate", "--recipe", "mine", "--data", demo_directory, "--steps1", 1, "--batch-size", 2)
    assert read_checkpoint("ablations/stage1.pt").model.recipe.name == "mine"
    assert "derives from Paper" in run_cli("ablate", "--recipe", "plus", "--data", demo_directory, exit_code=1)
