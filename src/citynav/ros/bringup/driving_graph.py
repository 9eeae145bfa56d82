"""The graphs in which a trained agent drives, for the launch files and the command line."""

import os
from typing import Any

from citynav.agents.devices import pick_device
from citynav.envs.goals import start_nodes
from citynav.envs.tasks import CourierTask, task_class
from citynav.envs.waypoints import Streets
from citynav.errors import CitynavError
from citynav.evaluation.subjects import TrainedAgent, one_trained_agent
from citynav.learning.run import Run, open_run
from citynav.ros.bringup.dds.environment import robot_environment
from citynav.ros.bringup.displays import Display
from citynav.ros.bringup.driving_options import DriveOptions, DrivingOptions, RobotOptions
from citynav.ros.bringup.graph_changes import completed
from citynav.ros.bringup.programs import NodeSpec, Program, check_namespace
from citynav.ros.bringup.robot_nodes import nav2_names, robot_parameters
from citynav.ros.bringup.training_graph import world_rules
from citynav.ros.interfaces import parameters
from citynav.settings import validate

_FOREVER_STEPS = 10**9
_ON_THE_ROBOTS_CLOCK = ("sensors", "driver", "watchdog", "nav2_actions")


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
        world |= {"view": run.config.view}
        nodes = {"streetlearn": validate(parameters.StreetLearnParameters, world)}
        nodes |= _courier_and_policy(agent, options, "wander" if _takes_orders(agent) else "off")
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
    agent_nodes = _courier_and_policy(agent, options, "wait")
    nodes = robot_parameters(run, agent, options, agent_nodes, namespace)
    namespace, remaps = nav2_names(namespace) if options.nav2 else (namespace, ())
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
    return completed(specs, options, display)


def _agent(run: Run, options: DrivingOptions) -> TrainedAgent:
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
    agent: TrainedAgent, options: DrivingOptions, errands: str
) -> dict[str, Any]:
    orders = {
        "city": _folder(agent),
        "seed": options.seed,
        "errands": errands,
        "stops": options.stops,
    }
    courier = validate(parameters.CourierParameters, dict(agent.task) | orders)
    return {"courier": courier, "policy": _policy(options, agent.pathway)}


def _policy(options: DrivingOptions, pathway: int) -> Any:
    return parameters.PolicyParameters(
        run=str(options.run.resolve()), pathway=pathway, device=options.device, seed=options.seed
    )
