"""From what an agent sees to 256 features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.envs.grid.board import Board

FEATURES = 256


class ViewEncoder(nn.Module):
    """The paper's."""

    def __init__(self, normalise: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, kernel_size=8, stride=4)
        self.conv2 = nn.Conv2d(16, 32, kernel_size=4, stride=2)
        self.linear = nn.Linear(9 * 9 * 32, FEATURES)
        self.normalise = normalise
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, views: Tensor) -> Tensor:
        """Features `[B, 256]` of uint8 views `[B, 84, 84, 3]`."""
        pixels = views.to(_working_dtype(views))
        if self.normalise:
            pixels -= 128
        # Scaling the weights in place of the pixels saves a pass over the batch.
        scale = 1 / 64 if self.normalise else 1 / 255
        maps = _folded_conv(pixels, self.conv1, scale)
        maps = _folded_conv(maps, self.conv2)
        features = self.linear(maps.flatten(1))
        if self.normalise:
            # On a card, autocast would leave these, and all that follows, in float32.
            features = functional.layer_norm(features, (FEATURES,)).to(features.dtype)
        return features.relu()


def _folded_conv(maps: Tensor, conv: nn.Conv2d, scale: float = 1.0) -> Tensor:
    """`conv` and a ReLU over channels-last `maps` `[B, H, W, C]`, giving `[B, H', W', C']`.

    Each stride's worth of neighbours is read as channels: the same sums, in a faster kernel.
    """
    stride = conv.stride[1]

    def fold(images: Tensor) -> Tensor:
        return images.unflatten(2, (-1, stride)).flatten(3).permute(0, 3, 1, 2)

    weight = fold(conv.weight.permute(0, 2, 3, 1) * scale)
    return functional.conv2d(fold(maps), weight, conv.bias, (stride, 1)).relu_().permute(0, 2, 3, 1)


class GridEncoder(nn.Module):
    """One layer over a one-hot code of each number, since a cell's 9 is not more than its 8."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._values = board.surroundings_values
        self.linear = nn.Linear(board.surroundings_size * len(self._values), FEATURES)

    def forward(self, surroundings: Tensor) -> Tensor:
        """Features `[B, 256]` of whole numbers `[B, S]`."""
        values = torch.arange(self._values.start, self._values.stop, device=surroundings.device)
        one_hot = (surroundings[..., None] == values).flatten(1)
        return self.linear(one_hot.to(_working_dtype(surroundings))).relu()


class BlindEncoder(nn.Module):
    def forward(self, views: Tensor) -> Tensor:
        return views.new_zeros((len(views), FEATURES), dtype=_working_dtype(views))


def _working_dtype(like: Tensor) -> torch.dtype:
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
