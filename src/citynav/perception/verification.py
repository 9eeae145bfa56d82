"""Geometric verification: how many patches of two views match, and agree on one zoom and shift."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from citynav.city.cameras.rectification import FOCAL_PX, MOST_COLUMNS, MOST_ROWS, PATCH_PX

PATCH_SIZE, MOST_PATCHES = 128, MOST_ROWS * MOST_COLUMNS
_MATCHES, _TOLERANCE_PATCHES = 64, 1.9
_ZOOMS = torch.tensor([0.7, 0.84, 1.0, 1.19, 1.41])


class Patches(NamedTuple):
    """The local features of M rectified views."""

    features: np.ndarray  # int8 [M, 266, 128], row by row; zero after a smaller view's last
    grids: np.ndarray  # [M, 2], the rows and the columns of each view

    def checked(self, count: int) -> "Patches":
        found = [(each.dtype, each.shape) for each in self]
        wanted = [(np.int8, (count, MOST_PATCHES, PATCH_SIZE)), (np.int64, (count, 2))]
        if found != wanted or self.grids.min() < 1:
            raise ValueError("its patches do not fit its keyframes")
        return self


def verify(query: np.ndarray, patches: Patches, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compares unit features `[rows, columns, 128]` with those of K references.

    Gives the inliers' summed similarity `[K]`, and how many radians to the right of each reference
    the query faces.
    """
    known = functional.normalize(torch.from_numpy(patches.features[rows]).float(), dim=2)
    similarity = torch.from_numpy(query).flatten(0, 1) @ known.mT
    best, match = similarity.max(dim=2)
    is_mutual = best >= similarity.amax(dim=1).gather(1, match)
    weight, own = (best.clamp(min=0) * is_mutual).topk(min(_MATCHES, best.shape[1]))
    here = _offsets(own, torch.tensor([query.shape[:2]]))
    there = _offsets(match.gather(1, own), torch.from_numpy(patches.grids[rows]))

    # Each match in turn proposes its shift, at each zoom: [K, zooms, matches, 2].
    root = _ZOOMS.sqrt()[:, None, None]
    shift = there[:, None] * root - here[:, None] / root
    agreeing = (torch.cdist(shift, shift) < _TOLERANCE_PATCHES).flatten(1, 2) * weight[:, None]
    inliers, chosen = agreeing.sum(dim=2).max(dim=1)
    shares = agreeing[torch.arange(len(rows)), chosen] / inliers[:, None].clamp(min=1e-9)
    return inliers.double().numpy(), _turn_rad(here, there, shares[..., None]).double().numpy()


def _turn_rad(here: torch.Tensor, there: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """By where the reference's middle lies in the query, after a least-squares zoom and shift.

    That point stays in place as a camera moves on, so only a turn moves it.
    """
    means = [(shares * each).sum(dim=1, keepdim=True) for each in (here, there)]
    here, there = here - means[0], there - means[1]
    zoom = (shares * here * there).sum(dim=(1, 2)) / ((shares * there**2).sum(dim=(1, 2)) + 1e-9)
    left = zoom.clamp(_ZOOMS[0], _ZOOMS[-1]) * means[1][:, 0, 1] - means[0][:, 0, 1]
    return (left * PATCH_PX / FOCAL_PX).atan()


def _offsets(patch: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
    """Rows and columns from their views' middles, `[K, matches, 2]`, of patches `[K, matches]`."""
    columns = grids[:, 1:]
    return torch.stack([patch // columns, patch % columns], dim=-1) - (grids[:, None] - 1) / 2
