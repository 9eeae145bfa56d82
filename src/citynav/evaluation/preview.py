"""A city at a glance: its map, and some of the agent's views."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from scipy.cluster.vq import kmeans
from scipy.spatial import KDTree

from citynav.city.geodesy import wrap_deg
from citynav.city.store import SEEN_BINS, City
from citynav.city.visits import Coverage

_ROWS, _COLUMNS = 3, 3
_MARGIN_M = 30.0
_OVER_ARROWS = 4


def draw_preview(city: City, coverage: Coverage | None = None) -> bytes:
    """Draw the map and some views as a PNG. A numbered arrow shows where each view was taken."""
    graph = city.graph
    figure = Figure((12, 6.2), layout="constrained")
    halves = figure.add_gridspec(1, 2)
    left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    chart = left.add_subplot(xlabel="east (m)", ylabel="north (m)", aspect="equal")
    _draw_map(chart, city)
    if coverage:
        _draw_unseen(chart, city, coverage)
    centres_m, _ = kmeans(graph.xy_m, min(_ROWS * _COLUMNS, len(graph)), iter=1, seed=0)
    nodes = KDTree(graph.xy_m).query(centres_m)[1]
    bearings_deg = np.array([_best_bearing_deg(city, node) for node in nodes])
    cells = right.add_gridspec(_ROWS, _COLUMNS)
    for index, view in enumerate(city.views(nodes, bearings_deg)):
        axes = right.add_subplot(cells[index])
        axes.imshow(view)
        axes.set_title(f"{index + 1}: facing {bearings_deg[index]:.0f}°", size="small")
        axes.set_axis_off()
        arrow = {"boxstyle": "rarrow,pad=0.15", "facecolor": "gold", "linewidth": 0.5}
        here = graph.xy_m[nodes[index]]
        centred: dict[str, Any] = {"ha": "center", "va": "center", "size": "small"}
        chart.annotate("    ", here, bbox=arrow, rotation=90 - bearings_deg[index], **centred)
        halo = [withStroke(linewidth=3, foreground="gold")]
        chart.annotate(str(index + 1), here, zorder=_OVER_ARROWS + 1, path_effects=halo, **centred)
    title = f"{city.path.resolve().name}: {len(graph):,} nodes, {city.imagery} panoramas"
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(city.credit, size="small", parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def _best_bearing_deg(city: City, node: int) -> float:
    """The bearing whose view has most pixels recorded. Ties go to the node's heading."""
    heading_deg = float(city.graph.heading_deg[node])
    if city.seen is None:
        return heading_deg
    bins_deg = np.arange(SEEN_BINS) * 360 / SEEN_BINS
    in_view = abs(wrap_deg(bins_deg[:, None] - bins_deg)) <= city.view.field_of_view_deg / 2
    columns = (in_view & (city.seen[node] > 0)).sum(axis=1)
    return float(bins_deg[(columns - abs(wrap_deg(bins_deg - heading_deg)) / 360).argmax()])


def _draw_unseen(chart: Axes, city: City, coverage: Coverage) -> None:
    """Colour the streets that were not seen both ways, and point out those to record next."""
    xy_m = city.graph.xy_m
    for ways, colour, label in ((1, "#ff9f1c", "seen one way"), (0, "#999999", "not seen")):
        if streets := list(xy_m[city.graph.edges[coverage.ways_seen == ways]]):
            chart.add_collection(LineCollection(streets, colors=colour, label=label))
    for rank, stretch in enumerate(coverage.stretches()):
        path_m = xy_m[[coverage.start[stretch[0]], *coverage.end[stretch]]]
        name = "" if rank else "record next"
        chart.plot(*path_m.T, color="#c2189b", linewidth=2.5, label=name, zorder=_OVER_ARROWS)
        arrow = {"arrowstyle": "-|>", "color": "#c2189b", "mutation_scale": 22}
        arrow |= {"shrinkA": 0, "shrinkB": 0}
        chart.annotate("", path_m[-1], path_m[-2], arrowprops=arrow, zorder=_OVER_ARROWS)
    if (coverage.ways_seen < 2).any():
        chart.legend(fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _draw_map(chart: Axes, city: City) -> None:
    """Draw the streets, with those outside the largest piece in red, and tunnels pale."""
    graph = city.graph
    if scene := city.scene():
        walls = list(scene.walls.reshape(-1, 2, 2))
        chart.add_collection(LineCollection(walls, colors="#c8bfb0", linewidths=0.4))
    colour = np.where(graph.piece == np.bincount(graph.piece).argmax(), "#1f4e79", "#d62728")
    colour[graph.underground] = "#9ecae1"
    streets = list(graph.xy_m[graph.edges])
    chart.add_collection(LineCollection(streets, colors=list(colour[graph.edges[:, 0]])))
    alone = graph.xy_m[graph.degree == 0]
    chart.plot(alone[:, 0], alone[:, 1], ".", color="#d62728")
    (west, south), (east, north) = graph.xy_m.min(axis=0), graph.xy_m.max(axis=0)
    chart.set(
        xlim=(west - _MARGIN_M, east + _MARGIN_M), ylim=(south - _MARGIN_M, north + _MARGIN_M)
    )
