"""What a frame costs the robot's localiser on one core, in a map of keyframes and in a larger one.

Usage: python benchmarks/recognition.py RUN CITY [--frames N]

The frames are the keyframes of CITY, another recording of the run's streets. The larger map adds
nine copies of the run's, far away and with their numbers shuffled to look like other places.
"""

import argparse
import time

import numpy as np
import safetensors.numpy
import torch

from citynav.city.cameras.patches import rectified
from citynav.city.geodesy import yaw_rad_from_bearing
from citynav.city.store import open_city
from citynav.learning.run import open_run
from citynav.machine import keep_large_blocks
from citynav.perception.database import PlaceDatabase
from citynav.perception.retrieval import cluster
from citynav.robot.odometry import Pose
from citynav.robot.particles import Localiser
from citynav.robot.recognition import recogniser_of

COPIES, APART_M, WARM_UP = 10, 20_000, 3


def enlarged(own: dict[str, np.ndarray]) -> PlaceDatabase:
    rng = np.random.default_rng(0)
    orders = [np.arange(128), *(rng.permutation(128) for _ in range(COPIES - 1))]
    arrays = {name: np.concatenate([own[name]] * COPIES) for name in ("poses", "sequence", "grids")}
    arrays["poses"][:, 0] += APART_M * np.arange(COPIES).repeat(len(own["poses"]))
    for name in ("vectors", "patches"):
        arrays[name] = np.concatenate([own[name][..., order] for order in orders])
    clusters = cluster(arrays["vectors"], np.ones(len(arrays["vectors"]), bool))
    return PlaceDatabase.of_keyframes(
        arrays | dict(zip(("centroids", "start", "rows"), clusters, strict=True))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("city")
    parser.add_argument("--frames", type=int, default=100)
    given = parser.parse_args()
    keep_large_blocks()
    torch.set_num_threads(1)
    [city] = (run := open_run(given.run)).open_cities()
    recogniser = recogniser_of(run, city, torch.device("cpu"))
    larger = enlarged(safetensors.numpy.load_file(run.places_file(city.fingerprint)))
    keyframes = open_city(given.city).keyframes()
    places_m = city.graph.frame.to_xy_m(keyframes.poses.lat_deg, keyframes.poses.lng_deg)
    yaws_rad = yaw_rad_from_bearing(keyframes.poses.bearing_deg)
    for database in (recogniser.database, larger):
        localiser, spent_ms, patches = Localiser(city.graph, database), [], []
        for index in range(min(WARM_UP + given.frames, len(keyframes))):
            photograph, start_s = keyframes[index], time.perf_counter()
            query = recogniser.describe(rectified(photograph))
            localiser.see(query, Pose.at(places_m[index], yaws_rad[index]))
            spent_ms.append(1000 * (time.perf_counter() - start_s))
            patches.append(query.patches[..., 0].size)
        median_ms, high_ms = np.percentile(spent_ms[WARM_UP:], [50, 95])
        print(
            f"{len(database):,} views, frames of {np.median(patches):.0f} patches:"
            f" median {median_ms:.0f} ms, 95th percentile {high_ms:.0f} ms"
        )


if __name__ == "__main__":
    main()
