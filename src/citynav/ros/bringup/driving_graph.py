"""The graphs in which a trained agent drives, for the launch files and the command line."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from citynav.agents.devices import DeviceName, pick_device
from citynav.envs.roaming import STEP_M
from citynav.envs.tasks.courier import CourierTask
from citynav.envs.tasks.goal_codes import CodeSettings
from citynav.envs.tasks.goals import start_nodes
from citynav.envs.tasks.runner import task_class
from citynav.envs.tasks.waypoints import Stops, Streets
from citynav.errors import CitynavError
from citynav.evaluation.subjects import TrainedAgent, one_trained_agent
from citynav.learning.runs.config import assignments_layer
from citynav.learning.runs.folder import Run, open_run
from citynav.ros.bringup.dds.environment import robot_environment
from citynav.ros.bringup.displays import Display, screens, visualizer
from citynav.ros.bringup.programs import NodeSpec, Program, check_bag, check_namespace
from citynav.ros.bringup.training_graph import world_rules
from citynav.ros.interfaces import parameters
from citynav.settings import Settings, validate
from citynav.user_classes import trusted

_FOREVER_STEPS = 10**9
_TOPIC = r"/?[A-Za-z][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*"


class _DrivingOptions(Settings):
    run: Path
    """A trained run's folder."""
    city: Path | None = None
    """The city, if it has moved or the run knows several."""
    stops: Stops = ()
    """Goals to visit in turn: a CSV file of latitudes and longitudes."""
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


class DriveOptions(_DrivingOptions):
    pace: float = Field(default=5.0, ge=0.01, le=1000)
    """Steps a second."""
    namespace: str | None = None
    """Of the nodes; by default one of their own."""


class RobotOptions(_DrivingOptions):
    simulate: bool = False
    """Start a simulated robot too."""
    speedup: float = Field(default=1.0, ge=0.5, le=1e4)
    """How much faster than real time the simulated robot may run."""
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
        if options.stops or options.city:
            raise CitynavError(f"{run.folder} learned GridWorld, which has no city and no stops")
        world |= {"board": board, "episode_steps": run.config.world.episode_steps}
        nodes = {"gridworld": validate(parameters.GridWorldParameters, world)}
        nodes["policy"] = _policy(options, -1)
    else:
        agent = _agent(run, options)
        world |= world_rules(agent.task)
        world |= {"city": _folder(agent), "episode_steps": _FOREVER_STEPS}
        world |= {"roaming": run.config.roaming, "view": run.config.view}
        nodes = {"streetlearn": validate(parameters.StreetLearnParameters, world)}
        nodes |= _courier_and_policy(agent, options, "wander" if _takes_orders(agent) else "off")
    namespace = check_namespace(options.namespace or f"/citynav/drive_{os.getpid()}")
    specs = [NodeSpec(name, namespace, given) for name, given in nodes.items()]
    return _completed(specs, options, display)


def robot_graph(options: RobotOptions, display: Display) -> list[Program]:
    """The courier and the policy between a robot's sensors and its wheels."""
    run = open_run(options.run)
    if run.weights.board:
        raise CitynavError(f"{run.folder} learned GridWorld, and a robot needs a city")
    if options.speedup != 1 and not options.simulate:
        raise CitynavError("speedup is for a simulated robot")
    agent, roaming = _agent(run, options), run.config.roaming
    if not _takes_orders(agent):
        raise CitynavError(f"{run.folder} learned {agent.task.kind}, and a robot needs a courier")
    pace: Any = "policy" if options.dry_run else "driver"
    nodes: dict[str, Any] = {
        "sensors": parameters.SensorsParameters(
            city=_folder(agent), pace=pace, view=run.config.view
        )
    }
    nodes |= _courier_and_policy(agent, options, "wait")
    if not options.dry_run:
        nodes["driver"] = parameters.DriverParameters(step_m=roaming.step_m if roaming else STEP_M)
    if options.simulate:
        if agent.city.imagery != "rendered":
            raise CitynavError(
                f"{agent.city.path} is photographed: simulation needs a rendered city"
            )
        nodes["robot_sim"] = parameters.RobotSimParameters(
            city=_folder(agent), seed=options.seed, speedup=options.speedup
        )
    # A simulated robot's commands must not reach a real one in the same domain.
    namespace = check_namespace(options.namespace or ("/sim" if options.simulate else "/"))
    is_simulated = options.simulate or options.use_sim_time
    environment = robot_environment(options.accept_hosts)
    specs = [
        NodeSpec(
            name,
            namespace,
            given,
            environment=environment,
            use_sim_time=is_simulated and name in ("sensors", "driver"),
        )
        for name, given in nodes.items()
    ]
    programs = _completed(specs, options, display)
    if not roaming:
        logging.getLogger(__name__).warning(
            "%s has seen its city only from the nodes and in one light: train with --config robot",
            run.folder,
        )
    return programs


def _agent(run: Run, options: _DrivingOptions) -> TrainedAgent:
    agent = one_trained_agent(run, pick_device(options.device), options.city)
    if options.stops and not _takes_orders(agent):
        raise CitynavError(f"{run.folder} learned {agent.task.kind}, which takes no goals from you")
    streets = Streets(agent.city, start_nodes(agent.city, agent.task))
    for place in options.stops:
        streets.node_at(*place)
    return agent


def _takes_orders(agent: TrainedAgent) -> bool:
    kind = task_class(agent.task)
    return issubclass(kind, CourierTask) and not kind.ends_episodes


def _folder(agent: TrainedAgent) -> str:
    return str(agent.city.path.resolve())


def _courier_and_policy(
    agent: TrainedAgent, options: _DrivingOptions, errands: str
) -> dict[str, Any]:
    orders = {
        "city": _folder(agent),
        "seed": options.seed,
        "errands": errands,
        "stops": options.stops,
    }
    courier = validate(parameters.CourierParameters, dict(agent.task) | orders)
    return {"courier": courier, "policy": _policy(options, agent.pathway)}


def _policy(options: _DrivingOptions, pathway: int) -> Any:
    return parameters.PolicyParameters(
        run=str(options.run.resolve()), pathway=pathway, device=options.device, seed=options.seed
    )


def _completed(nodes: list[NodeSpec], options: _DrivingOptions, display: Display) -> list[Program]:
    """With the user's changes, a visualizer, a screen and a recorder."""
    for remap in options.remap:
        if not re.fullmatch(f"{_TOPIC}:={_TOPIC}", remap):
            raise CitynavError(f"--remap {remap}: expected FROM:=TO, with two topics' names")
    changes = _changes(options, nodes)
    nodes = [node.trusting(trusted()) for node in nodes]
    nodes = [replace(_changed(node, changes), remaps=options.remap) for node in nodes]
    shown = _changed(visualizer(nodes), changes)
    extras = screens(shown, display)
    if options.record:
        out = str(check_bag(options.record).resolve())
        extras.append(nodes[0].beside("recorder", parameters.RecorderParameters(out=out)))
    extras = [_changed(each, changes) if isinstance(each, NodeSpec) else each for each in extras]
    programs = [*nodes, shown, *extras]
    if unknown := changes.keys() - {program.label for program in programs}:
        names = ", ".join(each.label for each in programs if isinstance(each, NodeSpec))
        raise CitynavError(f"--set {min(unknown)}: no such node; the nodes are {names}")
    return programs


def _changes(options: _DrivingOptions, nodes: list[NodeSpec]) -> dict[str, Any]:
    """The parameters to change, by node."""
    changes = assignments_layer(options.set)
    for name, change in changes.items():
        if not isinstance(change, dict):
            raise CitynavError(f"--set {name}: expected {name}.NAME=VALUE")
    if learned := changes.get("courier", {}).keys() & CodeSettings.model_fields.keys():
        raise CitynavError(f"--set courier.{min(learned)}: the agent knows only its own goal code")
    if "stamped" in changes.get("driver", {}) and any(n.name == "robot_sim" for n in nodes):
        changes.setdefault("robot_sim", {}).setdefault("stamped", changes["driver"]["stamped"])
    return changes


def _changed(node: NodeSpec, changes: dict[str, Any]) -> NodeSpec:
    change = changes.get(node.name, {})
    try:
        return replace(
            node, parameters=validate(type(node.parameters), dict(node.parameters) | change)
        )
    except CitynavError as error:
        raise CitynavError(f"--set {node.name}: {error}") from error
