"""The graphs in which a trained agent drives, for the launch files and the command line."""

import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ImageOps

from citynav.agents.devices import pick_device
from citynav.city.cameras.pictures import open_picture
from citynav.envs.goals import CodeSettings
from citynav.envs.tasks import CourierTask, task_class
from citynav.envs.waypoints import Order, Stops, Streets
from citynav.errors import CitynavError
from citynav.evaluation.policies import TrainedAgent, one_trained_agent
from citynav.learning.config import assignments_layer
from citynav.learning.run import Run, open_run
from citynav.robot.recognition import ENOUGH_WIDTH_PX, Recogniser, node_shown, recogniser_of
from citynav.robot.simulator import check_pictures
from citynav.ros import has_nav2_actions
from citynav.ros.bringup.displays import screens, visualizer
from citynav.ros.bringup.launching import Display, DriveOptions, DrivingOptions, RobotOptions
from citynav.ros.bringup.programs import NodeSpec, Program, check_bag, check_namespace, check_remap
from citynav.ros.dds import robot_environment
from citynav.ros.interfaces import parameters
from citynav.ros.interfaces.base_parameters import WatchdogParameters
from citynav.ros.interfaces.parameters import PolicyParameters
from citynav.settings import Settings, validate
from citynav.user_classes import trusted

_FOREVER_STEPS = 10**9
_ON_THE_ROBOTS_CLOCK = ("sensors", "courier", "watchdog")
_MAP_FREE_DETOUR_M = 300.0
_NAV2_FRAME = "citynav_map"
_NAV2_TOPICS = "camera/image_raw camera/camera_info gps/fix imu/data odom scan points"
_SHARED_WITH_NAV2 = (*_NAV2_TOPICS.split(), "emergency_stop", "emergency_release")
_NAVIGATOR = ("courier", "driver", "nav2_actions")  # the nodes that share a process
# A parameter that is set on one node, and the others that must then agree with it.
_FOLLOWERS = {
    ("driver", "stamped"): ("watchdog", "robot_sim"),
    ("driver", "base_frame"): ("watchdog", "localiser", "sensors"),
    ("driver", "queue_depth"): ("courier",),
    ("sensors", "max_age_s"): ("driver",),
    ("courier", "frame"): ("localiser", "robot_sim"),
    ("courier", "taught_paths"): ("localiser",),
}


class _Itinerary(Settings):
    stops: Stops


def drive_graph(options: DriveOptions, display: Display) -> list[Program]:
    """One agent in the world that it trained in, going to random goals unless it has orders."""
    run, stops = open_run(options.run), _stops(options)
    nodes: dict[str, Any]
    world: dict[str, Any] = {"seed": options.seed, "step_s": 1 / options.pace}
    if board := run.weights.board:
        if stops or options.city:
            raise CitynavError(f"{run.folder} learned GridWorld, which has no city and no stops")
        world |= {"board": board, "episode_steps": run.config.world.episode_steps}
        nodes = {"gridworld": validate(parameters.GridWorldParameters, world)}
        nodes["policy"] = _policy(options, -1)
    else:
        agent = _agent(run, options, stops)
        city = {"city": str(agent.city.path.resolve())}
        world |= parameters.world_rules(agent.task) | city
        world |= {"episode_steps": _FOREVER_STEPS, "view": run.config.view}
        courier = dict(agent.task) | city | {"seed": options.seed, "stops": stops}
        courier["errands"] = "wander" if _takes_orders(agent) else "off"
        nodes = {
            "streetlearn": validate(parameters.StreetLearnParameters, world),
            "courier": validate(parameters.CourierParameters, courier),
            "policy": _policy(options, agent.pathway),
        }
    namespace = check_namespace(options.namespace or f"/citynav/drive_{os.getpid()}")
    specs = [NodeSpec(name, namespace, params) for name, params in nodes.items()]
    return _completed(specs, options, display)


def robot_graph(options: RobotOptions, display: Display) -> list[Program]:
    """A localiser, a courier and the agent between a robot's sensors and its wheels."""
    run, stops = open_run(options.run), _stops(options)
    if run.weights.board:
        raise CitynavError(f"{run.folder} learned GridWorld, and a robot needs a city")
    agent = _agent(run, options, stops)
    if not _takes_orders(agent):
        raise CitynavError(f"{run.folder} learned {agent.task.kind}, and a robot needs a courier")
    for name in ("speedup", "day", "visit"):
        is_set = getattr(options, name) != RobotOptions.model_fields[name].default
        if is_set and not options.simulate:
            raise CitynavError(f"{name} is for a simulated robot")
    environment = robot_environment(options.accept_hosts)
    # A simulated robot's commands must not reach a real one in the same domain.
    namespace = check_namespace(options.namespace or ("/sim" if options.simulate else "/"))
    nodes = _robot_parameters(run, agent, options, stops, namespace)
    namespace, remaps = _nav2_names(namespace) if options.nav2 else (namespace, ())
    remaps += ("/tf:=tf", "/tf_static:=tf_static") * options.simulate
    is_simulated = options.simulate or options.use_sim_time
    specs = [
        NodeSpec(
            name,
            namespace,
            params,
            environment=environment,
            restartable=name != "robot_sim",
            remaps=remaps,
            use_sim_time=is_simulated and name in _ON_THE_ROBOTS_CLOCK,
        )
        for name, params in nodes.items()
    ]
    programs = _completed(specs, options, display)
    members = [each for each in programs if isinstance(each, NodeSpec) and each.name in _NAVIGATOR]
    courier = members[0].parameters
    assert isinstance(courier, parameters.RobotCourierParameters)
    courier.check_radius(is_taught=courier.taught_paths and agent.city.has_paths)
    navigator = replace(members[0], name="navigator", members=tuple(members))
    return [navigator, *(each for each in programs if each not in members)]


def _stops(options: DrivingOptions) -> Stops:
    stops = validate(_Itinerary, {"stops": options.stops}).stops
    if stops and options.goal:
        raise CitynavError("give either goal or stops")
    return (options.goal,) if options.goal else stops


def _agent(run: Run, options: DrivingOptions, stops: Stops) -> TrainedAgent:
    """The run's agent, once it is known that it can go to the stops."""
    agent = one_trained_agent(run, pick_device(options.device), options.city)
    if stops and not _takes_orders(agent):
        raise CitynavError(f"{run.folder} learned {agent.task.kind}, which takes no goals from you")
    for stop in stops:
        Streets(agent.city).node_at(*Order.to(stop, agent.city.path).place)
    return agent


def _takes_orders(agent: TrainedAgent) -> bool:
    kind = task_class(agent.task)
    return issubclass(kind, CourierTask) and not kind.ends_episodes


def _policy(options: DrivingOptions, pathway: int, resync: bool = False) -> PolicyParameters:
    run, device, seed = str(options.run.resolve()), options.device, options.seed
    return PolicyParameters(run=run, pathway=pathway, device=device, seed=seed, resync=resync)


def _robot_parameters(
    run: Run, agent: TrainedAgent, options: RobotOptions, stops: Stops, namespace: str
) -> dict[str, Any]:
    """Each node's parameters, by its name."""
    # Made here, where a progress bar shows if features must be computed.
    recogniser = recogniser_of(run, agent.city, agent.device)
    if options.goal_photo:
        if stops:
            raise CitynavError("give either a photograph of the goal or its position")
        stops = (_place_shown(options.goal_photo, recogniser),)
    on_map: dict[str, Any] = {"city": str(agent.city.path.resolve())}
    if options.nav2:
        on_map["frame"] = _NAV2_FRAME
    camera = on_map | {"view": run.config.view}
    # The simulator's warped panoramas are too coarse to be registered with a path's keyframes.
    on_paths = on_map | {"taught_paths": not options.simulate}

    pace = "steady" if agent.is_mapped else "policy" if options.dry_run else "driver"
    localiser = on_paths | {"run": str(run.folder.resolve()), "device": options.device}
    known = parameters.RobotCourierParameters.model_fields
    courier = {name: value for name, value in agent.task if name in known} | on_paths
    courier.update(seed=options.seed, stops=stops, goal_radius_m=None, dry_run=options.dry_run)
    if not agent.is_mapped:
        courier.update(max_detour_m=_MAP_FREE_DETOUR_M, policy_radius_m=agent.task.goal_radius_m)
    if agent.city.seen is not None:
        courier["visits"] = [str(v.source.path.resolve()) for v in run.open_visits(agent.city)]
    nodes: dict[str, Any] = {
        "sensors": validate(parameters.SensorsParameters, camera | {"pace": pace}),
        "localiser": validate(parameters.LocaliserParameters, localiser),
        "courier": validate(parameters.RobotCourierParameters, courier),
    }
    if not agent.is_mapped:
        nodes["policy"] = _policy(options, agent.pathway, resync=True)
    if not options.dry_run:
        nodes["driver"] = parameters.DriverParameters(
            guide="route" if agent.is_mapped else "policy",
            silent_when_idle=options.nav2,
            needs_collision_monitor=options.nav2,
            nav2_namespace=namespace if options.nav2 else "",
        )
        nodes["watchdog"] = WatchdogParameters()
    if has_nav2_actions():
        nodes["nav2_actions"] = parameters.Nav2ActionsParameters()
    if options.simulate:
        base = camera | options.model_dump(include={"seed", "speedup", "day"})
        base["visit"] = str(options.visit.resolve()) if options.visit else ""
        nodes["robot_sim"] = validate(parameters.RobotSimParameters, base)
        check_pictures(agent.city, nodes["robot_sim"])
    return nodes


def _nav2_names(namespace: str) -> tuple[str, tuple[str, ...]]:
    """A namespace under the robot's, and the remaps by which its nodes reach the robot's topics."""
    robot = PurePosixPath(namespace)
    names = {name: robot / name for name in _SHARED_WITH_NAV2} | {"cmd_vel": robot / "cmd_vel_nav"}
    return str(robot / "citynav"), tuple(f"{name}:={to}" for name, to in names.items())


def _place_shown(path: Path, recogniser: Recogniser) -> tuple[float, float]:
    """The latitude and longitude of the place in a photograph."""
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


def _completed(nodes: list[NodeSpec], options: DrivingOptions, display: Display) -> list[Program]:
    """Applies the user's parameters and remaps, and adds a visualizer, screen and recorder."""
    remaps = tuple(map(check_remap, options.remap))
    changes = _changes(options, nodes)
    nodes = [node.trusting(trusted()) for node in nodes]
    nodes = [replace(_changed(node, changes), remaps=remaps + node.remaps) for node in nodes]
    shown = _changed(visualizer(nodes), changes)
    extras = screens(shown, display)
    if options.record:
        if not find_spec("rosbags"):
            raise CitynavError("--record needs the package rosbags, which is not installed")
        out = str(check_bag(options.record).resolve())
        recorder = nodes[0].beside("recorder", parameters.RecorderParameters(out=out))
        extras.append(replace(recorder, restartable=False))
    extras = [_changed(each, changes) if isinstance(each, NodeSpec) else each for each in extras]
    programs = [*nodes, shown, *extras]
    if unknown := changes.keys() - {program.label for program in programs}:
        names = ", ".join(each.label for each in programs if isinstance(each, NodeSpec))
        raise CitynavError(f"--set {min(unknown)}: no such node; the nodes are {names}")
    return programs


def _changes(options: DrivingOptions, nodes: list[NodeSpec]) -> dict[str, Any]:
    """The parameters to change, by node."""
    changes = assignments_layer(options.set)
    for name, change in changes.items():
        if not isinstance(change, dict):
            raise CitynavError(f"--set {name}: expected {name}.NAME=VALUE")
    if learned := changes.get("courier", {}).keys() & CodeSettings.model_fields.keys():
        raise CitynavError(f"--set courier.{min(learned)}: the agent knows only its own goal code")
    for (leader, name), followers in _FOLLOWERS.items():
        if (value := changes.get(leader, {}).get(name, "auto")) != "auto":
            for follower in {node.name for node in nodes}.intersection(followers):
                changes.setdefault(follower, {}).setdefault(name, value)
    return changes


def _changed(node: NodeSpec, changes: dict[str, Any]) -> NodeSpec:
    change = changes.get(node.name, {})
    try:
        return replace(
            node, parameters=validate(type(node.parameters), dict(node.parameters) | change)
        )
    except CitynavError as error:
        raise CitynavError(f"--set {node.name}: {error}") from error
