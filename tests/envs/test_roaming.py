import numpy as np
import shapely

from citynav.city.geodesy import direction
from citynav.city.render.renderer import Renderer
from citynav.city.views.light import Light
from citynav.city.views.projection import Projector
from citynav.envs.planner import Planner, action_regrets
from citynav.envs.roaming import RoamingSettings, Terrain
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings


def roaming(town, seed=0):
    world = WorldSettings(agents=16)
    return Simulation(town, world, TaskSettings(), seed, roaming=RoamingSettings())


def terrain_of(town):
    return Terrain(town, np.arange(len(town.graph)), RoamingSettings())


def test_agents_leave_the_nodes_but_not_the_streets_and_repeat(town):
    streets = shapely.multilinestrings(town.graph.xy_m[town.graph.edges])
    now, twin, aside_m = roaming(town), roaming(town), []
    for actions in np.random.default_rng(0).choice([0, 0, 0, 1, 2, 3, 4], (100, 16)):
        now.step(actions)
        twin.step(actions)
        aside_m.append(shapely.distance(streets, shapely.points(now.poses.xy_m)))
    assert np.median(aside_m) > 2 and np.max(aside_m) < 7.3
    np.testing.assert_array_equal(now.views(), twin.views())


def test_the_teachers_actions_arrive(town):
    now, terrain = roaming(town), terrain_of(town)
    planner, arrivals = Planner(town.graph, TaskSettings(), 16), np.zeros(16)
    for _ in range(200):
        poses, goals = now.poses, now.task_step.goal_node
        ways = terrain.ways(poses.xy_m, poses.bearing_deg)
        regrets = planner.follow(poses.node, poses.bearing_deg, poses.first, goals, ways)
        now.step(action_regrets(regrets).argmin(axis=1))
        arrivals += now.task_step.goal_reward > 0
    assert arrivals.min() >= 2


def test_views_between_nodes_are_nearer_the_truth_than_the_nodes_own(town):
    terrain, rng, count = terrain_of(town), np.random.default_rng(0), 40
    node = rng.choice(len(town.graph), count)
    along_deg = town.graph.heading_deg[node]
    xy_m = town.graph.xy_m[node] + rng.choice([-3, 3], (count, 1)) * direction(along_deg + 90)
    renderer = Renderer(town.scene())
    panoramas = np.stack([renderer.panorama(here_m, 0) for here_m in xy_m])
    true = Projector(panoramas, np.zeros(count)).views(np.arange(count), along_deg).astype(int)
    made = terrain.views(xy_m, along_deg, np.full(count, 9.0), Light.plain(count))
    assert np.abs(true - made).mean() < 0.7 * np.abs(true - town.views(node, along_deg)).mean()
    lit = terrain.views(xy_m, along_deg, np.full(count, 9.0), Light.draw(count, 1, rng))
    assert np.abs(lit.astype(int) - made).mean() > 10
