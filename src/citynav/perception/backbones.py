"""Frozen pretrained networks, and where their published weights are found."""

import logging
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights
from xxhash import xxh3_64_intdigest

from citynav.errors import CitynavError

_PATCH_PX, _BLOCKS, _HEADS, _EPSILON = 14, 9, 6, 1e-6
WEIGHTS_FILE = "model.safetensors"


class _Layer(NamedTuple):
    conv: str  # names in timm's and torchvision's files
    norm: str
    shape: tuple[int, int, int, int]
    stride: int
    source: int  # the layer whose output it reads; -1 is the picture
    shortcut: int | None = None  # the layer whose output it adds
    relu: bool = True


_WIDE, _NARROW = (128, 128, 3, 3), (64, 64, 3, 3)
_LAYERS = [
    _Layer("conv1", "bn1", (64, 3, 7, 7), 2, -1),
    _Layer("layer1.0.conv1", "layer1.0.bn1", _NARROW, 1, 0),
    _Layer("layer1.0.conv2", "layer1.0.bn2", _NARROW, 1, 1, shortcut=0),
    _Layer("layer1.1.conv1", "layer1.1.bn1", _NARROW, 1, 2),
    _Layer("layer1.1.conv2", "layer1.1.bn2", _NARROW, 1, 3, shortcut=2),
    _Layer("layer2.0.downsample.0", "layer2.0.downsample.1", (128, 64, 1, 1), 2, 4, relu=False),
    _Layer("layer2.0.conv1", "layer2.0.bn1", (128, 64, 3, 3), 2, 4),
    _Layer("layer2.0.conv2", "layer2.0.bn2", _WIDE, 1, 6, shortcut=5),
    _Layer("layer2.1.conv1", "layer2.1.bn1", _WIDE, 1, 7),
    _Layer("layer2.1.conv2", "layer2.1.bn2", _WIDE, 1, 8, shortcut=7),
]
_PICTURE_STEP = 4 / 127  # standard deviations to one of the picture's 8-bit levels
_LEVELS = 255
# Without VNNI, pairs of products are summed in 16 bits, which larger weights overflow. Every
# processor gets the same weights, so that descriptors from one can be compared with another's.
_WEIGHT_LEVELS = 63

_Arguments = dict[str, Any]
# Packed weights can be neither copied nor pickled, so they are not attributes of their module.
_packed: WeakKeyDictionary[nn.Module, tuple[list[int], list[_Arguments]]] = WeakKeyDictionary()


class ResNetStem(nn.Module):
    """On x86 it computes in 8-bit integers, which is about three times as fast."""

    repository = "timm/resnet18.a1_in1k"
    revision = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
    channels = 128
    peaks: Tensor  # [layers], the outputs at which the integers saturate

    def __init__(self, size_px: int) -> None:
        super().__init__()
        self.side = -(-size_px // 8)
        for index, layer in enumerate(_LAYERS):
            self.register_buffer(f"weight{index}", torch.zeros(layer.shape))
            self.register_buffer(f"bias{index}", torch.zeros(layer.shape[0]))
        self.register_buffer("peaks", torch.ones(len(_LAYERS)))

    def load_published(self, tensors: Mapping[str, Tensor], pictures: Tensor) -> None:
        """From timm's or torchvision's tensors. `pictures` show how large the outputs get."""
        for index, layer in enumerate(_LAYERS):
            mean, variance, gain, shift = (
                tensors[f"{layer.norm}.{part}"].float()
                for part in ("running_mean", "running_var", "weight", "bias")
            )
            weight = tensors[f"{layer.conv}.weight"].float().view(layer.shape)
            fused = fuse_conv_bn_weights(weight, None, mean, variance, 1e-5, gain, shift)
            for buffer, value in zip(self._conv(index), fused, strict=True):
                buffer.copy_(value.detach())
        peaks = [maps.abs().amax(dim=(1, 2, 3)).median() for maps in self.float_maps(pictures)]
        self.peaks.copy_(torch.stack(peaks).clamp(min=1e-3))

    def forward(self, pictures: Tensor) -> Tensor:
        """Maps `[B, 128, H / 8, W / 8]` of standardised `pictures` `[B, 3, H, W]`."""
        on_x86 = pictures.is_cpu and platform.machine() == "x86_64"
        if on_x86 and not torch.compiler.is_compiling():
            return self._integer_maps(pictures)
        return self.float_maps(pictures)[-1]

    def float_maps(self, pictures: Tensor) -> list[Tensor]:
        """The output of each layer."""
        outputs: list[Tensor] = []
        for index, layer in enumerate(_LAYERS):
            given = outputs[layer.source] if index else pictures
            maps = functional.conv2d(given, *self._conv(index), layer.stride, layer.shape[2] // 2)
            maps = maps if layer.shortcut is None else maps + outputs[layer.shortcut]
            maps = maps.relu() if layer.relu else maps
            outputs.append(maps if index else functional.max_pool2d(maps, 3, 2, 1))
        return outputs

    def _conv(self, index: int) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"weight{index}"), self.get_buffer(f"bias{index}")

    def _integers(self) -> list[_Arguments]:
        """The result of `_pack`, which runs again whenever a buffer has changed."""
        digests = [xxh3_64_intdigest(each.contiguous().numpy().data) for each in self.buffers()]
        if self not in _packed or _packed[self][0] != digests:
            _packed[self] = digests, self._pack()
        return _packed[self][1]

    def _pack(self) -> list[_Arguments]:
        """For each layer, oneDNN's arguments. PyTorch's versions differ in their order."""
        layers: list[_Arguments] = []
        for index, (layer, peak) in enumerate(zip(_LAYERS, self.peaks.tolist(), strict=True)):
            weight, bias = self._conv(index)
            steps = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-12) / _WEIGHT_LEVELS
            whole = _round_kernels(weight / steps[:, None, None, None])
            geometry = {"stride": [layer.stride] * 2, "padding": [layer.shape[2] // 2] * 2}
            geometry |= {"dilation": [1, 1]}
            given = _output_levels(layers[layer.source]) if index else (_PICTURE_STEP, 128)
            packed = torch.ops.onednn.qconv_prepack(
                whole, steps, *given, *geometry.values(), 1, None
            )
            step, zero = (peak / _LEVELS, 0) if layer.relu else (2 * peak / _LEVELS, 128)
            arguments: _Arguments = dict(geometry, groups=1, bias=bias)
            arguments |= dict(x_scale=given[0], x_zero_point=given[1])
            arguments |= dict(qw=packed, w_scale=steps, w_zero_point=torch.zeros_like(steps).long())
            arguments |= dict(output_scale=step, output_zero_point=zero, output_dtype=None)
            if layer.shortcut is None:
                arguments |= dict(attr="relu" if layer.relu else "none", scalars=[], algorithm="")
            else:
                step, zero = _output_levels(layers[layer.shortcut])
                arguments |= dict(accum_scale=step, accum_zero_point=zero, binary_attr="sum")
                arguments |= dict(
                    alpha=1.0, unary_attr="relu", unary_scalars=[], unary_algorithm=""
                )
            layers.append(arguments)
        return layers

    def _integer_maps(self, pictures: Tensor) -> Tensor:
        conv, integers = torch.ops.onednn.qconv2d_pointwise, self._integers()
        outputs: list[Tensor] = []
        levels = (pictures / _PICTURE_STEP + 128.5).clamp_(0, _LEVELS)
        levels = levels.to(torch.uint8, memory_format=torch.channels_last)
        for index, (layer, arguments) in enumerate(zip(_LAYERS, integers, strict=True)):
            given = outputs[layer.source] if index else levels
            if layer.shortcut is None:
                maps = conv.default(given, **arguments)
            else:
                maps = conv.binary(given, qaccum=outputs[layer.shortcut], **arguments)
            outputs.append(maps if index else _max_pool(maps))
        return outputs[-1].float().mul_(integers[-1]["output_scale"])


def _round_kernels(weight: Tensor) -> Tensor:
    """Int8 `[out, in, H, W]`, with each rounding error carried on to the kernel's next weight.

    Neighbouring pixels are alike, so the errors then mostly cancel in the convolution.
    """
    sums = weight.flatten(2).double().cumsum(dim=2).round()
    return functional.pad(sums, (1, 0)).diff().to(torch.int8).reshape(weight.shape)


def _output_levels(arguments: _Arguments) -> tuple[float, int]:
    """The step and the zero of a layer's bytes."""
    return arguments["output_scale"], arguments["output_zero_point"]


def _max_pool(maps: Tensor) -> Tensor:
    """`max_pool2d(maps, 3, 2, 1)`, which is slow on bytes."""
    for axis in (2, 3):
        lines = maps.transpose(0, axis)
        pooled, between = lines[::2].clone(), lines[1::2]
        for part in (pooled[: len(between)], pooled[1:]):
            torch.maximum(part, between[: len(part)], out=part)
        maps = pooled.transpose(0, axis)
    return maps


class Dinov2Stem(nn.Module):
    """It holds buffers and no parameters, so that nothing trains or rounds it."""

    repository = "facebook/dinov2-small"
    revision = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    channels = 384
    first_token: Tensor  # [1, 1, 384], with its position added
    positions: Tensor  # [1, side * side, 384]

    def __init__(self, size_px: int) -> None:
        super().__init__()
        self.side, width = round(size_px / _PATCH_PX), self.channels
        self.register_buffer("first_token", torch.zeros(1, 1, width))
        self.register_buffer("positions", torch.zeros(1, self.side**2, width))
        self._add_layer("patches", width, 3, _PATCH_PX, _PATCH_PX)
        for block in range(_BLOCKS):
            self._add_layer(f"norm{block}", width)
            self._add_layer(f"qkv{block}", 3 * width, width)
            self._add_layer(f"attended{block}", width, width)
            self._add_layer(f"second_norm{block}", width)
            self._add_layer(f"widen{block}", 4 * width, width)
            self._add_layer(f"narrow{block}", width, 4 * width)

    def load_published(self, tensors: Mapping[str, Tensor], _pictures: Tensor) -> None:
        """From the tensors of Hugging Face's Dinov2Model. Layer scales go into the weights."""

        def load(layer: str, *sources: str, scale: str | None = None) -> None:
            for buffer, part in zip(self._layer(layer), ("weight", "bias"), strict=True):
                value = torch.cat([tensors[f"{source}.{part}"] for source in sources])
                value = value.view(buffer.shape)
                buffer.copy_((value.t() * tensors[scale]).t() if scale else value)

        load("patches", "embeddings.patch_embeddings.projection")
        first, grid = tensors["embeddings.position_embeddings"].float().tensor_split([1], dim=1)
        grid = grid.mT.unflatten(2, (round(grid.shape[1] ** 0.5), -1))
        self.positions.copy_(functional.interpolate(grid, self.side, mode="bicubic").flatten(2).mT)
        self.first_token.copy_(tensors["embeddings.cls_token"] + first)
        for block in range(_BLOCKS):
            at = f"encoder.layer.{block}."
            heads = (f"{at}attention.attention.{part}" for part in ("query", "key", "value"))
            load(f"norm{block}", at + "norm1")
            load(f"qkv{block}", *heads)
            load(
                f"attended{block}", at + "attention.output.dense", scale=at + "layer_scale1.lambda1"
            )
            load(f"second_norm{block}", at + "norm2")
            load(f"widen{block}", at + "mlp.fc1")
            load(f"narrow{block}", at + "mlp.fc2", scale=at + "layer_scale2.lambda1")

    def forward(self, pictures: Tensor) -> Tensor:
        """Maps `[B, 384, side, side]` of standardised `pictures` `[B, 3, H, W]`."""
        if pictures.shape[-1] % _PATCH_PX:
            pictures = functional.interpolate(pictures, self.side * _PATCH_PX, mode="bilinear")
        patches = functional.conv2d(pictures, *self._layer("patches"), _PATCH_PX).flatten(2).mT
        first = self.first_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([first, patches + self.positions], 1)
        for block in range(_BLOCKS):
            qkv = self._linear(f"qkv{block}", self._norm(f"norm{block}", tokens))
            query, key, value = qkv.unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value)
            tokens = tokens + self._linear(f"attended{block}", attended.transpose(1, 2).flatten(2))
            wide = self._linear(f"widen{block}", self._norm(f"second_norm{block}", tokens))
            tokens = tokens + self._linear(f"narrow{block}", functional.gelu(wide))
        return tokens[:, 1:].mT.unflatten(2, (self.side, self.side))

    def _add_layer(self, name: str, *shape: int) -> None:
        self.register_buffer(f"{name}_weight", torch.zeros(shape))
        self.register_buffer(f"{name}_bias", torch.zeros(shape[0]))

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias")

    def _linear(self, name: str, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, *self._layer(name))

    def _norm(self, name: str, tokens: Tensor) -> Tensor:
        return functional.layer_norm(tokens, (self.channels,), *self._layer(name), _EPSILON)


BACKBONES: dict[str, type[ResNetStem | Dinov2Stem]] = {
    "resnet18": ResNetStem,
    "dinov2": Dinov2Stem,
}


def published_weights(backbone: str, folder: str | None = None) -> Path:
    """Their file. Hugging Face is asked only if its client has no copy of that revision yet."""
    repository, revision = BACKBONES[backbone].repository, BACKBONES[backbone].revision
    if folder is not None:
        path = Path(folder).expanduser()
        path = path if path.is_file() else path / WEIGHTS_FILE
        if not path.is_file():
            raise CitynavError(f"encoder_weights: {folder} has no {WEIGHTS_FILE} of {repository}")
        return path
    # It is slow to import, and a trained agent has no use for it.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(kept := try_to_load_from_cache(repository, WEIGHTS_FILE, revision=revision), str):
        return Path(kept)
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it warns at every retry
    try:
        return Path(hf_hub_download(repository, WEIGHTS_FILE, revision=revision))
    except Exception as error:  # the client lets its HTTP library's errors through
        raise CitynavError(
            f"the weights of {repository} cannot be had from Hugging Face ({type(error).__name__}),"
            " and no folder is set as encoder_weights"
        ) from error
    finally:
        logger.setLevel(level)
