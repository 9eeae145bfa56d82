"""Which nodes a robot needs for a run, and their parameters."""

from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ImageOps

from citynav.city.cameras.pictures import open_picture
from citynav.errors import CitynavError
from citynav.evaluation.subjects import TrainedAgent
from citynav.learning.run import Run
from citynav.robot.body import check_pictures
from citynav.robot.photo_goals import ENOUGH_WIDTH_PX, node_shown
from citynav.robot.recognition import Recogniser, recogniser_of
from citynav.ros import has_nav2_actions
from citynav.ros.bringup.driving_options import RobotOptions
from citynav.ros.interfaces import parameters
from citynav.settings import validate

_MAP_FREE_DETOUR_M = 300.0
_NAV2_FRAME = "citynav_map"
_SHARED_WITH_NAV2 = (
    "camera/image_raw",
    "camera/camera_info",
    "gps/fix",
    "imu/data",
    "odom",
    "emergency_stop",
    "emergency_release",
)


def robot_parameters(
    run: Run,
    agent: TrainedAgent,
    options: RobotOptions,
    agent_nodes: dict[str, Any],
    namespace: str,
) -> dict[str, Any]:
    """By node. `agent_nodes` has those of the courier and the policy as a simulator needs them."""
    _check_simulation(options)
    # Here, where a progress bar shows if features are computed.
    recogniser = recogniser_of(run, agent.city, agent.device)
    city = str(agent.city.path.resolve())
    frame = {"frame": _NAV2_FRAME} if options.nav2 else {}
    pace = "steady" if agent.is_mapped else "policy" if options.dry_run else "driver"
    wanted: dict[str, tuple[Any, dict[str, Any]]] = {
        "sensors": (
            parameters.SensorsParameters,
            {"city": city, "pace": pace, "view": run.config.view, **frame},
        ),
        "localiser": (
            parameters.LocaliserParameters,
            {"run": str(run.folder.resolve()), "city": city, "device": options.device, **frame},
        ),
        "courier": (
            parameters.RobotCourierParameters,
            dict(agent_nodes["courier"])
            | _courier_changes(run, agent, options, recogniser)
            | frame,
        ),
    }
    if not agent.is_mapped:
        wanted["policy"] = parameters.PolicyParameters, dict(agent_nodes["policy"], resync=True)
    if not options.dry_run:
        driver = {
            "guide": "route" if agent.is_mapped else "policy",
            "silent_when_idle": options.nav2,
            "needs_collision_monitor": options.nav2,
            "nav2_namespace": namespace if options.nav2 else "",
        }
        wanted["driver"] = parameters.DriverParameters, driver
        wanted["watchdog"] = parameters.WatchdogParameters, {}
    if has_nav2_actions():
        wanted["nav2_actions"] = parameters.Nav2ActionsParameters, {"city": city, **frame}
    if options.simulate:
        body = {"city": city, "seed": options.seed, "speedup": options.speedup, "day": options.day}
        body |= {"visit": str(options.visit.resolve()) if options.visit else ""}
        wanted["robot_sim"] = (
            parameters.RobotSimParameters,
            body | frame | {"view": run.config.view},
        )
    nodes = {name: validate(*each) for name, each in wanted.items()}
    if options.simulate:
        check_pictures(agent.city, nodes["robot_sim"])
    return nodes


def nav2_names(namespace: str) -> tuple[str, tuple[str, ...]]:
    """A namespace under the robot's, and the remaps by which its nodes reach the robot's topics."""
    robot = PurePosixPath(namespace)
    names = {name: robot / name for name in _SHARED_WITH_NAV2} | {"cmd_vel": robot / "cmd_vel_nav"}
    return str(robot / "citynav"), tuple(f"{name}:={to}" for name, to in names.items())


def _check_simulation(options: RobotOptions) -> None:
    given = {
        "speedup": options.speedup != 1,
        "day": options.day is not None,
        "visit": options.visit,
    }
    for name, is_given in given.items():
        if is_given and not options.simulate:
            raise CitynavError(f"{name} is for a simulated robot")


def _courier_changes(
    run: Run, agent: TrainedAgent, options: RobotOptions, recogniser: Recogniser
) -> dict[str, Any]:
    changes: dict[str, Any] = {"resync": True, "follows_route": agent.is_mapped}
    if options.goal_photo:
        if options.stops:
            raise CitynavError("give either a photograph of the goal or its position")
        changes["stops"] = [_place_shown(options.goal_photo, recogniser)]
    if agent.is_mapped:
        changes["goal_radius_m"] = min(agent.task.goal_radius_m, parameters.ROBOT_RADIUS_M)
    else:
        changes["max_detour_m"] = _MAP_FREE_DETOUR_M
    if agent.city.seen is not None:
        changes["visits"] = [str(v.source.path.resolve()) for v in run.open_visits(agent.city)]
    return changes


def _place_shown(path: Path, recogniser: Recogniser) -> tuple[float, float]:
    graph = recogniser.city.graph
    if not path.is_file():
        raise CitynavError(f"{path}: no such file")
    try:
        with open_picture(path) as picture:
            upright = ImageOps.exif_transpose(picture).convert("RGB")
        upright.thumbnail((2 * ENOUGH_WIDTH_PX,) * 2)
        node = node_shown(np.asarray(upright), recogniser)
    except CitynavError as error:
        raise CitynavError(f"{path}: {error}") from error
    return float(graph.lat_deg[node]), float(graph.lng_deg[node])
