"""The report's figures. Legends lie below the axes, where they cover nothing."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

from citynav.envs.goals import NO_GOAL
from citynav.evaluation.episodes import Trip
from citynav.evaluation.probes import Probed
from citynav.files import reading, reading_stored
from citynav.learning.run import LOG_FOLDER, Run

_MAX_LOG_MB = 1024
_STREET, _GOAL, _BLUE = "#c4c4c4", "#d62728", "#1f77b4"
_SIZE_IN, _DPI = (5.6, 4.1), 130
_COLOURS, _MARKERS = 10, ".xs^"  # when the colours come round again, the marker changes
_LEGEND_CHARACTERS = 64
_PROBED_STEPS = 200


class Curve(NamedTuple):
    """A run's goal reward against the agent steps that it had trained on."""

    steps: np.ndarray
    goal_reward: np.ndarray  # for 1000 steps


class Streets(NamedTuple):
    """The background of a map: a city's graph, or a board's cells."""

    xy: np.ndarray  # [N, 2]
    edges: np.ndarray  # [E, 2]
    unit: str
    goal_radius: float


def learning_curve(run: Run, world: int) -> Curve:
    """Read the curve from the run's logs, if any. Of steps that were repeated, the last counts."""
    tag = f"city_{world}/goal_reward" if run.config.worlds > 1 else "train/goal_reward"
    points: list[tuple[int, float]] = []
    with reading(run.folder / LOG_FOLDER) as folder:
        files = [each for each in folder.glob("*tfevents*") if each.stat().st_size]
    for path in sorted(files):
        with reading_stored(path, _MAX_LOG_MB):
            logs = EventAccumulator(str(path), {SCALARS: 0}, purge_orphaned_data=False).Reload()
        for event in logs.Scalars(tag) if tag in logs.Tags()[SCALARS] else []:
            while points and points[-1][0] >= event.step:
                points.pop()
            if math.isfinite(event.value):
                points.append((event.step, event.value))
    return Curve(*np.array(points).reshape(-1, 2).T)


def mean_and_spread(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, mean and standard deviation, as far as the shortest of the curves goes."""
    steps = min((curve.steps for curve in curves), key=lambda steps: steps[-1])
    rewards = np.stack([np.interp(steps, *curve) for curve in curves])
    return steps, rewards.mean(axis=0), rewards.std(axis=0, ddof=len(curves) > 1)


def learning(curves: Mapping[str, Sequence[Curve]], baselines: Mapping[str, float]) -> Figure:
    """Plot a line for each group of `curves`, in a band of one standard deviation."""
    axes = _axes("agent steps trained on", "goal reward for 1000 steps")
    drawn = {name: [c for c in group if len(c.steps)] for name, group in curves.items()}
    for number, (name, group) in enumerate((n, g) for n, g in drawn.items() if g):
        steps, mean, spread = mean_and_spread(group)
        colour, marker = f"C{number}", _MARKERS[number // _COLOURS % len(_MARKERS)]
        every = max(1, len(steps) // 10)
        axes.plot(steps, mean, color=colour, marker=marker, markevery=every, label=name)
        axes.fill_between(steps, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
    for name, reward in baselines.items():
        style = "--" if name == "oracle" else ":"
        axes.axhline(reward, color="black", linestyle=style, linewidth=1, label=name)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    return _with_legend(axes, axes.lines)


def routes(streets: Streets, trips: Sequence[tuple[np.ndarray, int]]) -> Figure:
    """Draw trips on the map. Each trip is its nodes and its goal."""
    axes = _map(streets)
    for number, (nodes, goal) in enumerate(trips):
        colour = f"C{number}"
        axes.plot(*streets.xy[nodes].T, color=colour, linewidth=2, marker="o", markevery=[0])
        if goal == NO_GOAL:
            continue
        axes.add_patch(Circle(streets.xy[goal], streets.goal_radius, color=colour, alpha=0.13))
        axes.annotate(
            str(number + 1), streets.xy[goal], color=colour, weight="bold", ha="center", va="center"
        )
    return _figure(axes)


def value_map(streets: Streets, trips: Sequence[Trip]) -> Figure:
    axes = _map(streets)
    node = np.concatenate([trip.node[:-1] for trip in trips])
    total = np.bincount(node, np.concatenate([trip.value for trip in trips]))
    seen, visits = np.unique(node, return_counts=True)
    size = np.clip(12_000 / len(streets.xy), 6, 300)
    dots = _dots(axes, streets.xy[seen], s=size, c=total[seen] / visits, cmap="plasma")
    axes.figure.colorbar(dots, ax=axes, label="mean value", shrink=0.8)
    goal = streets.xy[trips[0].goal_node]
    axes.add_patch(Circle(goal, streets.goal_radius, color=_GOAL, fill=False))
    axes.plot(*goal, "*", color=_GOAL, markersize=12)
    return _figure(axes)


def steps_against_distance(streets: Streets, trips: Sequence[Trip]) -> Figure:
    axes = _axes(f"straight-line distance to the goal ({streets.unit})", "steps")
    offsets = np.array([streets.xy[trip.node[0]] - streets.xy[trip.goal_node] for trip in trips])
    points = np.column_stack([np.hypot(*offsets.T), [len(trip.node) - 1 for trip in trips]])
    arrived = np.array([trip.arrived for trip in trips])
    _dots(axes, points[arrived], s=14, c=_BLUE, label=f"arrived ({arrived.sum()})")
    if not arrived.all():
        label = f"ran out of time ({(~arrived).sum()})"
        _dots(axes, points[~arrived], s=20, c=_GOAL, marker="x", label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    return _with_legend(axes)


def held_out(
    streets: Streets, squares: np.ndarray, nodes: np.ndarray, landmarks: np.ndarray
) -> Figure:
    """Draw held-out `squares` `[S, 2, 2]`, by opposite corners, and the `nodes` within them."""
    axes = _map(streets)
    limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
    for (west, south), (east, north) in squares:
        axes.fill_between([west, east], south, north, color="black", alpha=0.1, linewidth=0)
    _dots(axes, streets.xy[nodes], s=5, c="black", label="held-out goals")
    if len(landmarks):
        _dots(axes, landmarks, s=25, c=_GOAL, marker="^", label="landmarks")
    axes.set(**limits)
    return _with_legend(axes)


def decoded(streets: Streets, probed: Probed) -> Figure:
    """Draw the start of one episode, and where the probes put the agent and its goals."""
    axes = _map(streets)
    true_m, decoded_m, goal_m, decoded_goal_m = (xy_m[:_PROBED_STEPS] for xy_m in probed[1:])
    axes.plot(*true_m.T, color=_GOAL, linewidth=2, label="route")
    _dots(axes, decoded_m, s=25, c=_BLUE, alpha=0.5, label="decoded position")
    _dots(axes, goal_m, s=90, c="black", marker="*", label="goal")
    _dots(axes, decoded_goal_m, s=60, c="c", marker="*", label="decoded goal")
    return _with_legend(axes)


def webp(picture: Figure | np.ndarray) -> bytes:
    """Encode a figure, or RGB uint8 `[H, W, 3]`, without loss."""
    if isinstance(picture, Figure):
        canvas = FigureCanvasAgg(picture)
        canvas.draw()
        picture = np.asarray(canvas.buffer_rgba())[..., :3]
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "WEBP", lossless=True, method=1, quality=25)
    return file.getvalue()


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(_SIZE_IN, _DPI, layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _map(streets: Streets) -> Axes:
    axes = _axes(f"east ({streets.unit})", f"north ({streets.unit})")
    lines = list(streets.xy[streets.edges])
    axes.add_collection(LineCollection(lines, colors=_STREET, linewidths=1))
    axes.set_aspect("equal", adjustable="box")
    axes.autoscale()
    return axes


def _dots(axes: Axes, xy: np.ndarray, **style: Any) -> PathCollection:
    return axes.scatter(xy[:, 0], xy[:, 1], zorder=3, **style)


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _with_legend(axes: Axes, handles: Sequence[Artist] | None = None) -> Figure:
    """Add a legend. The figure grows to hold it, so that the axes keep their size."""
    figure = _figure(axes)
    handles = list(axes.get_legend_handles_labels()[0] if handles is None else handles)
    if not handles:
        return figure
    labels = [_legible(str(handle.get_label())) for handle in handles]
    # A handle and its gaps are about as wide as seven characters.
    columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 7))
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, fontsize="small", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    box_in = legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
    figure.set_size_inches(max(_SIZE_IN[0], box_in.width + 0.2), _SIZE_IN[1] + box_in.height)
    return figure


def _legible(label: str) -> str:
    """Wrap a label, and escape each character that the font would draw as a box."""
    known = get_font(findfont(FontProperties())).get_charmap()
    escaped = "".join(c if ord(c) in known else c.encode("unicode_escape").decode() for c in label)
    return textwrap.fill(escaped, _LEGEND_CHARACTERS)
