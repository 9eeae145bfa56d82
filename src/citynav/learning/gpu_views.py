"""Views cut on the GPU, from panoramas that stay there."""

import numpy as np
import torch
from torch import Tensor

from citynav.agents.devices import upload
from citynav.city.store import City
from citynav.city.views.projection import Sampling

_UPLOAD_NODES = 256


def fits_on_gpu(city: City, device: torch.device) -> bool:
    """With as much again left for the networks."""
    return device.type == "cuda" and 2 * city.panoramas.nbytes < torch.cuda.mem_get_info(device)[0]


class GpuProjector:
    """`City.views` in PyTorch, to within rounding."""

    def __init__(self, city: City, device: torch.device) -> None:
        count, height, self._width, _ = city.panoramas.shape
        self._heading_deg, self._device = (
            torch.tensor(city.graph.heading_deg, device=device),
            device,
        )
        self._columns = torch.empty(count, self._width, height, 3, dtype=torch.uint8, device=device)
        for start in range(0, count, _UPLOAD_NODES):
            part = city.panoramas[start : start + _UPLOAD_NODES].swapaxes(1, 2)
            self._columns[start : start + _UPLOAD_NODES] = torch.tensor(part)
        ahead, row = (
            torch.tensor(a, device=device) for a in Sampling.of(height, self._width, city.view)
        )
        self._ahead, self._upper = ahead, row.long().clamp(max=height - 2)
        self._lower_weight = (row - self._upper).float()[..., None]
        self._across = torch.arange(len(ahead), device=device)

    def views(self, nodes: np.ndarray | Tensor, bearing_deg: np.ndarray | Tensor) -> Tensor:
        """RGB uint8 `[B, S, S, 3]` from `nodes` `[B]` towards `bearing_deg` `[B]`."""
        node, facing_deg = (upload(each, self._device)[:, None] for each in (nodes, bearing_deg))
        column = (facing_deg - self._heading_deg[node]) % 360 * self._width / 360 + self._ahead
        left = column.long()
        blended = torch.lerp(
            self._columns[node, left % self._width].float(),
            self._columns[node, (left + 1) % self._width].float(),
            (column - left).float()[..., None, None],
        )
        above, below = (blended[:, self._across, self._upper + down] for down in (0, 1))
        views = torch.lerp(above, below, self._lower_weight).round_()
        return views.to(torch.uint8, memory_format=torch.contiguous_format)
