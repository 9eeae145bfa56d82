"""Examining a run on its GridWorld board."""

import networkx as nx
import numpy as np
import torch

from citynav.envs.grid import Board
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import GridSimulation, cell_xy_m
from citynav.envs.world import WorldSettings
from citynav.evaluation import policies
from citynav.evaluation.drawing.animation import animate_grid
from citynav.evaluation.grid import measure_grid
from citynav.evaluation.report import figures
from citynav.evaluation.report.baselines import Baselines
from citynav.evaluation.report.curves import learning_curve
from citynav.evaluation.report.findings import (
    ROUTES,
    TRIPS,
    Findings,
    Picture,
    ReportOptions,
    common_pictures,
)
from citynav.evaluation.report.stages import Announce, Stage
from citynav.evaluation.report.trips import Trip, first_trips
from citynav.learning.run import Run

GRIDWORLD = "GridWorld"


def examine_grid(
    run: Run,
    board: Board,
    device: torch.device,
    options: ReportOptions,
    baselines: Baselines,
    announce: Announce,
) -> Findings:
    steps, seed = run.config.world.episode_steps, options.seed
    announce(Stage.BASELINES)
    measured = baselines.on_board(board, steps)
    # In training, the look at an episode's last observation counts as a step.
    rewards = {
        name: 1000 * (each["goal_reward"] or 0) / ((each["steps"] or 0) + 1)
        for name, each in measured.items()
    }
    announce(Stage.SCORES)
    policy = policies.trained(run.weights, device)
    scores = {"agent": measure_grid(board, steps, policy, options.episodes, seed)} | measured
    found = Findings(run, GRIDWORLD, GRIDWORLD, learning_curve(run, 0), measured, rewards, scores)
    announce(Stage.MAPS)
    lines = nx.convert_node_labels_to_integers(nx.grid_2d_graph(board.height, board.width)).edges
    streets = figures.Streets(cell_xy_m(board), np.array(lines, int).reshape(-1, 2), "cells", 0.4)
    world_seed = stream_seed(seed, Stream.EVALUATION)

    def trips(on: Board, agents: int) -> list[Trip]:
        now = GridSimulation(on, WorldSettings(agents=agents, episode_steps=steps), world_seed)
        return first_trips(
            now, lambda watch: policies.trained(run.weights, device, watch=watch), seed
        )

    shown = trips(board, ROUTES)
    down, across = divmod(int(shown[0].goal_node), board.width)
    to_one = board.model_copy(update={"goal": (across, down), "goal_method": "right_bottom"})
    routes = [(trip.node, trip.goal_node) for trip in shown]
    found.pictures += common_pictures(found, streets, routes, trips(to_one, TRIPS))
    if options.animation:
        announce(Stage.ANIMATION)
        animation = animate_grid(board, steps, policy, world_seed, file_format="WEBP")
        found.pictures.append(Picture("Animation", "The agent at work.", animation))
    return found
