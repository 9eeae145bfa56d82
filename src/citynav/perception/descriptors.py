"""A view as 128 numbers that change much between places and little between days."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.perception.backbones import BACKBONES
from citynav.perception.features import DESCRIPTOR_SIZE

_REGIONS = (4, 2)  # rows and columns. Few columns, so that a small turn changes little.
# These keep the noise of shadows, and of a blank view, from being stretched into a picture.
_SHADOW_SHARE, _GRAIN_LEVELS, _FLAT = 0.15, 2.0, 0.033
_SHRINKAGE = 0.1
_CPU_BATCH = 32  # few enough for their maps to stay in the processor's cache


class Descriptor(nn.Module):
    """A pretrained backbone, pooled and projected. All of it is buffers, and so frozen."""

    pooling: Tensor  # [cells, regions]
    mean: Tensor  # [pooled]
    projection: Tensor  # [pooled, 128]
    rows: Tensor | None  # [H, H], which resamples a view's rows; see `keep_rows`

    def __init__(self, view_shape: tuple[int, ...], backbone: str) -> None:
        super().__init__()
        self.backbone = BACKBONES[backbone](view_shape[0])
        side = self.backbone.side
        cells = torch.eye(side * side).view(-1, side, side)
        self.register_buffer("pooling", functional.adaptive_avg_pool2d(cells, _REGIONS).flatten(1))
        pooled_size = self.backbone.channels * self.pooling.shape[1]
        self.register_buffer("mean", torch.zeros(pooled_size))
        self.register_buffer("projection", torch.zeros(pooled_size, DESCRIPTOR_SIZE))
        self.register_buffer("rows", None)
        self._height = view_shape[0]

    def keep_rows(self, first: int, count: int) -> None:
        """From now on, stretch these rows of a view over its height and ignore the others."""
        kept = torch.eye(self._height)[None, :, first : first + count]
        self.rows = functional.interpolate(kept, self._height, mode="linear")[0].T.contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.rows is None and f"{prefix}rows" in state:
            self.rows = torch.eye(self._height, device=self.mean.device)
        super()._load_from_state_dict(state, prefix, *rest)

    def prepare(self, views: Tensor) -> Tensor:
        """What the backbone gets, `[B, 3, H, W]`."""
        if self.rows is not None:
            with torch.autocast(views.device.type, enabled=False):
                views = (self.rows @ views.flatten(2).float()).unflatten(2, (-1, 3))
        return standardise(views)

    def forward(self, views: Tensor) -> Tensor:
        """Float32 unit vectors `[B, 128]` of uint8 views `[B, H, W, 3]`."""
        return self.project(self.pooled(views))

    def project(self, pooled: Tensor) -> Tensor:
        with torch.autocast(pooled.device.type, enabled=False):
            return functional.normalize((pooled - self.mean) @ self.projection, dim=-1)

    def pooled(self, views: Tensor) -> Tensor:
        """The `cells`, averaged by region: `[B, pooled]`."""
        if views.is_cpu and not torch.compiler.is_compiling() and len(views) > _CPU_BATCH:
            return torch.cat([self.pooled(part) for part in views.split(_CPU_BATCH)])
        cells = self.cells(views)
        with torch.autocast(views.device.type, enabled=False):
            return (cells @ self.pooling).flatten(1)

    def cells(self, views: Tensor) -> Tensor:
        """The backbone's output `[B, channels, cells]`, with each cell of unit length."""
        cells = self.backbone(self.prepare(views)).float().flatten(2)
        return cells * cells.square().sum(dim=1, keepdim=True).clamp(min=1e-12).rsqrt()

    def fit(self, plain: Tensor, changed: Tensor) -> None:
        """Keep the directions in which places differ most, measured against the changes' effect.

        Both are `pooled` `[M, pooled]`, of the same poses. It is linear discriminant analysis.
        """
        errors, places = changed - plain, plain - plain.mean(dim=0)
        within = (errors.T @ errors).double() / len(errors)
        within.diagonal().add_(_SHRINKAGE * within.diagonal().mean() + 1e-9)
        root = torch.linalg.cholesky(within).float()
        whitened = torch.linalg.solve_triangular(root, places.T, upper=False)
        axes = torch.linalg.eigh((whitened @ whitened.T).double())[1][:, -DESCRIPTOR_SIZE:]
        self.projection.copy_(torch.linalg.solve_triangular(root.T, axes.float(), upper=True))
        self.mean.copy_((plain + changed).mean(dim=0) / 2)


def standardise(views: Tensor) -> Tensor:
    """Pictures `[B, 3, H, W]` of zero mean in each colour and of unit variance.

    They are of the light's logarithm, so that a wall shows alike in sun and in shadow.
    """
    pictures = views.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    floor = _SHADOW_SHARE * pictures.mean(dim=(1, 2, 3), keepdim=True) + _GRAIN_LEVELS
    pictures = (pictures + floor).log()
    pictures = pictures - pictures.mean(dim=(2, 3), keepdim=True)
    return pictures / (pictures.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + _FLAT)
