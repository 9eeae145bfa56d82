"""Record a generated town with a simulated camera and a wandering GPS receiver.

Usage: python benchmarks/recorded_town.py record OUT [--nodes 1000 --seed 0 --day 1 ...]
       python benchmarks/recorded_town.py measure OUT [--days 1 2] [the same options]

The town is that of `citynav city generate` with the same nodes and seed. OUT gets JPEGs and
`poses.csv`, and is imported with `--field-of-view`. The true poses go in OUT.truth.csv beside it.
`measure` records on each of the days, imports them as OUT/city, and compares that with the town.
"""

import argparse
import csv
import math
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import networkx as nx
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

from citynav.city.cameras.patches import Lens
from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.city.graph import StreetGraph
from citynav.city.render.buildings import invent_scene
from citynav.city.render.days import street_renderer
from citynav.city.store import open_city
from citynav.city.town import generate_town
from citynav.importers.importing import import_city
from citynav.robot.camera import rays

TURN_DEG_PER_SHOT = 45.0


class Drive(NamedTuple):
    """One row for each shot, a second apart."""

    true_m: np.ndarray
    true_deg: np.ndarray
    told_m: np.ndarray
    told_deg: np.ndarray


def tour(town: StreetGraph, rng: np.random.Generator, both_ways: bool) -> list[int]:
    """Nodes in order: along a new street where there is one, else to the nearest that is left."""
    streets = town.to_networkx()
    left = streets.to_directed() if both_ways else streets.copy()
    nodes = [int(rng.integers(len(town)))]
    while left.number_of_edges():
        if onward := list(left[nodes[-1]]):
            path = [
                nodes[-1],
                int(rng.choice([n for n in onward if [n] != nodes[-2:-1]] or onward)),
            ]
        else:
            paths = nx.single_source_shortest_path(streets, nodes[-1])
            path = next(path for node, path in paths.items() if left[node])
        left.remove_edges_from(pairwise(path))
        nodes += path[1:]
    return nodes


def drive(town: StreetGraph, options: argparse.Namespace) -> Drive:
    rng = np.random.default_rng([options.seed, options.day])
    corners_m = town.xy_m[tour(town, rng, options.both_ways)]
    along_m = np.r_[0, np.linalg.norm(np.diff(corners_m, axis=0), axis=1).cumsum()]
    at_m = np.arange(rng.uniform(0, options.step), along_m[-1], options.step)
    path_m = np.stack([np.interp(at_m, along_m, axis) for axis in corners_m.T], axis=1)
    path_deg = bearing_deg(np.diff(corners_m, axis=0))[np.searchsorted(along_m, at_m) - 1]
    poses = [(*path_m[0], path_deg[0])]
    for xy_m, heading_deg in zip(path_m[1:], path_deg[1:], strict=True):
        turn_deg = wrap_deg(heading_deg - poses[-1][2])
        shots = max(1, math.ceil(abs(turn_deg) / TURN_DEG_PER_SHOT))
        poses += list(np.linspace(poses[-1], (*xy_m, poses[-1][2] + turn_deg), shots + 1)[1:])
    true_m, true_deg = np.array(poses)[:, :2], np.array(poses)[:, 2] % 360
    error_m = options.gps_error * wander(len(poses), options.correlation, options.rough, rng)
    told_deg = rng.normal(true_deg, options.compass_error) % 360
    return Drive(true_m, true_deg, true_m + error_m, told_deg)


def wander(count: int, correlation_s: float, rough: bool, rng: np.random.Generator) -> np.ndarray:
    """East and north `[count, 2]`, of deviation 1, with a correlation of 1/e after that time."""
    lead = round(5 * correlation_s)
    noise = rng.normal(size=(count + 2 * lead, 2))
    if rough:
        error = lfilter([1], [1, -math.exp(-1 / correlation_s)], noise, axis=0)
    else:
        error = gaussian_filter1d(noise, correlation_s / 2, axis=0)
    return error[lead:-lead] / np.sqrt(np.mean(error[lead:-lead] ** 2))


def camera(options: argparse.Namespace) -> Callable[[np.ndarray, float], np.ndarray]:
    """Gives the RGB picture at a position and a heading."""
    town, river = generate_town(options.nodes, options.seed)
    renderer = street_renderer(invent_scene(town, options.seed, river), town.xy_m, options.day)
    if options.field_of_view == 360:
        return lambda xy_m, heading_deg: renderer.panorama(xy_m, heading_deg, 512, 256)
    lens = Lens.ideal(*options.size, options.field_of_view)
    around_px = math.ceil(math.tau * lens.matrix[0])
    x, y = (angle_rad * around_px / math.tau for angle_rad in rays(lens))
    columns, rows = (2 * math.ceil(px.max()) + 2 for px in (x, y))
    maps = (x + (columns - 1) / 2).astype(np.float32), (y + (rows - 1) / 2).astype(np.float32)
    return lambda xy_m, heading_deg: cv2.remap(
        renderer.panorama(xy_m, heading_deg, around_px, rows, columns), *maps, cv2.INTER_LINEAR
    )


def record(out: Path, options: argparse.Namespace) -> None:
    town, _ = generate_town(options.nodes, options.seed)
    driven, picture = drive(town, options), camera(options)
    names = [f"{shot:06}.jpg" for shot in range(len(driven.true_m))]
    out.mkdir(parents=True)
    for name, xy_m, heading_deg in zip(names, driven.true_m, driven.true_deg, strict=True):
        cv2.imwrite(str(out / name), picture(xy_m, heading_deg)[..., ::-1])
    for table, xy_m, headings_deg in (
        (out / "poses.csv", driven.told_m, driven.told_deg),
        (out.with_name(f"{out.name}.truth.csv"), driven.true_m, driven.true_deg),
    ):
        rows = zip(names, *town.frame.to_lat_lng(xy_m), headings_deg, strict=True)
        lines = ["{},{:.8f},{:.8f},{:.2f}\n".format(*row) for row in rows]
        table.write_text("".join(["file,lat,lng,heading_deg\n", *lines]))


def loops(graph: StreetGraph) -> int:
    return len(graph.edges) - len(graph) + int(graph.piece.max()) + 1


def measure(out: Path, options: argparse.Namespace) -> None:
    town, _ = generate_town(options.nodes, options.seed)
    folders, true_m = [out / f"day{day}" for day in options.days], {}
    for day, folder in zip(options.days, folders, strict=True):
        if not folder.exists():
            record(folder, argparse.Namespace(**vars(options) | {"day": day}))
        prefix = f"{folder.name}/" if len(folders) > 1 else ""
        for row in csv.DictReader(Path(f"{folder}.truth.csv").read_text().splitlines()):
            true_m[prefix + row["file"]] = town.frame.to_xy_m(float(row["lat"]), float(row["lng"]))
    start_s = time.perf_counter()
    city = import_city(folders, out / "city", field_of_view=options.field_of_view)
    seconds, graph = time.perf_counter() - start_s, city.graph
    placed_m = town.frame.to_xy_m(graph.lat_deg, graph.lng_deg)
    off_m = np.linalg.norm(placed_m - [true_m[name] for name in graph.ids], axis=1)
    visits = [len(graph), *(len(open_city(folder).graph) for folder in city.visit_folders)]
    print(
        f"seed {options.seed}: {loops(graph)} loops of {loops(town)},"
        f" {graph.piece.max() + 1} piece, nodes by visit {visits},"
        f" median {np.median(off_m):.1f} m from the truth, {seconds:.0f} s"
    )


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("command", choices=["record", "measure"])
    add("out", type=Path)
    add("--nodes", type=int, default=1000)
    add("--seed", type=int, default=0)
    add("--day", type=int, default=1, help="also decides the tour and the errors")
    add("--days", type=int, nargs="+", default=(1, 2), help="for measure")
    add("--field-of-view", type=float, default=80.0, help="360 for a spherical camera")
    add("--size", type=int, nargs=2, default=(160, 120), metavar=("WIDTH", "HEIGHT"))
    add("--step", type=float, default=5.0, help="metres between shots, which are a second apart")
    add("--both-ways", action="store_true", help="drive every street in both directions")
    add("--gps-error", type=float, default=10.0, help="metres of deviation, east and north each")
    add("--correlation", type=float, default=60.0, help="seconds over which the error changes")
    add("--rough", action="store_true", help="a Gauss-Markov error, which also jumps about")
    add("--compass-error", type=float, default=2.0, help="degrees of deviation")
    return parser


if __name__ == "__main__":
    options = parser().parse_args()
    {"record": record, "measure": measure}[options.command](options.out, options)
