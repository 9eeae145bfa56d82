"""A city at a glance: its map, and some of the agent's views."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.cluster.vq import kmeans
from scipy.spatial import KDTree

from citynav.city.store import City

_ROWS, _COLUMNS = 3, 3
_MARGIN_M = 30.0


def draw_preview(city: City) -> bytes:
    """A PNG. Each view is from its number on the map, along its arrow."""
    graph = city.graph
    figure = Figure((12, 6.2), layout="constrained")
    halves = figure.add_gridspec(1, 2)
    left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    chart = left.add_subplot(xlabel="east (m)", ylabel="north (m)", aspect="equal")
    _draw_map(chart, city)
    centres_m, _ = kmeans(graph.xy_m, min(_ROWS * _COLUMNS, len(graph)), iter=1, seed=0)
    nodes = KDTree(graph.xy_m).query(centres_m)[1]
    bearings_deg = graph.heading_deg[nodes]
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
        chart.annotate(str(index + 1), here, **centred)
    title = f"{city.path.resolve().name}: {len(graph):,} nodes, {city.imagery} panoramas"
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(city.credit, size="small", parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def _draw_map(chart: Axes, city: City) -> None:
    """Streets outside the largest piece are red, and tunnels pale."""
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
