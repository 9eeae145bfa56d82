"""Encoders, which turn what an agent sees into the features that its pathways read."""

from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.errors import CitynavError
from citynav.perception.backbones import VLAD
from citynav.perception.descriptors import build_descriptor
from citynav.perception.features import DESCRIPTOR_SIZE
from citynav.perception.retrieval import MANY_LISTS, Retrieved, ViewMemory
from citynav.user_classes import blaming, load_class

PRETRAINED = ("resnet18", "dinov2", VLAD, "auto")
_MAX_FEATURES = 65_536
PERCEPTRON_WIDTH = 2048


class Encoder(nn.Module):
    """Is built with a view's shape, and encodes uint8 `[B, H, W, 3]` as `[B, out_features]`."""

    out_features = 256

    def __init__(self, view_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.view_shape = view_shape


def build_encoder(
    name: str,
    view_shape: tuple[int, ...],
    normalise: bool,
    width: int = PERCEPTRON_WIDTH,
    arguments: Mapping[str, Any] = {},
    retrieval: bool = True,
) -> Encoder:
    """Build the encoder that `network.encoder` names.

    `normalise` is for the paper's, `arguments` for a user's, and the rest for the pretrained ones.
    """
    if name == "paper":
        return PaperEncoder(view_shape, normalise)
    if name in PRETRAINED:
        return PretrainedEncoder(view_shape, name, width, retrieval)
    return UserEncoder(view_shape, name, arguments)


class PaperEncoder(Encoder):
    def __init__(self, view_shape: tuple[int, ...], normalise: bool = False) -> None:
        super().__init__(view_shape)
        self.conv1 = nn.Conv2d(3, 16, kernel_size=8, stride=4)
        self.conv2 = nn.Conv2d(16, 32, kernel_size=4, stride=2)
        height, width = ((side // 4 - 1) // 2 - 1 for side in view_shape[:2])
        self.linear = nn.Linear(height * width * 32, self.out_features)
        self.normalise = normalise
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, views: Tensor) -> Tensor:
        pixels = views.to(working_dtype(views))
        if self.normalise:
            pixels -= 128
        # Scaling the weights in place of the pixels saves a pass over the batch.
        scale = 1 / 64 if self.normalise else 1 / 255
        maps = _folded_conv(pixels, self.conv1, scale)
        maps = _folded_conv(maps, self.conv2)
        features = self.linear(maps.flatten(1))
        return (_layer_norm(features) if self.normalise else features).relu()


def _folded_conv(maps: Tensor, conv: nn.Conv2d, scale: float = 1.0) -> Tensor:
    """`conv` and a ReLU over channels-last `maps` `[B, H, W, C]`, giving `[B, H', W', C']`.

    Each stride's worth of neighbours is read as channels: the same sums, in a faster kernel.
    """
    stride = conv.stride[1]

    def fold(images: Tensor) -> Tensor:
        whole = images[:, :, : images.shape[2] // stride * stride]
        return whole.unflatten(2, (-1, stride)).flatten(3).permute(0, 3, 1, 2)

    weight = fold(conv.weight.permute(0, 2, 3, 1) * scale)
    return functional.conv2d(fold(maps), weight, conv.bias, (stride, 1)).relu_().permute(0, 2, 3, 1)


class PretrainedEncoder(Encoder):
    """A frozen `descriptor`, a frozen `ViewMemory` for each city, and a perceptron that learns."""

    def __init__(
        self, view_shape: tuple[int, ...], backbone: str, width: int, retrieval: bool = True
    ) -> None:
        super().__init__(view_shape)
        self._retrieval = retrieval
        self.descriptor = build_descriptor(view_shape, backbone)
        self.memories = nn.ModuleList()
        self.hidden = nn.Linear(DESCRIPTOR_SIZE, width)
        # With few units active at once, views are told apart in half as many updates.
        nn.init.constant_(self.hidden.bias, -0.6)
        self.linear = nn.Linear(width, self.out_features)

    def retrieve(self, seen: Tensor, city: int = -1) -> tuple[Tensor, Retrieved | None]:
        """Retrieve the known views most like uint8 views or float descriptors.

        Returns their blend `[B, 128]` and the views. Without retrieval, the blend is the
        descriptor.
        """
        if not self._retrieval:
            return seen if seen.is_floating_point() else self.descriptor(seen), None
        if not self.memories:
            raise CitynavError("these weights are not whole: views need the frozen_weights too")
        memory = cast(ViewMemory, self.memories[city])
        if seen.is_floating_point():
            retrieved = memory.find(seen)
        else:
            retrieved = memory.find(self.descriptor(seen), MANY_LISTS)
        return memory.blend(retrieved), retrieved

    def forward(self, seen: Tensor) -> Tensor:
        """Encodes uint8 views, or the float descriptors that `retrieve` has returned."""
        descriptors = seen if seen.is_floating_point() else self.retrieve(seen)[0]
        unit_variance = descriptors * DESCRIPTOR_SIZE**0.5
        hidden = self.hidden(unit_variance.to(working_dtype(seen))).relu()
        return _layer_norm(self.linear(hidden)).relu()


class UserEncoder(Encoder):
    """Wraps a user's `module`, and checks what it returns."""

    def __init__(
        self, view_shape: tuple[int, ...], name: str, arguments: Mapping[str, Any] = {}
    ) -> None:
        super().__init__(view_shape)
        kind, self._name = load_class(name, nn.Module), name
        with blaming(name, "cannot be built from the view's shape and network.encoder_arguments"):
            self.module = kind(view_shape, **deepcopy(arguments))
        size = getattr(self.module, "out_features", None)
        if not isinstance(size, Integral) or not 1 <= int(size) <= _MAX_FEATURES:
            raise CitynavError(
                f"{name} needs out_features, a whole number from 1 to {_MAX_FEATURES:,}"
            )
        self.out_features = int(size)
        # This also gives lazy layers their weights.
        with torch.no_grad():
            self.eval()(torch.zeros(2, *view_shape, dtype=torch.uint8))
        self.train()

    def forward(self, views: Tensor) -> Tensor:
        with blaming(self._name, f"failed on uint8 views {tuple(views.shape)}"):
            features = self.module(views)
            if features.shape != (wanted := (len(views), self.out_features)):
                raise CitynavError(f"{self._name} gave {tuple(features.shape)}, not {wanted}")
        return features.to(working_dtype(views))


class BlindEncoder(Encoder):
    def forward(self, views: Tensor) -> Tensor:
        return views.new_zeros((len(views), self.out_features), dtype=working_dtype(views))


def _layer_norm(features: Tensor) -> Tensor:
    # On a GPU, autocast would leave these, and all that follows, in float32.
    return functional.layer_norm(features, features.shape[-1:]).to(features.dtype)


def working_dtype(like: Tensor) -> torch.dtype:
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
