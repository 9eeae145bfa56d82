"""The graphs in which a trained agent drives, for the launch files and the command line."""

import os
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ImageOps
from pydantic import Field

from citynav.agents.devices import DeviceName, pick_device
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
from citynav.ros.bringup.programs import NodeSpec, Program, check_bag, check_namespace, check_remap
from citynav.ros.bringup.training import Display, screens, visualizer, world_rules
from citynav.ros.dds import robot_environment
from citynav.ros.interfaces import parameters
from citynav.ros.interfaces.base_parameters import WatchdogParameters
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


class DrivingOptions(Settings):
    run: Path
    """A trained run's folder."""
    city: Path | None = None
    """The city, if it has moved or the run knows several."""
    stops: Stops = ()
    """Goals to visit in turn: a CSV file of latitudes and longitudes."""
    goal: str = ""
    """Or the name of a place to go to."""
    set: tuple[str, ...] = ()
    """Parameters to change, as NODE.NAME=VALUE with spaces between them."""
    remap: tuple[str, ...] = ()
    """Topics to rename, as FROM:=TO with spaces between them."""
    record: Path | None = None
    """A new MCAP bag to write."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Of the start, the random goals and the sampled actions."""
    device: DeviceName = "auto"
    """Of the policy: auto, cpu or cuda."""
    trust: tuple[str, ...] = ()
    """The classes of your own that the run names and that may be imported, as MODULE:CLASS."""


class DriveOptions(DrivingOptions):
    pace: float = Field(default=5.0, ge=0.01, le=1000)
    """Steps a second."""
    namespace: str | None = None
    """Of the nodes; by default one of their own."""


class RobotOptions(DrivingOptions):
    simulate: bool = False
    """Start a simulated robot too."""
    speedup: float = Field(default=1.0, ge=0.5, le=1e4)
    """How much faster than real time the simulated robot may run."""
    day: int | None = Field(default=None, ge=0)
    """On which the simulated robot sees a rendered city."""
    visit: Path | None = None
    """Other pictures of the same streets, for the simulated robot to see."""
    goal_photo: Path | None = None
    """A photograph of the place to go to."""
    nav2: bool = False
    """Take names and a frame that Nav2 does not use, and send cmd_vel_nav only on a trip."""
    dry_run: bool = False
    """Start no driver: the agent acts on the camera's frames, and nothing moves."""
    use_sim_time: bool = False
    """Take the time from /clock, as for a bag or another simulator."""
    accept_hosts: bool = False
    """Also hear other hosts, any of which can then send goals."""
    namespace: str | None = None
    """Of the nodes; by default the root, or /sim for a simulated robot."""


def drive_graph(options: DriveOptions, display: Display) -> list[Program]:
    """One agent in the world that it trained in, going to random goals unless it has orders."""
    run = open_run(options.run)
    nodes: dict[str, Any]
    world: dict[str, Any] = {"seed": options.seed, "step_s": 1 / options.pace}
    if board := run.weights.board:
        if options.stops or options.goal or options.city:
            raise CitynavError(f"{run.folder} learned GridWorld, which has no city and no stops")
        world |= {"board": board, "episode_steps": run.config.world.episode_steps}
        nodes = {"gridworld": validate(parameters.GridWorldParameters, world)}
        nodes["policy"] = _policy(options, -1)
    else:
        agent = _agent(run, options)
        world |= world_rules(agent.task)
        world |= {"city": _folder(agent), "episode_steps": _FOREVER_STEPS}
        world |= {"view": run.config.view}
        nodes = {"streetlearn": validate(parameters.StreetLearnParameters, world)}
        errands = {"errands": "wander" if _takes_orders(agent) else "off"}
        nodes["courier"] = validate(parameters.CourierParameters, _orders(agent, options) | errands)
        nodes["policy"] = _policy(options, agent.pathway)
    namespace = check_namespace(options.namespace or f"/citynav/drive_{os.getpid()}")
    specs = [NodeSpec(name, namespace, given) for name, given in nodes.items()]
    return completed(specs, options, display)


def robot_graph(options: RobotOptions, display: Display) -> list[Program]:
    """A localiser, a courier and the agent between a robot's sensors and its wheels."""
    run = open_run(options.run)
    if run.weights.board:
        raise CitynavError(f"{run.folder} learned GridWorld, and a robot needs a city")
    agent = _agent(run, options)
    if not _takes_orders(agent):
        raise CitynavError(f"{run.folder} learned {agent.task.kind}, and a robot needs a courier")
    environment = robot_environment(options.accept_hosts)
    # A simulated robot's commands must not reach a real one in the same domain.
    namespace = check_namespace(options.namespace or ("/sim" if options.simulate else "/"))
    nodes = _robot_parameters(run, agent, options, namespace)
    namespace, remaps = nav2_names(namespace) if options.nav2 else (namespace, ())
    remaps += ("/tf:=tf", "/tf_static:=tf_static") * options.simulate
    is_simulated = options.simulate or options.use_sim_time
    specs = [
        NodeSpec(
            name,
            namespace,
            given,
            environment=environment,
            restartable=name != "robot_sim",
            remaps=remaps,
            use_sim_time=is_simulated and name in _ON_THE_ROBOTS_CLOCK,
        )
        for name, given in nodes.items()
    ]
    programs = completed(specs, options, display)
    members = [each for each in programs if isinstance(each, NodeSpec) and each.name in _NAVIGATOR]
    courier = members[0].parameters
    assert isinstance(courier, parameters.RobotCourierParameters)
    courier.check_radius(is_taught=courier.taught_paths and agent.city.has_paths)
    navigator = replace(members[0], name="navigator", members=tuple(members))
    return [navigator, *(each for each in programs if each not in members)]


def _agent(run: Run, options: DrivingOptions) -> TrainedAgent:
    agent = one_trained_agent(run, pick_device(options.device), options.city)
    if _stops(options) and not _takes_orders(agent):
        raise CitynavError(f"{run.folder} learned {agent.task.kind}, which takes no goals from you")
    for stop in _stops(options):
        Streets(agent.city).node_at(*Order.to(stop, agent.city.path).place)
    return agent


def _stops(options: DrivingOptions) -> Stops:
    if options.stops and options.goal:
        raise CitynavError("give either goal or stops")
    return (options.goal,) if options.goal else options.stops


def _takes_orders(agent: TrainedAgent) -> bool:
    kind = task_class(agent.task)
    return issubclass(kind, CourierTask) and not kind.ends_episodes


def _folder(agent: TrainedAgent) -> str:
    return str(agent.city.path.resolve())


def _orders(agent: TrainedAgent, options: DrivingOptions) -> dict[str, Any]:
    """A courier's parameters."""
    return dict(agent.task) | {
        "city": _folder(agent),
        "seed": options.seed,
        "stops": _stops(options),
    }


def _policy(options: DrivingOptions, pathway: int) -> Any:
    return parameters.PolicyParameters(
        run=str(options.run.resolve()), pathway=pathway, device=options.device, seed=options.seed
    )


def _robot_parameters(
    run: Run, agent: TrainedAgent, options: RobotOptions, namespace: str
) -> dict[str, Any]:
    """By node."""
    _check_simulation(options)
    # Here, where a progress bar shows if features are computed.
    recogniser, city = recogniser_of(run, agent.city, agent.device), _folder(agent)
    on_map: dict[str, Any] = {"city": city} | ({"frame": _NAV2_FRAME} if options.nav2 else {})
    # The simulator's warped panoramas are too coarse to be registered with a path's keyframes.
    on_paths = on_map | {"taught_paths": not options.simulate}
    pace = "steady" if agent.is_mapped else "policy" if options.dry_run else "driver"
    wanted: dict[str, tuple[Any, dict[str, Any]]] = {
        "sensors": (parameters.SensorsParameters, on_map | {"pace": pace, "view": run.config.view}),
        "localiser": (
            parameters.LocaliserParameters,
            on_paths | {"run": str(run.folder.resolve()), "device": options.device},
        ),
        "courier": (
            parameters.RobotCourierParameters,
            _robots_orders(run, agent, options, recogniser) | on_paths,
        ),
    }
    if not agent.is_mapped:
        policy = dict(_policy(options, agent.pathway), resync=True)
        wanted["policy"] = parameters.PolicyParameters, policy
    if not options.dry_run:
        driver = {
            "guide": "route" if agent.is_mapped else "policy",
            "silent_when_idle": options.nav2,
            "needs_collision_monitor": options.nav2,
            "nav2_namespace": namespace if options.nav2 else "",
        }
        wanted["driver"] = parameters.DriverParameters, driver
        wanted["watchdog"] = WatchdogParameters, {}
    if has_nav2_actions():
        wanted["nav2_actions"] = parameters.Nav2ActionsParameters, {}
    if options.simulate:
        body: dict[str, Any] = {
            "seed": options.seed,
            "speedup": options.speedup,
            "day": options.day,
        }
        body |= {"visit": str(options.visit.resolve()) if options.visit else ""}
        wanted["robot_sim"] = (
            parameters.RobotSimParameters,
            on_map | body | {"view": run.config.view},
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


def _robots_orders(
    run: Run, agent: TrainedAgent, options: RobotOptions, recogniser: Recogniser
) -> dict[str, Any]:
    known = parameters.RobotCourierParameters.model_fields
    changes = {name: value for name, value in _orders(agent, options).items() if name in known}
    changes |= {"goal_radius_m": None, "dry_run": options.dry_run}
    if options.goal_photo:
        if _stops(options):
            raise CitynavError("give either a photograph of the goal or its position")
        changes["stops"] = [_place_shown(options.goal_photo, recogniser)]
    if not agent.is_mapped:
        changes |= {"max_detour_m": _MAP_FREE_DETOUR_M, "policy_radius_m": agent.task.goal_radius_m}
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


def completed(nodes: list[NodeSpec], options: DrivingOptions, display: Display) -> list[Program]:
    """With the user's changes, a visualizer, a screen and a recorder."""
    remaps = tuple(map(check_remap, options.remap))
    changes = _changes(options, nodes)
    nodes = [node.trusting(trusted()) for node in nodes]
    nodes = [replace(_changed(node, changes), remaps=remaps + node.remaps) for node in nodes]
    shown = _changed(visualizer(nodes), changes)
    extras = screens(shown, display)
    if options.record:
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
