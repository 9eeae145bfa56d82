"""The report's figures, as PNG bytes."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter

from citynav.evaluation.probes import Probed
from citynav.evaluation.report.curves import Curve, mean_and_spread
from citynav.evaluation.report.trips import Trip

_STREET, _GOAL, _BLUE = "#c4c4c4", "#d62728", "#1f77b4"


class Streets(NamedTuple):
    xy: np.ndarray  # [N, 2]
    edges: np.ndarray  # [E, 2]
    unit: str
    goal_radius: float


def learning(curves: Mapping[str, Sequence[Curve]], baselines: Mapping[str, float]) -> bytes:
    """A line for each group of `curves`, in a band of one standard deviation."""
    axes = _axes("agent steps trained on", "goal reward for 1000 steps")
    lines = {}
    for name, group in curves.items():
        if drawn := [curve for curve in group if len(curve.steps)]:
            steps, mean, spread = mean_and_spread(drawn)
            [lines[name]] = axes.plot(steps, mean, marker="." if len(steps) < 20 else "")
            axes.fill_between(steps, mean - spread, mean + spread, alpha=0.2, linewidth=0)
    handles, labels = list(lines.values()), list(lines)
    for (name, reward), style in zip(baselines.items(), ("--", ":"), strict=False):
        handles.append(axes.axhline(reward, color="black", linestyle=style, linewidth=1))
        labels.append(name)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    if labels:
        axes.legend(handles, labels, loc="lower right")
    return _png(axes)


def routes(streets: Streets, trips: Sequence[tuple[np.ndarray, int]]) -> bytes:
    """Each trip is its nodes and its goal."""
    axes = _map(streets)
    for number, (nodes, goal) in enumerate(trips):
        colour = f"C{number}"
        axes.plot(*streets.xy[nodes].T, color=colour, linewidth=2, marker="o", markevery=[0])
        axes.add_patch(Circle(streets.xy[goal], streets.goal_radius, color=colour, alpha=0.13))
        axes.annotate(
            str(number + 1), streets.xy[goal], color=colour, weight="bold", ha="center", va="center"
        )
    return _png(axes)


def value_map(streets: Streets, trips: Sequence[Trip]) -> bytes:
    axes = _map(streets)
    node = np.concatenate([trip.node[:-1] for trip in trips])
    total = np.bincount(node, np.concatenate([trip.value for trip in trips]))
    seen = np.unique(node)
    size = np.clip(12_000 / len(streets.xy), 6, 300)
    dots = _dots(
        axes,
        streets.xy[seen],
        s=size,
        c=total[seen] / np.bincount(node)[seen],
        cmap="plasma",
        zorder=3,
    )
    axes.figure.colorbar(dots, ax=axes, label="mean value", shrink=0.8)
    goal = streets.xy[trips[0].goal_node]
    axes.add_patch(Circle(goal, streets.goal_radius, color=_GOAL, fill=False))
    axes.plot(*goal, "*", color=_GOAL, markersize=12)
    return _png(axes)


def steps_against_distance(streets: Streets, trips: Sequence[Trip]) -> bytes:
    axes = _axes(f"straight-line distance to the goal ({streets.unit})", "steps")
    distance = np.array(
        [np.hypot(*(streets.xy[t.node[0]] - streets.xy[t.goal_node])) for t in trips]
    )
    steps, arrived = (
        np.array([len(t.node) - 1 for t in trips]),
        np.array([t.arrived for t in trips]),
    )
    axes.scatter(
        distance[arrived], steps[arrived], s=14, c=_BLUE, label=f"arrived ({arrived.sum()})"
    )
    if not arrived.all():
        label = f"ran out of time ({(~arrived).sum()})"
        axes.scatter(distance[~arrived], steps[~arrived], s=20, c=_GOAL, marker="x", label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    return _png(axes)


def held_out(
    streets: Streets, squares: np.ndarray, nodes: np.ndarray, landmarks: np.ndarray
) -> bytes:
    """`squares` `[S, 2, 2]` are pairs of opposite corners, and `nodes` `[N]` those within them."""
    axes = _map(streets)
    limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
    for (west, south), (east, north) in squares:
        axes.fill_between([west, east], south, north, color="black", alpha=0.1, linewidth=0)
    _dots(axes, streets.xy[nodes], s=5, c="black", label="held-out goals", zorder=3)
    if len(landmarks):
        _dots(axes, landmarks, s=25, c=_GOAL, marker="^", label="landmarks", zorder=4)
    axes.set(**limits)
    axes.legend()
    return _png(axes)


def decoded(streets: Streets, probed: Probed, steps: int = 200) -> bytes:
    axes = _map(streets)
    axes.plot(*probed.true_xy_m[:steps].T, color=_GOAL, linewidth=2, label="route")
    _dots(
        axes,
        probed.decoded_xy_m[:steps],
        s=25,
        c=_BLUE,
        alpha=0.5,
        label="decoded position",
        zorder=3,
    )
    _dots(axes, probed.goal_xy_m[:steps], s=90, c="black", marker="*", label="goal", zorder=3)
    _dots(
        axes,
        probed.decoded_goal_xy_m[:steps],
        s=60,
        c="c",
        marker="*",
        label="decoded goal",
        zorder=4,
    )
    axes.legend(fontsize="small")
    return _png(axes)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure((5.6, 4.4), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _map(streets: Streets) -> Axes:
    axes = _axes(f"east ({streets.unit})", f"north ({streets.unit})")
    axes.add_collection(
        LineCollection(list(streets.xy[streets.edges]), colors=_STREET, linewidths=1)
    )
    axes.set_aspect("equal", adjustable="box")
    axes.autoscale()
    return axes


def _dots(axes: Axes, xy: np.ndarray, **style: Any) -> PathCollection:
    return axes.scatter(xy[:, 0], xy[:, 1], **style)


def _png(axes: Axes) -> bytes:
    file = io.BytesIO()
    axes.get_figure(root=True).savefig(file, format="png", dpi=130)  # type: ignore[union-attr]
    return file.getvalue()
