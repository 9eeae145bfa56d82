"""`NoisyFeatures` as tensor code, for agents on the nodes of a city that was seen all round."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from citynav.perception import feature_noise as noise
from citynav.perception.features import BEARINGS, CityFeatures

_unit = partial(functional.normalize, dim=-1)


class TensorNoise:
    """It gives the same descriptors for the same days, from tables that stay on `device`."""

    def __init__(self, features: CityFeatures, device: torch.device) -> None:
        tensor = partial(torch.tensor, device=device)
        self._table, self._covered = tensor(features.table), tensor(features.covered)
        self._kept, self._errors = tensor(features.kept), tensor(features.errors)
        self._lookalikes, self._visits = tensor(features.lookalikes), features.visits

    def at(self, day: Tensor, node: Tensor, bearing_deg: Tensor) -> Tensor:
        """Unit descriptors `[B, 128]`."""
        visit, plain, harshness, confusion, bias, bias_share = _uniform(6, day)
        [turn] = _uniform(1, day, node)
        sector = (bearing_deg % 360 // noise.SECTOR_DEG).long()
        error, other, other_share = _uniform(3, day, node, sector)
        mildest, harshest = noise.SEVERITY
        severity = (mildest + harshness * (harshest - mildest)) * (plain > noise.PLAIN_SHARE)

        bearing_deg = bearing_deg + severity * noise.TURN_DEG * torch.special.ndtri(turn)
        bearing, layer = bearing_deg * (BEARINGS / 360), (visit * self._visits).long()
        layer = layer * self._covered[layer, node]
        left, share = bearing.floor().long(), (bearing % 1)[:, None].float()
        before, after = (self._table[layer, node, (left + i) % BEARINGS].float() for i in (0, 1))
        rank = (other * self._lookalikes.shape[2]).long()
        row = self._lookalikes[node, bearing.round().long() % BEARINGS, rank]
        lookalike = _unit(self._table[0].flatten(0, 1)[row].float())
        confused = (noise.MOST_CONFUSION * confusion * other_share * severity).clamp(max=1)
        seen = _unit(_unit(before.lerp(after, share)).lerp(lookalike, confused[:, None].float()))

        rows = (torch.stack([error, bias]) * len(self._kept)).long()
        lasting = noise.MOST_BIAS_SHARE * bias_share
        power = torch.stack([1 - lasting, lasting])
        errors = ((power.sqrt() * severity)[..., None] * self._errors[rows]).sum(dim=0)
        kept = (power * self._kept[rows] ** 2).sum(dim=0).sqrt().clamp(min=1e-3)
        return _unit(kept[:, None] * seen + errors).float()


def _uniform(count: int, *keys: Tensor) -> Tensor:
    """SplitMix64 in signed integers, which wrap alike."""
    step, first, second = (each - 2**64 for each in noise.SPLITMIX)
    state = torch.arange(count, device=keys[0].device)[:, None]
    for key in (torch.zeros_like(state), *keys):
        state = (state ^ key) + step
        state = (state ^ _shifted(state, 30)) * first
        state = (state ^ _shifted(state, 27)) * second
        state = state ^ _shifted(state, 31)
    return (_shifted(state, 32).double() + 0.5) / 2**32


def _shifted(state: Tensor, bits: int) -> Tensor:
    """To the right, as if it had no sign."""
    return state >> bits & 2 ** (64 - bits) - 1
