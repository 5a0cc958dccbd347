"""Image backbones, and the download of their pretrained weights.

ResNet-18 and DINOv2-S are implemented here with timm's parameter names, because importing timm takes as long as
analysing a short clip. Every other backbone is created by timm.
"""

import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
lazy import timm
lazy from huggingface_hub import constants as hub_constants
lazy from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
lazy from huggingface_hub.errors import HfHubHTTPError
lazy from huggingface_hub.utils import httpx

from core.files import InputError, open_binary_file

RESNET = "resnet18.tv_in1k"
DINO = "vit_small_patch14_dinov2.lvd142m"
REVISIONS = {RESNET: "bbd144b3e5565108aad885f145491d11bc6ce807", DINO: "4610ca143709d58a633b6397a74412c2c3842454"}
IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
WEIGHTS_FILENAME = "model.safetensors"
MAX_HUB_TIMEOUT_SECONDS = 600  # of a metadata request; a very large value overflows the socket's timeout


def download_hub_file(repo_id: str, filename: str, revision: str | None = None) -> Path:
    """Return the local path of a file on the Hugging Face Hub. A cached file needs no network access."""
    cached_path = try_to_load_from_cache(repo_id, filename, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    # hf_hub_download prefers $HF_HUB_ETAG_TIMEOUT to its own argument, so the limit is applied to the constant.
    timeout = min(hub_constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    hub_constants.HF_HUB_ETAG_TIMEOUT = timeout
    # Offline, this request fails to connect immediately, whereas the download would retry for a long time.
    # A hub that is busy or drops the connection is left to those retries.
    with suppress(HfHubHTTPError, httpx.ReadError, httpx.WriteError, httpx.ReadTimeout, httpx.RemoteProtocolError):
        get_hf_file_metadata(hf_hub_url(repo_id, filename, revision=revision), timeout=timeout)
    return Path(hf_hub_download(repo_id, filename, revision=revision))


def find_hub_weights(repo_id: str, filename: str, local_name: str, revision: str | None = None) -> Path:
    """Return the path of $SCAV_WEIGHTS/`local_name` if it exists, else of the Hub's file `filename` in `repo_id`."""
    weights_directory = os.environ.get("SCAV_WEIGHTS")
    if weights_directory and (local_path := Path(weights_directory, local_name)).exists():
        return local_path
    try:
        return download_hub_file(repo_id, filename, revision)
    except Exception as error:  # huggingface_hub raises its HTTP library's exceptions as well as its own
        raise InputError(
            f"{repo_id}: cannot be downloaded ({type(error).__name__}); fetch"
            f" {hf_hub_url(repo_id, filename, revision=revision)}, save it as {local_name} and set SCAV_WEIGHTS to its"
            " directory"
        ) from error


def get_weights_path(name: str) -> Path:
    """Return the weights file of the timm model `name`. The built-in backbones have pinned revisions."""
    path = find_hub_weights(f"timm/{name}", WEIGHTS_FILENAME, f"{name}.safetensors", REVISIONS.get(name))
    with open_binary_file(path):  # safetensors reports an unreadable file as a missing one
        return path


class BasicBlock(nn.Module):
    """A ResNet block. It halves the resolution if it doubles the channels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(out_channels))
        nn.init.zeros_(self.bn2.weight)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(hidden)).add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """The first `stages` stages of ResNet-18, for inputs with `channels` channels, without a classifier."""

    def __init__(self, channels: int, stages: int = 4) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.act1 = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        widths = [64, 64, 128, 256, 512][: stages + 1]
        for index, (in_channels, out_channels) in enumerate(pairwise(widths), 1):
            blocks = nn.Sequential(BasicBlock(in_channels, out_channels), BasicBlock(out_channels, out_channels))
            self.add_module(f"layer{index}", blocks)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward_features(self, x: Tensor) -> Tensor:
        """Return the last stage's feature map (B, C, h, w)."""
        for layer in self.children():
            x = layer(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        """Return the average-pooled features (B, C)."""
        return F.adaptive_avg_pool2d(self.forward_features(x), 1).flatten(1)


def fold_batch_norm(network: nn.Module) -> None:
    """Fold each batch norm of `network`, in evaluation mode, into the convolution before it, in place.

    Only modules that are known to run their children in order are changed.
    """
    for module in list(network.modules()):
        if type(module) not in (nn.Sequential, ResNet18, BasicBlock):
            continue
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module._modules.items())):
            layer_types = type(conv), type(norm)
            if layer_types in ((nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d)):
                assert isinstance(conv, nn.Conv1d | nn.Conv2d) and isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)
                if norm.track_running_stats:
                    setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return the scaled dot-product attention of tensors (B, heads, tokens, channels)."""
    if query.is_cpu and query.dtype == torch.bfloat16:  # here the fused kernel is slower than separate operations
        query = query * query.shape[-1] ** -0.5
        return torch.stack([(query[index] @ key[index].mT).softmax(-1) @ value[index] for index in range(len(query))])
    return F.scaled_dot_product_attention(query, key, value)


class DinoBlock(nn.Module):
    """A pre-norm transformer block with LayerScale."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.ls1 = nn.ParameterDict({"gamma": torch.full([width], 1e-5)})
        self.ls2 = nn.ParameterDict({"gamma": torch.full([width], 1e-5)})

    def forward(self, x: Tensor) -> Tensor:
        projected = self.attn["qkv"](self.norm1(x))
        query, key, value = projected.unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = compute_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x.addcmul(self.ls1["gamma"], self.attn["proj"](attended))
        hidden = F.gelu(self.mlp["fc1"](self.norm2(x)))
        return x.addcmul(self.ls2["gamma"], self.mlp["fc2"](hidden))


class Dino(nn.Module):
    """DINOv2-S. Its position embedding has `grid_size` × `grid_size` entries, and is interpolated to the input."""

    num_prefix_tokens = 1

    def __init__(self, width: int = 384, patch_size: int = 14, grid_size: int = 37) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch_size, patch_size)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + grid_size**2, width))
        self.blocks = nn.Sequential(*(DinoBlock(width, head_count=6) for _ in range(12)))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the class token followed by the patch tokens: (B, 1 + P, C)."""
        patches = self.patch_embed["proj"](images)
        positions = self.pos_embed[:, 1:].mT.unflatten(2, (self.grid_size, self.grid_size))
        patches = patches + F.interpolate(positions, patches.shape[2:], mode="bicubic", antialias=True)
        class_token = (self.cls_token + self.pos_embed[:, :1]).expand(len(images), -1, -1)
        return self.norm(self.blocks(torch.cat([class_token, patches.flatten(2).mT], 1)))

    def forward(self, images: Tensor) -> Tensor:
        """Return the class token (B, C)."""
        return self.forward_features(images)[:, 0]


def _create_timm_network(name: str, weights_path: Path | None) -> Any:
    """Return timm's model `name` without its classifier, or raise `InputError` if its input size is fixed."""
    message = f"timm/{name}: is not a supported backbone; choose a ResNet or a plain ViT (see docs/extending.md)"
    options: dict[str, Any] = {"dynamic_img_size": True} if name.startswith("vit") else {}
    overlay = {"file": weights_path and str(weights_path)}
    try:
        network: Any = timm.create_model(name, bool(weights_path), pretrained_cfg_overlay=overlay, **options)
    except TypeError as error:  # its class has no dynamic_img_size
        raise InputError(message) from error
    patch_embedding = getattr(network, "patch_embed", None)
    is_hybrid = hasattr(patch_embedding, "backbone")
    if is_hybrid or getattr(patch_embedding, "strict_img_size", False):
        raise InputError(message)
    network.reset_classifier(0)
    return network


def create_network(name: str, pretrained: bool) -> Any:
    """Return the timm model `name` without its classifier. Loading is strict, so another model's file is rejected."""
    path = get_weights_path(name) if pretrained else None
    try:
        if name not in REVISIONS:
            return _create_timm_network(name, path)
        network = Dino() if name == DINO else ResNet18(3)
        if path:
            weights = {key: tensor for key, tensor in load_file(path).items() if not key.startswith("fc.")}
            network.load_state_dict(weights)
        return network
    except (SafetensorError, RuntimeError, KeyError) as error:
        raise InputError(f"{path}: not the weights of timm/{name}; delete it and download it again") from error


class Backbone(nn.Module):
    """A frozen ResNet or ViT that maps images (B, 3, H, W) in [0, 1] to patch features (B, h, w, C)."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        self.net = create_network(name, pretrained)
        self.patch_size = self.net.patch_embed.proj.stride[0] if hasattr(self.net, "patch_embed") else 1
        statistics = getattr(self.net, "pretrained_cfg", IMAGENET_STATISTICS)
        for statistic in IMAGENET_STATISTICS:
            self.register_buffer(statistic, torch.tensor(statistics[statistic])[:, None, None])
        self.requires_grad_(False).eval()

    def normalise_images(self, images: Tensor) -> Tensor:
        """Return `images` standardised, and resized to the nearest multiple of `patch_size`."""
        size = tuple(self.patch_size * max(1, round(side / self.patch_size)) for side in images.shape[2:])
        if size != images.shape[2:]:
            images = F.interpolate(images, size, mode="bilinear")
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        images = self.normalise_images(images)
        features = self.net.forward_features(images)
        if features.ndim == 4:
            return features.permute(0, 2, 3, 1)
        grid_shape = [side // self.patch_size for side in images.shape[2:]]
        return features[:, self.net.num_prefix_tokens :].unflatten(1, grid_shape)

    def embed_images(self, images: Tensor) -> Tensor:
        """Return the network's pooled embedding (B, C) of each image."""
        return self.net(self.normalise_images(images))
