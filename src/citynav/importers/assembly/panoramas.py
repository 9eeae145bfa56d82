"""Composing the patches of each node into its panorama, and storing the visits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from citynav.city.cameras.patches import Patch
from citynav.city.graph import StreetGraph
from citynav.city.store import SEEN_BINS, City, Origin, write_city
from citynav.importers.assembly.decoding import Patches
from citynav.importers.assembly.passes import Visit


def compose(patches: Sequence[Patch], headings_deg: np.ndarray) -> Patch:
    """Facing as the first does. Real pixels come first, then those nearest a picture's middle."""
    if len(patches) == 1:
        return patches[0]
    width = patches[0].seen.shape[1]
    central = (width - abs(np.arange(width) - (width - 1) / 2)).astype(np.float32)
    rgb, best = np.zeros_like(patches[0].rgb), np.zeros(patches[0].seen.shape, np.float32)
    for patch, shift in zip(patches, _shifts_px(headings_deg, width), strict=True):
        stretched = patch.rgb.max(axis=0).any(axis=1)
        rank = np.roll(np.where(patch.seen, width + central, stretched * central), shift, axis=1)
        np.copyto(rgb, np.roll(patch.rgb, shift, axis=1), where=(rank > best)[..., None])
        best = np.maximum(best, rank)
    return Patch(rgb, best > width)


def write_visit(
    folder: Path,
    graph: StreetGraph,
    landmarks: np.ndarray,
    visit: Visit,
    patches: Patches,
    heading_deg: np.ndarray,
    origin: Origin,
    add_to: Callable[[Path], None] = lambda draft: None,
) -> City:
    """The visit's nodes of `graph`, as a city. `heading_deg` `[N]` is by the rows of shots."""
    width = patches.band.width_px
    seen, whole = np.empty((len(visit), SEEN_BINS), np.uint8), True
    bin_deg = np.arange(SEEN_BINS) * 360 / SEEN_BINS
    for node, rows in enumerate(visit.values()):
        shifts = zip(rows, _shifts_px(heading_deg[rows], width), strict=True)
        mask = np.any([np.roll(patches.seen(row), shift, axis=1) for row, shift in shifts], axis=0)
        columns = ((bin_deg - heading_deg[rows[0]] + 180) % 360 * width / 360).astype(int) % width
        seen[node] = np.round(mask[:, columns].sum(axis=0) * 360 / width)
        whole &= bool(mask.all())
    facing_deg = heading_deg[[rows[0] for rows in visit.values()]]
    graph = replace(graph.subgraph(visit), heading_deg=facing_deg)
    panoramas = (
        compose([patches[row] for row in rows], heading_deg[rows]).rgb for rows in visit.values()
    )
    shape, partly = patches.band.shape, None if whole else seen
    return write_city(folder, graph, landmarks, panoramas, shape, None, origin, 0, partly, add_to)


def _shifts_px(headings_deg: np.ndarray, width_px: int) -> list[int]:
    return np.round((headings_deg - headings_deg[0]) * width_px / 360).astype(int).tolist()
