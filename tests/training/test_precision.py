"""Half precision and device placement, for a training step and for inference. The CUDA cases run if there is a GPU."""

import copy

import numpy as np
import pytest
import torch
from synthetic_data import RECIPE_NAMES, create_batch, create_seeded_model, create_tone_samples
from torch._subclasses.fake_tensor import FakeTensorMode

import checkpoint
from checkpoint import prepare_for_inference
from core.backbones import Backbone
from core.devices import autocast, choose_device, choose_precision
from plus.instances import InstanceHead

CPU = torch.device("cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=requires_cuda),
        pytest.param("cuda", torch.float16, marks=requires_cuda),
    ],
)
@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
@pytest.mark.parametrize("stage", [1, 2])
def test_half_precision_losses_agree_with_fp32(recipe_name, stage, device, dtype, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)  # dropout masks may depend on the dtype
    model = create_seeded_model(recipe_name, stage).to(device)
    batch = create_batch(model, create_tone_samples(recipe_name, moving=recipe_name == "plus"))
    batch = {name: tensor.to(device) for name, tensor in batch.items()}

    def compute_loss(autocast_dtype):
        torch.manual_seed(0)
        with autocast(torch.device(device), autocast_dtype), torch.no_grad():
            return model.loss(batch).item()

    expected = compute_loss(torch.float32)
    assert compute_loss(dtype) == pytest.approx(expected, rel=0.1)


def create_untrained_model(recipe_name, stage=2):
    """Return a seeded model in evaluation mode, with a randomly initialised backbone."""
    switches = {"synchrony": True} if recipe_name == "plus" else {}
    model = create_seeded_model(recipe_name, stage, **switches)
    model.backbone = Backbone(model.recipe.backbone, pretrained=False)
    return model.eval()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_prepare_for_inference_preserves_outputs(recipe_name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(checkpoint, "choose_precision", lambda _: torch.float32)
    model = create_untrained_model(recipe_name)
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_var", "bn2.weight", "gamma")):
            tensor.uniform_(0.5, 1)
    prepared_model = copy.deepcopy(model)
    prepare_for_inference(prepared_model, torch.device(device), backbone=prepared_model.backbone)
    images = torch.rand(2, 3, 112, 140)
    waveforms = torch.randn(2, 3 * model.sample_rate) / 10
    with torch.no_grad():
        outputs = prepared_model(images.to(device), waveforms.to(device), 2)
        torch.testing.assert_close(outputs, model(images, waveforms, 2), check_device=False, rtol=0, atol=5e-3)


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
@pytest.mark.parametrize(("frame_count", "height"), [(1, 28), (2, 56), (30, 70)])
def test_bf16_inference_gives_strided_convolutions_a_width_above_two(recipe_name, frame_count, height, monkeypatch):
    """Images are at least 56 pixels wide after letterbox cropping, and audio always has its full length."""
    monkeypatch.setattr(checkpoint, "choose_precision", lambda _: torch.bfloat16)
    model = create_untrained_model(recipe_name)
    prepare_for_inference(model, CPU, backbone=model.backbone)
    input_widths = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d) and layer.stride[-1] > 1:
            layer.register_forward_pre_hook(lambda _, inputs: input_widths.append(inputs[0].shape[-1]))
    frames = torch.randint(256, (frame_count, height, 56, 3), dtype=torch.uint8)
    waveform = torch.randn(round((3 + frame_count / 25) * model.sample_rate)) / 10
    with torch.no_grad():
        maps, confidences, *_ = model.video(frames, waveform, [0], torch.tensor([0]), 2)
    assert maps.isfinite().all()
    assert confidences.isfinite().all()
    assert min(input_widths) > 2


@pytest.fixture
def fake_cuda(monkeypatch):
    """Return a mode whose tensors have no values, but follow CUDA's rules for devices and autocast."""
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch, though no GPU")
    torch._C._ensureCUDADeviceGuardSet()
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.Tensor, "bincount", lambda *_, **__: np.array([3, 2]))  # timesteps for each keyframe
    # Linking reads values on the host, and the shipped instance head is cached with its real weights.
    monkeypatch.setattr("plus.video.link_regions", lambda masks, _: (masks.new_zeros(masks.shape[:2]).long(), 1))
    monkeypatch.setattr("plus.video.load_instance_head", lambda _: instance_head)
    instance_head = InstanceHead().eval()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        move_to_fake_cuda(instance_head)
    return mode


def move_to_fake_cuda(model):
    for module in model.modules():
        for tensors in module._parameters, module._buffers:
            for name, tensor in tensors.items():
                if tensor is not None:
                    fake_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
                    tensors[name] = fake_tensor.requires_grad_(tensor.requires_grad)


def run_loss_and_inference(recipe_name, stage, fake_mode, modify_model=None):
    """Return the loss and the image and video outputs. There is no backward pass, which needs a real device."""
    model = create_untrained_model(recipe_name, stage)
    device = torch.device("cuda", 0)
    batch = create_batch(model, create_tone_samples(recipe_name, moving=recipe_name == "plus"))
    with fake_mode:
        move_to_fake_cuda(model)
        if modify_model:
            modify_model(model)
        batch = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for name, tensor in batch.items()}
        with autocast(device, choose_precision(device, training=True)):
            loss = model.train().loss(batch)
        model.eval().precision = choose_precision(device)
        frames = torch.empty(25, 56, 84, 3, dtype=torch.uint8, device=device)
        waveform = torch.empty(4 * model.sample_rate, device=device)
        with torch.no_grad():
            image_outputs = model(frames[:2].permute(0, 3, 1, 2) / 255, waveform.expand(2, -1))
            video_outputs = model.video(frames, waveform, [5, 15], torch.arange(0, 25, 5, device=device), 2)
    return loss, *image_outputs, *video_outputs[:3]


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
@pytest.mark.parametrize("stage", [1, 2])
def test_tensors_stay_on_cuda_device(recipe_name, stage, fake_cuda):
    outputs = run_loss_and_inference(recipe_name, stage, fake_cuda)
    assert {(tensor.device.type, tensor.dtype) for tensor in outputs} == {("cuda", torch.float32)}
    assert outputs[0].requires_grad


def test_fake_cuda_detects_a_cpu_tensor(fake_cuda):
    def move_mean_to_cpu(model):
        model.backbone.mean = torch.zeros(3, 1, 1)

    with pytest.raises(RuntimeError, match="(?i)device"):
        run_loss_and_inference("paper", 1, fake_cuda, move_mean_to_cpu)


def test_unusable_gpu_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device() == CPU
    assert capsys.readouterr().out.startswith("Using the CPU: GPU 0 has no driver")
