"""DINOv2-small as far as its ninth block, frozen."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

_PATCH_PX, _BLOCKS, _HEADS, _EPSILON = 14, 9, 6, 1e-6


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
