"""Where along a recording the robot would have been lost or wrong, and what it saw there."""

import io
import math

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from citynav.city.store import City
from citynav.robot.check import Check
from citynav.robot.recognition import Recogniser

_ON_STREET_M, _MARGIN_M = 25.0, 30.0
_WEAK_SHARE = 0.3


def draw_weak_streets(city: City, check: Check, title: str, file_format: str = "png") -> bytes:
    """A map that marks the links on which the robot was often lost, wrong or off its path."""
    graph, figure = city.graph, Figure((8, 8), layout="constrained")
    chart = figure.add_subplot(xlabel="east (m)", ylabel="north (m)")
    away_m, node = KDTree(graph.xy_m).query(check.places_m)
    near, is_bad = away_m <= _ON_STREET_M, check.is_lost | check.is_wrong | check.is_off_path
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
    return _saved(figure, file_format)


def draw_matches(recogniser: Recogniser, check: Check, title: str, file_format: str) -> bytes:
    """A row for each example: the frame, its best match, and what the map has at the true pose."""
    examples = [*check.hits, *check.misses]
    figure = Figure((9, 0.8 + 2.3 * len(examples)), layout="constrained")
    for row, example in enumerate(examples):
        word, colour = ("hit", "#1f77b4") if row < len(check.hits) else ("miss", "#d62728")
        east_m, north_m, _ = example.pose
        off_m = math.dist(example.match[:2], example.pose[:2])
        pictures = {
            f"the frame at {east_m:,.0f} m east, {north_m:,.0f} m north": example.view,
            f"its best match: a {word}, {off_m:,.0f} m off": recogniser.reference_view(
                example.match
            ),
            "the map at the frame's own pose": recogniser.reference_view(np.array(example.pose)),
        }
        for column, (label, picture) in enumerate(pictures.items()):
            panel = figure.add_subplot(len(examples), 3, 3 * row + column + 1, xticks=[], yticks=[])
            panel.set_title(label, size="small", color=colour)
            if picture is None:
                panel.text(0.5, 0.5, "not recorded", ha="center")
            else:
                panel.imshow(picture)
    figure.suptitle(title if examples else f"{title}\nno frame lies on the map", parse_math=False)
    figure.supxlabel(recogniser.city.credit, size="small", parse_math=False)
    return _saved(figure, file_format)


def _saved(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=file_format, dpi=110)
    return file.getvalue()
