"""Examining a run in one of its cities."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from citynav.city.regions import middle_node
from citynav.city.visits import Visit
from citynav.envs.goals import NO_GOAL, SQUARE_DEG, held_out_nodes, landmarks_xy_m, squares
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.simulation import Simulation
from citynav.envs.world import WorldSettings
from citynav.evaluation.episodes import EPISODE_STEPS, Episodes, play
from citynav.evaluation.metrics import Measures, measure
from citynav.evaluation.probes import probe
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
from citynav.evaluation.report.unseen import picture_rows, report_sets
from citynav.evaluation.scorecard import Scorecard, score_pictures, scored_nodes
from citynav.evaluation.subjects import TrainedAgent
from citynav.learning.run import Run

_ANIMATED_STEPS = 150
_TRIPS_AN_EPISODE = 8


def examine_city(
    run: Run,
    agent: TrainedAgent,
    visits: Sequence[Visit],
    options: ReportOptions,
    baselines: Baselines,
    announce: Announce,
) -> Findings:
    graph, task = agent.city.graph, agent.task
    found, scorecard = _scores(run, agent, visits, options, baselines, announce)
    driven = scorecard.headline_sets[0]
    has_goals = (driven.played.goal_node != NO_GOAL).all()
    announce(Stage.MAPS)
    streets = figures.Streets(graph.xy_m, graph.edges, "m", task.goal_radius_m)
    shown = f" on unseen pictures ({driven.pictures.name})"
    trips = _to_the_middle(agent, min(TRIPS, _TRIPS_AN_EPISODE * options.episodes), options.seed)
    found.pictures += common_pictures(found, streets, _routes(driven.played), trips, shown)
    if options.animation:
        announce(Stage.ANIMATION)
        animation = scorecard.animate(agent.city, task.goal_radius_m, _ANIMATED_STEPS, "WEBP")
        found.pictures.append(Picture("Animation", f"The agent at work{shown}.", animation))
    if task.held_out != "none":
        announce(Stage.HELD_OUT)
        for goals in ("training", "held_out"):
            name = f"agent, training pictures, {goals.replace('_', '-')} goals"
            found.scores[name] = _measures(agent.with_goals(goals), options, baselines)
        found.pictures.append(_held_out_picture(agent, streets))
    if options.probes and has_goals and not agent.is_mapped:
        announce(Stage.PROBES)
        probed = probe(agent, options.seed)
        found.probes = probed.errors
        caption = (
            "Where decoders of the goal LSTM put the agent and its goals, in a new episode"
            " on the training pictures."
        )
        found.pictures.append(Picture.of("Probes", caption, figures.decoded(streets, probed)))
    return found


def _scores(
    run: Run,
    agent: TrainedAgent,
    visits: Sequence[Visit],
    options: ReportOptions,
    baselines: Baselines,
    announce: Announce,
) -> tuple[Findings, Scorecard]:
    """The findings without their pictures, and the episodes behind them."""
    city, task = agent.city, agent.task
    sets = report_sets(visits, options.changes, agent.seen)
    within = scored_nodes(city, task, sets)
    announce(Stage.BASELINES)
    oracle, measured = baselines.oracle(city, task, within), baselines.in_city(city, task, within)
    scorecard = score_pictures(
        city,
        task,
        agent.policy(),
        sets,
        options.episodes,
        options.seed,
        best=oracle,
        announce=partial(announce, Stage.SCORES),
    )
    scores = {
        "agent, unseen pictures": scorecard.headline,
        "agent, training pictures": scorecard.training.measures,
    }
    world = agent.pathway - len(run.city_records) + run.config.worlds
    sources = [city, *(visit.source for visit in visits)]
    found = Findings(
        run,
        city.path.name,
        city.fingerprint,
        None if agent.is_mapped else learning_curve(run, world),
        measured,
        {name: measures["goal_reward"] or 0.0 for name, measures in measured.items()},
        scores | measured,
        rendered=any(each.imagery == "rendered" for each in sources),
        credit=" ".join(dict.fromkeys(each.credit for each in sources if each.credit)),
        mapped=agent.is_mapped,
        picture_rows=picture_rows(city, task, scorecard, options.seed),
        coverage=scorecard.coverage,
    )
    return found, scorecard


def _measures(agent: TrainedAgent, options: ReportOptions, baselines: Baselines) -> Measures:
    city, task = agent.city, agent.task
    played = play(city, task, agent.policy(), options.episodes, options.seed)
    return measure(city.graph, task, played, baselines.oracle(city, task))


def _routes(played: Episodes) -> list[tuple[np.ndarray, int]]:
    ends = pairwise([0, *np.flatnonzero(played.goal_reward[:, 0]), EPISODE_STEPS])
    return [(played.node[a : b + 1, 0], played.goal_node[a, 0]) for a, b in ends][:ROUTES]


def _to_the_middle(agent: TrainedAgent, count: int, seed: int) -> list[Trip]:
    city, task, graph = agent.city, agent.task, agent.city.graph
    goal = middle_node(graph)
    world = WorldSettings(agents=count, episode_steps=EPISODE_STEPS)
    world_seed = stream_seed(seed, Stream.EVALUATION)
    now = Simulation(city, world, task, world_seed, only_goal=goal)
    trips = first_trips(now, lambda watch: agent.policy(watch=watch), seed)
    real = (graph.piece == graph.piece[goal]) & (
        graph.distances_m(graph.xy_m[goal]) > task.goal_radius_m
    )
    return [trip for trip in trips if real[trip.node[0]] and trip.goal_node == goal]


def _held_out_picture(agent: TrainedAgent, streets: figures.Streets) -> Picture:
    graph, task = agent.city.graph, agent.task
    nodes = held_out_nodes(graph, task.held_out)
    south_west = np.unique(squares(graph, task.held_out)[nodes], axis=0)
    corners_deg = np.stack([south_west, south_west + 1], axis=1) * SQUARE_DEG[task.held_out]
    corners_m = graph.frame.to_xy_m(corners_deg[..., 0], corners_deg[..., 1])
    marks = landmarks_xy_m(agent.city, task) if task.goal_code == "landmarks" else np.zeros((0, 2))
    caption = f"The {task.held_out} grid holds out {nodes.mean():.0%} of the nodes."
    return Picture.of(
        "Held-out squares", caption, figures.held_out(streets, corners_m, nodes, marks)
    )
