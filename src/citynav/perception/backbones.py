"""Frozen pretrained networks, and where their published weights are found."""

import logging
import platform
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights
from xxhash import xxh3_64_intdigest

from citynav.city.cameras.patches import PATCH_PX
from citynav.errors import CitynavError, shortened

VLAD = "dinov2_vlad"
_TRAINED_PX, _HEADS, _EPSILON = 518, 6, 1e-6  # DINOv2-small's
WEIGHTS_FILE, _ONNX_FILE = "model.safetensors", "model.onnx"
_ONNX_PX = 224, 294  # for a model that takes any size: a multiple of 14, in a view's shape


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
_Packed = TypeVar("_Packed")
# Packed weights can be neither copied nor pickled, so they are not attributes of their module.
_packed: WeakKeyDictionary[nn.Module, tuple[list[int], Any]] = WeakKeyDictionary()


class ResNetStem(nn.Module):
    """ResNet-18 as far as its second stage, with batch normalisation folded away.

    On x86 it computes in 8-bit integers, which is about three times as fast.
    """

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
        """Load timm's or torchvision's tensors, and calibrate the integers on `pictures`."""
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
        if _takes_integers(pictures):
            return self._integer_maps(pictures)
        return self.float_maps(pictures)[-1]

    def float_maps(self, pictures: Tensor) -> list[Tensor]:
        """The output of each layer."""
        outputs: list[Tensor] = []
        for index, layer in enumerate(_LAYERS):
            inputs = outputs[layer.source] if index else pictures
            maps = functional.conv2d(inputs, *self._conv(index), layer.stride, layer.shape[2] // 2)
            maps = maps if layer.shortcut is None else maps + outputs[layer.shortcut]
            maps = maps.relu() if layer.relu else maps
            outputs.append(maps if index else functional.max_pool2d(maps, 3, 2, 1))
        return outputs

    def _conv(self, index: int) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"weight{index}"), self.get_buffer(f"bias{index}")

    def _pack(self) -> list[_Arguments]:
        """Quantise each layer into oneDNN's arguments, by name, since their order varies."""
        layers: list[_Arguments] = []
        for index, (layer, peak) in enumerate(zip(_LAYERS, self.peaks.tolist(), strict=True)):
            weight, bias = self._conv(index)
            steps = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-12) / _WEIGHT_LEVELS
            whole = _round_kernels(weight / steps[:, None, None, None])
            geometry = {"stride": [layer.stride] * 2, "padding": [layer.shape[2] // 2] * 2}
            geometry |= {"dilation": [1, 1]}
            levels = _output_levels(layers[layer.source]) if index else (_PICTURE_STEP, 128)
            packed = torch.ops.onednn.qconv_prepack(
                whole, steps, *levels, *geometry.values(), 1, None
            )
            step, zero = (peak / _LEVELS, 0) if layer.relu else (2 * peak / _LEVELS, 128)
            arguments: _Arguments = dict(geometry, groups=1, bias=bias)
            arguments |= dict(x_scale=levels[0], x_zero_point=levels[1])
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
        conv, integers = (
            torch.ops.onednn.qconv2d_pointwise,
            _cached_pack(self, self.buffers(), self._pack),
        )
        outputs: list[Tensor] = []
        levels = (pictures / _PICTURE_STEP + 128.5).clamp_(0, _LEVELS)
        levels = levels.to(torch.uint8, memory_format=torch.channels_last)
        for index, (layer, arguments) in enumerate(zip(_LAYERS, integers, strict=True)):
            inputs = outputs[layer.source] if index else levels
            if layer.shortcut is None:
                maps = conv.default(inputs, **arguments)
            else:
                maps = conv.binary(inputs, qaccum=outputs[layer.shortcut], **arguments)
            outputs.append(maps if index else _max_pool(maps))
        return outputs[-1].float().mul_(integers[-1]["output_scale"])


def _takes_integers(pictures: Tensor) -> bool:
    return pictures.is_cpu and platform.machine() == "x86_64" and not torch.compiler.is_compiling()


def _cached_pack(
    module: nn.Module, buffers: Iterable[Tensor], pack: Callable[[], _Packed]
) -> _Packed:
    """Return the result of `pack`, which runs again whenever one of the `buffers` has changed."""
    digests = [xxh3_64_intdigest(each.contiguous().numpy().data) for each in buffers]
    if module not in _packed or _packed[module][0] != digests:
        _packed[module] = digests, pack()
    return _packed[module][1]


def _round_kernels(weight: Tensor) -> Tensor:
    """Int8 `[out, in, H, W]`, with each rounding error carried on to the kernel's next weight.

    Neighbouring pixels are alike, so the errors then mostly cancel in the convolution.
    """
    sums = weight.flatten(2).double().cumsum(dim=2).round()
    return functional.pad(sums, (1, 0)).diff().to(torch.int8).reshape(weight.shape)


def _output_levels(arguments: _Arguments) -> tuple[float, int]:
    """The scale and the zero point of a layer's quantised output."""
    return arguments["output_scale"], arguments["output_zero_point"]


def _max_pool(maps: Tensor) -> Tensor:
    """Compute `max_pool2d(maps, 3, 2, 1)`, since PyTorch's own is slow on bytes."""
    for axis in (2, 3):
        lines = maps.transpose(0, axis)
        pooled, between = lines[::2].clone(), lines[1::2]
        for part in (pooled[: len(between)], pooled[1:]):
            torch.maximum(part, between[: len(part)], out=part)
        maps = pooled.transpose(0, axis)
    return maps


class Dinov2Stem(nn.Module):
    """DINOv2-small as far as its ninth block, in buffers, so that nothing trains or rounds it."""

    repository = "facebook/dinov2-small"
    revision = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    channels, blocks = 384, 9
    first_token: Tensor  # [1, 1, 384], with its position added
    positions: Tensor  # [1, side * side, 384]

    def __init__(self, size_px: int) -> None:
        super().__init__()
        self.side, width = round(size_px / PATCH_PX), self.channels
        self.register_buffer("first_token", torch.zeros(1, 1, width))
        self.register_buffer("positions", torch.zeros(1, self.side**2, width))
        self._add_layer("patches", width, 3, PATCH_PX, PATCH_PX)
        for block in range(self.blocks):
            self._add_layer(f"norm{block}", width)
            self._add_layer(f"qkv{block}", 3 * width, width)
            self._add_layer(f"attended{block}", width, width)
            self._add_layer(f"second_norm{block}", width)
            self._add_layer(f"widen{block}", 4 * width, width)
            self._add_layer(f"narrow{block}", width, 4 * width)

    def load_published(self, tensors: Mapping[str, Tensor], _pictures: Tensor) -> None:
        """Load Hugging Face's Dinov2Model, with its layer scales folded into the weights."""
        load = partial(self._load, tensors)
        load("patches", "embeddings.patch_embeddings.projection")
        first, grid = tensors["embeddings.position_embeddings"].float().tensor_split([1], dim=1)
        grid = grid.mT.unflatten(2, (round(grid.shape[1] ** 0.5), -1))
        self.positions.copy_(functional.interpolate(grid, self.side, mode="bicubic").flatten(2).mT)
        self.first_token.copy_(tensors["embeddings.cls_token"] + first)
        for block in range(self.blocks):
            at = f"encoder.layer.{block}."
            heads = (f"{at}attention.attention.{part}" for part in ("query", "key", "value"))
            load(f"norm{block}", at + "norm1")
            load(f"qkv{block}", *heads)
            dense = at + "attention.output.dense"
            load(f"attended{block}", dense, scale=at + "layer_scale1.lambda1")
            load(f"second_norm{block}", at + "norm2")
            load(f"widen{block}", at + "mlp.fc1")
            load(f"narrow{block}", at + "mlp.fc2", scale=at + "layer_scale2.lambda1")

    def forward(self, pictures: Tensor) -> Tensor:
        """Maps `[B, 384, side, side]` of standardised `pictures` `[B, 3, H, W]`."""
        if pictures.shape[-1] % PATCH_PX:
            pictures = functional.interpolate(pictures, self.side * PATCH_PX, mode="bilinear")
        return self._tokens(pictures, self.positions).mT.unflatten(2, (self.side, self.side))

    def _tokens(self, pictures: Tensor, positions: Tensor) -> Tensor:
        """The patch tokens `[B, patches, 384]` after the last block."""
        patches = functional.conv2d(pictures, *self._layer("patches"), PATCH_PX).flatten(2).mT
        first = self.first_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([first, patches + positions], 1)
        for block in range(self.blocks):
            qkv = self._linear(f"qkv{block}", self._norm(f"norm{block}", tokens))
            query, key, value = qkv.unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value)
            tokens = tokens + self._linear(f"attended{block}", attended.transpose(1, 2).flatten(2))
            wide = self._linear(f"widen{block}", self._norm(f"second_norm{block}", tokens))
            tokens = tokens + self._linear(f"narrow{block}", functional.gelu(wide))
        return tokens[:, 1:]

    def _load(
        self, tensors: Mapping[str, Tensor], layer: str, *sources: str, scale: str | None = None
    ) -> None:
        for buffer, part in zip(self._layer(layer), ("weight", "bias"), strict=True):
            value = torch.cat([tensors[f"{source}.{part}"] for source in sources])
            value = value.view(buffer.shape)
            buffer.copy_((value.t() * tensors[scale]).t() if scale else value)

    def _add_layer(self, name: str, *shape: int) -> None:
        self.register_buffer(f"{name}_weight", torch.zeros(shape))
        self.register_buffer(f"{name}_bias", torch.zeros(shape[0]))

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias")

    def _linear(self, name: str, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, *self._layer(name))

    def _norm(self, name: str, tokens: Tensor) -> Tensor:
        return functional.layer_norm(tokens, (self.channels,), *self._layer(name), _EPSILON)


class Dinov2Values(Dinov2Stem):
    """The attention values of DINOv2-small's last block, for pictures of any shape.

    They tell places apart better than any block's output. On x86 it multiplies in 8-bit integers.
    """

    blocks = 11

    def __init__(self, _size_px: int = 0) -> None:
        super().__init__(_TRAINED_PX)
        self._add_layer("last_norm", self.channels)
        self._add_layer("values", self.channels, self.channels)

    def load_published(self, tensors: Mapping[str, Tensor], _pictures: Tensor) -> None:
        super().load_published(tensors, _pictures)
        self._load(tensors, "last_norm", f"encoder.layer.{self.blocks}.norm1")
        self._load(tensors, "values", f"encoder.layer.{self.blocks}.attention.attention.value")

    def forward(self, pictures: Tensor) -> Tensor:
        """Maps `[B, 384, H / 14, W / 14]` of `pictures` `[B, 3, H, W]` in ImageNet's units."""
        grid = [side // PATCH_PX for side in pictures.shape[2:]]
        trained = self.positions.mT.unflatten(2, (self.side, self.side))
        positions = functional.interpolate(trained, grid, mode="bicubic").flatten(2).mT
        tokens = self._norm("last_norm", self._tokens(pictures, positions))
        return super()._linear("values", tokens).mT.unflatten(2, grid)

    def _linear(self, name: str, tokens: Tensor) -> Tensor:
        if not _takes_integers(tokens):
            return super()._linear(name, tokens)
        bias = self._layer(name)[1]
        packed, steps, zeros = _cached_pack(self, self._layer("values")[1:], self._pack)[name]
        # A step for each token, so that no picture of a batch affects another.
        step = torch.maximum(tokens.amax(-1, True), -tokens.amin(-1, True)).clamp_(min=1e-9) / 127
        levels = (tokens / step).add_(128.5).to(torch.uint8)
        sums = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 128, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums.mul_(step).add_(bias)

    def _pack(self) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        layers = {}
        for name, weight in self.named_buffers():
            if weight.dim() == 2:
                steps = weight.abs().amax(dim=1).clamp(min=1e-12) / _WEIGHT_LEVELS
                whole = (weight / steps[:, None]).round().to(torch.int8)
                packed = torch.ops.onednn.qlinear_prepack(whole, None)
                layers[name.removesuffix("_weight")] = packed, steps, torch.zeros_like(steps).long()
        return layers


class OnnxModel:
    """A user's place-recognition model, from the bytes of its file. It runs on one core."""

    def __init__(self, model: bytes) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise CitynavError("place_model needs ONNX Runtime: pip install onnxruntime") from error
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            [self._input] = self._session.get_inputs()
            sides = zip(self._input.shape[2:], _ONNX_PX, strict=True)
            self._size_px = [side if isinstance(side, int) else usual for side, usual in sides]
            self.size = len(self(torch.ones(1, 3, *self._size_px)))
        except Exception as error:  # ONNX Runtime's errors have no base of their own
            raise CitynavError(
                "place_model must be one ONNX file that turns float32 pictures [1, 3, H, W] into"
                f" descriptors [1, D]: {shortened(' '.join(str(error).split()))}"
            ) from error

    def __call__(self, pictures: Tensor) -> Tensor:
        """The unit descriptor `[size]` of one picture `[1, 3, H, W]`."""
        scaled = functional.interpolate(pictures, self._size_px, mode="bilinear", antialias=True)
        found = self._session.run(None, {self._input.name: scaled.contiguous().numpy()})[0]
        if found.ndim != 2 or not torch.from_numpy(found[0]).float().isfinite().all():
            raise CitynavError(f"place_model gave no finite descriptor, in the shape {found.shape}")
        return functional.normalize(torch.from_numpy(found[0]).float(), dim=0)


BACKBONES: dict[str, type[ResNetStem | Dinov2Stem]] = {
    "resnet18": ResNetStem,
    "dinov2": Dinov2Stem,
    VLAD: Dinov2Values,
}


def published_weights(
    backbone: str, folder: str | None = None, setting: str = "encoder_weights"
) -> Path:
    """Find a backbone's weights in `folder`, which `setting` names, or else download them."""
    repository, revision = BACKBONES[backbone].repository, BACKBONES[backbone].revision
    if folder is not None:
        path = Path(folder).expanduser()
        path = path if path.is_file() else path / WEIGHTS_FILE
        if not path.is_file():
            raise CitynavError(f"{setting}: {folder} has no {WEIGHTS_FILE} of {repository}")
        return path
    return _downloaded(repository, WEIGHTS_FILE, revision, f"no folder is set as {setting}")


def onnx_file(place_model: str) -> Path:
    """Resolve `place_model`: a file, a folder with one, or `hf://OWNER/NAME[@REVISION]/FILE`."""
    if found := re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?", place_model):
        repository, revision, name = found.groups()
        return _downloaded(repository, name or _ONNX_FILE, revision, "place_model names them")
    path = Path(place_model).expanduser()
    files = sorted(path.glob("*.[oO][nN][nN][xX]")) if path.is_dir() else [path]
    if len(files) != 1 or not files[0].is_file():
        raise CitynavError(
            f"place_model: {place_model} is not an ONNX file, a folder with one, or hf://OWNER/NAME/FILE"
        )
    return files[0]


def _downloaded(repository: str, name: str, revision: str | None, otherwise: str) -> Path:
    """Return a file of Hugging Face's, and ask the hub only if it is not cached yet."""
    # It is slow to import, and a trained agent has no use for it.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(kept := try_to_load_from_cache(repository, name, revision=revision), str):
        return Path(kept)
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it warns at every retry
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client lets its HTTP library's errors through
        raise CitynavError(
            f"the weights of {repository} cannot be had from Hugging Face ({type(error).__name__}),"
            f" and {otherwise}"
        ) from error
    finally:
        logger.setLevel(level)
