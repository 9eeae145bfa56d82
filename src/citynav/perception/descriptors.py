"""A view as 128 numbers that change much between places and little between days."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from citynav.city.cameras.patches import PATCH_PX
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.perception.backbones import BACKBONES, VLAD
from citynav.perception.features import DESCRIPTOR_SIZE

_WORDS, _ROUNDS, _FIT_CELLS, _LEAST_PATCHES = 32, 10, 20_000, 8
_LEAST_POWER = 1e-3  # as a share of the first axis's, below which whitening would stretch noise
_IMAGENET_LEVELS = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)  # the means and the deviations
_REGIONS = (4, 2)  # rows and columns. Few columns, so that a small turn changes little.
# These keep the noise of shadows, and of a blank view, from being stretched into a picture.
_SHADOW_SHARE, _GRAIN_LEVELS, _FLAT = 0.15, 2.0, 0.033
_SHRINKAGE = 0.1
_CPU_BATCH = 32  # few enough for their maps to stay in the processor's cache


class Descriptor(nn.Module):
    """A pretrained backbone, pooled and projected. All of it is buffers, and so frozen."""

    mean: Tensor  # [pooled]
    projection: Tensor  # [pooled, 128]
    rows: Tensor | None  # [H, H], which resamples a view's rows; see `keep_rows`

    def __init__(self, height_px: int, backbone: str, groups: int) -> None:
        """Set up for views of `height_px`, with the backbone's cells pooled into `groups`."""
        super().__init__()
        self.backbone, self._height = BACKBONES[backbone](height_px), height_px
        self.register_buffer("mean", torch.zeros(self.backbone.channels * groups))
        self.register_buffer("projection", torch.zeros(len(self.mean), DESCRIPTOR_SIZE))
        self.register_buffer("rows", None)

    def keep_rows(self, first: int, count: int) -> None:
        """From now on, stretch these rows of a view over its height and ignore the others."""
        kept = torch.eye(self._height)[None, :, first : first + count]
        self.rows = functional.interpolate(kept, self._height, mode="linear")[0].T.contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.rows is None and f"{prefix}rows" in state:
            self.rows = torch.eye(self._height, device=self.mean.device)
        super()._load_from_state_dict(state, prefix, *rest)

    def load_published(self, weights: Path, views: Tensor) -> None:
        """Load a file of `published_weights`, and calibrate the backbone on a few `views`."""
        with reading(weights), torch.no_grad():
            tensors = safetensors.torch.load_file(weights)
            try:
                self.backbone.load_published(tensors, self.prepare(views))
            except (KeyError, RuntimeError) as error:
                raise CitynavError(
                    f"{weights} does not hold the weights of {self.backbone.repository}"
                ) from error

    def prepare(self, views: Tensor) -> Tensor:
        """Turn uint8 views `[B, H, W, 3]` into the backbone's input `[B, 3, H, W]`."""
        if self.rows is not None:
            with torch.autocast(views.device.type, enabled=False):
                views = (self.rows @ views.flatten(2).float()).unflatten(2, (-1, 3))
        return self._normalised(views)

    def forward(self, views: Tensor) -> Tensor:
        """Float32 unit vectors `[B, 128]` of uint8 views `[B, H, W, 3]`."""
        return self.project(self.pooled(views))

    def project(self, pooled: Tensor) -> Tensor:
        with torch.autocast(pooled.device.type, enabled=False):
            return functional.normalize((pooled - self.mean) @ self.projection, dim=-1)

    def pooled(self, views: Tensor) -> Tensor:
        """The pooled cells `[B, pooled]` of uint8 views, before the projection."""
        if views.is_cpu and not torch.compiler.is_compiling() and len(views) > _CPU_BATCH:
            return torch.cat([self.pooled(part) for part in views.split(_CPU_BATCH)])
        cells = self.cells(views)
        with torch.autocast(views.device.type, enabled=False):
            return self.pool(cells)

    def cells(self, views: Tensor) -> Tensor:
        """The backbone's output `[B, channels, cells]`, with each cell of unit length."""
        cells = self.backbone(self.prepare(views)).float().flatten(2)
        return cells * cells.square().sum(dim=1, keepdim=True).clamp(min=1e-12).rsqrt()

    def pool(self, cells: Tensor) -> Tensor:
        raise NotImplementedError

    def _normalised(self, views: Tensor) -> Tensor:
        raise NotImplementedError


def build_descriptor(view_shape: tuple[int, ...], encoder: str) -> Descriptor:
    """Build the descriptor of a `network.encoder`, with no weights yet."""
    if encoder == VLAD:
        return VladDescriptor(view_shape[0])
    return RegionDescriptor(view_shape[0], encoder)


class RegionDescriptor(Descriptor):
    """Averages the cells of each region of a square view, which suits small views best."""

    pooling: Tensor  # [cells, regions]

    def __init__(self, size_px: int, backbone: str) -> None:
        super().__init__(size_px, backbone, math.prod(_REGIONS))
        side = self.backbone.side
        cells = torch.eye(side * side).view(-1, side, side)
        self.register_buffer("pooling", functional.adaptive_avg_pool2d(cells, _REGIONS).flatten(1))

    def pool(self, cells: Tensor) -> Tensor:
        return (cells @ self.pooling).flatten(1)

    def _normalised(self, views: Tensor) -> Tensor:
        return standardise(views)

    def fit(self, plain: Tensor, changed: Tensor) -> None:
        """Fit the projection by linear discriminant analysis.

        `plain` and `changed` are `pooled` `[M, pooled]` of the same poses. It keeps the directions
        in which places differ most, measured against the effect of the changes.
        """
        errors, places = changed - plain, plain - plain.mean(dim=0)
        within = (errors.T @ errors).double() / len(errors)
        within.diagonal().add_(_SHRINKAGE * within.diagonal().mean() + 1e-9)
        root = torch.linalg.cholesky(within).float()
        whitened = torch.linalg.solve_triangular(root, places.T, upper=False)
        axes = torch.linalg.eigh((whitened @ whitened.T).double())[1][:, -DESCRIPTOR_SIZE:]
        self.projection.copy_(torch.linalg.solve_triangular(root.T, axes.float(), upper=True))
        self.mean.copy_((plain + changed).mean(dim=0) / 2)


class VladDescriptor(Descriptor):
    """AnyLoc's method: it sums how the cells differ from their nearest visual words.

    It ignores where in the view a cell is, and so takes views of any shape.
    """

    words: Tensor  # [32, 384], the mean of each one's cells

    def __init__(self, size_px: int = 0) -> None:
        """Set up for an agent's views of `size_px`, or with 0 for rectified views."""
        super().__init__(size_px, VLAD, _WORDS)
        self._side_px = size_px and PATCH_PX * max(round(size_px / PATCH_PX), _LEAST_PATCHES)
        self.register_buffer("words", torch.zeros(_WORDS, self.backbone.channels))

    def cells(self, views: Tensor) -> Tensor:
        # In bfloat16 too many cells would change their word.
        with torch.autocast(views.device.type, enabled=False):
            return super().cells(views)

    def pool(self, cells: Tensor) -> Tensor:
        chosen = self._nearest_words(cells)
        residuals = chosen @ cells.mT - chosen.sum(dim=2, keepdim=True) * self.words
        return functional.normalize(functional.normalize(residuals, dim=2).flatten(1))

    def fit(self, cells: Sequence[Tensor]) -> None:
        """Fit the words and the projection to some views' `cells`, each `[channels, cells]`."""
        sample = some_cells(cells)
        self.words.copy_(sample.T[torch.arange(_WORDS) % sample.shape[1]])
        for _ in range(_ROUNDS):
            chosen = self._nearest_words(sample[None])[0]
            self.words.copy_((chosen @ sample.T + self.words) / (chosen.sum(1, keepdim=True) + 1))
        self.fit_projection(torch.cat([self.pool(each[None].float()) for each in cells]))

    def fit_projection(self, pooled: Tensor) -> None:
        """Fit half-whitened principal axes to `pooled` `[M, size]`. Few views give few axes."""
        # Not quite their mean, so that even a single view keeps an axis.
        self.mean = pooled.sum(dim=0) / (len(pooled) + 1)
        centred, count = pooled - self.mean, min(DESCRIPTOR_SIZE, max(len(pooled) - 1, 1))
        powers, mixes = torch.linalg.eigh((centred @ centred.T).double())
        powers = powers[-count:].float().clamp(min=_LEAST_POWER * float(powers[-1]) + 1e-12)
        axes = centred.T @ mixes[:, -count:].float() / powers**0.75
        self.projection = functional.pad(axes, (0, DESCRIPTOR_SIZE - count))

    def _nearest_words(self, cells: Tensor) -> Tensor:
        """Assign each cell to its word, one-hot `[B, 32, cells]`."""
        nearest = (functional.normalize(self.words) @ cells).argmax(dim=1, keepdim=True)
        return (nearest == torch.arange(_WORDS, device=cells.device)[:, None]).float()

    def _normalised(self, views: Tensor) -> Tensor:
        if not self._side_px:
            return imagenet_units(views)
        return functional.interpolate(standardise(views), self._side_px, mode="bicubic")


def some_cells(cells: Sequence[Tensor]) -> Tensor:
    """A random sample `[channels, M]` of several views' cells, to fit to."""
    generator, share = torch.Generator().manual_seed(0), -(-_FIT_CELLS // len(cells))
    drawn = [each[:, torch.randperm(each.shape[1], generator=generator)[:share]] for each in cells]
    sample = torch.cat(drawn, dim=1).float()
    return sample[:, torch.randperm(sample.shape[1], generator=generator)]


def imagenet_units(views: Tensor) -> Tensor:
    """Normalise uint8 views into pictures `[B, 3, H, W]`, as published models take them."""
    mean, deviation = torch.tensor(_IMAGENET_LEVELS, device=views.device)
    return ((views - mean) / deviation).permute(0, 3, 1, 2)


def standardise(views: Tensor) -> Tensor:
    """Pictures `[B, 3, H, W]` of zero mean in each colour and of unit variance.

    They are of the light's logarithm, so that a wall shows alike in sun and in shadow.
    """
    pictures = views.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    floor = _SHADOW_SHARE * pictures.mean(dim=(1, 2, 3), keepdim=True) + _GRAIN_LEVELS
    pictures = (pictures + floor).log()
    pictures = pictures - pictures.mean(dim=(2, 3), keepdim=True)
    return pictures / (pictures.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + _FLAT)
