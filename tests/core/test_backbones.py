"""The backbones' architectures, and the download of their weights."""

import http.server
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from core.backbones import DINO, RESNET, Backbone, ResNet18, fold_batch_norm, get_weights_path
from core.files import InputError

DOWNLOAD_PROGRAM = "from core.backbones import download_hub_file; print(download_hub_file('a/b', 'c').read_text())"


@pytest.mark.parametrize(("name", "other_name"), [(RESNET, DINO), (DINO, RESNET)])
def test_weights_of_another_network_are_refused(name, other_name, monkeypatch):
    shutil.copy(get_weights_path(other_name), f"{name}.safetensors")
    monkeypatch.setenv("SCAV_WEIGHTS", ".")
    with pytest.raises(InputError, match=f"not the weights of timm/{name}"):
        Backbone(name)


def run_download(port):
    """Download a file from a local hub in a subprocess that inherits no hub or proxy setting."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGINGFACE_")) and not name.lower().endswith("_proxy")
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(Path("hub").absolute()),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",  # overflows a socket's timeout unless it is bounded
    }
    command = [sys.executable, "-c", DOWNLOAD_PROGRAM]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("failures", [[429, 503], [None, None]], ids=["busy", "dropped connection"])
def test_download_retries_after_a_failure(failures):
    status_codes = list(failures)

    class HubHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status_code = status_codes.pop(0) if status_codes else 200
            if not status_code:
                return
            self.send_response(status_code)
            for name, value in ("X-Repo-Commit", "0" * 40), ("ETag", "1" * 40), ("Content-Length", "7"):
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever)
        result = run_download(server.server_port)
        server.shutdown()
    assert result.stdout == "weights\n", result.stderr


def test_download_fails_without_retries_if_the_hub_is_unreachable():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        result = run_download(unlistening_socket.getsockname()[1])
    assert "ConnectError" in result.stderr
    assert "Retrying" not in result.stderr


@pytest.mark.parametrize("name", [RESNET, DINO])
def test_backbone_matches_timm(name, monkeypatch):
    reference = timm.create_model(name, **({"dynamic_img_size": True} if name == DINO else {})).eval()
    for key, tensor in reference.state_dict().items():
        if key.endswith(("running_var", "bn2.weight", "gamma", "token")):
            tensor.uniform_(0.5, 1)
    save_file(reference.state_dict(), f"{name}.safetensors")
    monkeypatch.setenv("SCAV_WEIGHTS", ".")
    backbone = Backbone(name)
    images = torch.randn(2, 3, 70, 98)
    assert backbone.mean.flatten().tolist() == pytest.approx(reference.pretrained_cfg["mean"])
    expected = reference.forward_features(images)
    torch.testing.assert_close(backbone.net.forward_features(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [
        ("vit_small_patch16_224.dino", (1, 14, 28, 384)),
        ("vit_small_patch14_reg4_dinov2.lvd142m", (1, 16, 32, 384)),
        ("vit_small_patch16_dinov3.lvd1689m", (1, 14, 28, 384)),
        ("vit_base_patch32_clip_224.openai", (1, 7, 14, 768)),
        ("vit_base_patch16_224.mae", (1, 14, 28, 768)),
        ("vit_base_patch16_siglip_224.webli", (1, 14, 28, 768)),
        ("convnext_atto.d2_in1k", (1, 7, 14, 320)),
    ],
)
def test_supported_timm_backbone_gives_a_patch_grid(name, expected_shape):
    with torch.device("meta"):
        assert Backbone(name, pretrained=False)(torch.rand(1, 3, 224, 448)).shape == expected_shape


@pytest.mark.parametrize(
    "name",
    ["vit_relpos_small_patch16_224", "vit_tiny_r_s16_p8_224", "swin_tiny_patch4_window7_224", "deit_tiny_patch16_224"],
)
def test_unsupported_timm_backbone_is_refused(name):
    with torch.device("meta"), pytest.raises(InputError, match=f"timm/{name}: is not a supported backbone"):
        Backbone(name, pretrained=False)


def test_audio_network_is_initialised_as_in_timm():
    torch.manual_seed(0)
    weights = ResNet18(1).state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(weights, timm.create_model("resnet18", in_chans=1, num_classes=0).state_dict())


class PreActivationBlock(nn.Module):
    """Registers a convolution before a batch norm, but runs them in the opposite order."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.conv(self.norm(x))


def test_folding_batch_norm_preserves_outputs():
    torch.manual_seed(0)
    tail = nn.Sequential(nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), PreActivationBlock())
    network = nn.Sequential(ResNet18(1, stages=2), nn.Unflatten(1, (1, -1)), tail).eval()
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    inputs = torch.randn(2, 1, 32, 32)
    expected = network(inputs)
    for _ in range(2):  # a backbone that several models share is folded again
        fold_batch_norm(network)
        torch.testing.assert_close(network(inputs), expected, atol=1e-4, rtol=1e-4)
    assert [name for name, _ in network.named_buffers() if "running_mean" in name] == ["2.2.norm.running_mean"]
