"""A map of where along a recording the robot would have been lost, or wrong."""

import io

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from citynav.city.store import City
from citynav.robot.checking import Check

_ON_STREET_M, _MARGIN_M = 25.0, 30.0
_WEAK_SHARE = 0.3


def draw_weak_streets(city: City, check: Check, title: str, file_format: str = "png") -> bytes:
    """A link is weak where the robot would not have known its place in 30% of the frames."""
    graph, figure = city.graph, Figure((8, 8), layout="constrained")
    chart = figure.add_subplot(xlabel="east (m)", ylabel="north (m)")
    away_m, node = KDTree(graph.xy_m).query(check.places_m)
    near, is_bad = away_m <= _ON_STREET_M, check.is_lost | check.is_wrong
    frames, bad = (
        np.bincount(node[each], minlength=len(graph))[graph.edges].sum(axis=1)
        for each in (near, near & is_bad)
    )
    is_weak = bad > _WEAK_SHARE * frames
    for which, colour, width, label in (
        (frames == 0, "#cccccc", 1, "not in the recording"),
        ((frames > 0) & ~is_weak, "#1f77b4", 3, "known"),
        (is_weak, "#ff9f1c", 6, "weak"),
    ):
        links = list(graph.xy_m[graph.edges[which]])
        chart.add_collection(LineCollection(links, colors=colour, linewidths=width, label=label))
    chart.plot(*check.places_m[near & check.is_lost].T, "k.", markersize=3, label="lost")
    chart.plot(
        *check.places_m[near & check.is_wrong].T, "x", color="#d62728", label="sure and wrong"
    )
    chart.update_datalim([graph.xy_m.min(axis=0) - _MARGIN_M, graph.xy_m.max(axis=0) + _MARGIN_M])
    chart.set_aspect("equal", "datalim")
    figure.legend(loc="outside lower center", ncols=5, fontsize="small")
    if outside := int((~near).sum()):
        title += f"\n{outside:,} of {len(near):,} frames are off these streets, and not drawn"
    figure.suptitle(title, parse_math=False)
    chart.set_title(city.credit, size="small", parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format=file_format, dpi=110)
    return file.getvalue()
