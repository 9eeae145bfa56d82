from dataclasses import replace

import numpy as np
import shapely
from scipy.spatial import KDTree

from citynav.city.render import scene as parts
from citynav.city.render.buildings import Building, invent_scene, mapped_scene
from citynav.city.render.renderer import _CEILING, CAMERA_HEIGHT_M, Renderer, _cast
from citynav.city.town import generate_town


def test_walls_match_a_slow_ray_caster(town):
    scene = town.scene()
    walls = scene.walls - np.tile(town.graph.xy_m[17] + [1.3, -0.7], 2)
    facades = scene.facades[scene.wall_building]
    bearings, slopes = 0.3 + np.arange(90) * 2 * np.pi / 90, np.linspace(0.6, -0.3, 12)
    _, range_m = _cast(walls, facades, bearings, slopes)
    for column, bearing in enumerate(bearings):
        ray = np.broadcast_to([np.sin(bearing), np.cos(bearing)], (len(walls), 2))
        systems = np.stack([ray, walls[:, :2] - walls[:, 2:]], axis=2)
        hit_m, share = np.linalg.solve(systems, walls[:, :2, None])[..., 0].T
        for row, slope in enumerate(slopes):
            up_m = CAMERA_HEIGHT_M + slope * hit_m
            seen = (hit_m > 0) & (share >= 0) & (share <= 1)
            seen &= (up_m >= 0) & (up_m <= facades[:, parts.HEIGHT_M])
            np.testing.assert_allclose(range_m[column, row], hit_m[seen].min(initial=np.inf))


def test_ceilings_are_where_a_rising_ray_is_inside_a_raised_outline(make_graph):
    outline = shapely.box(-9, -30, 40, 25).difference(shapely.box(5, -8, 20, 8))
    scene = mapped_scene(make_graph([(-20, 0), (0, 0)]), [Building(outline, 20, None)])
    raised = scene.facades[scene.wall_building, parts.RAISED] > 0
    bearings, slopes = 0.3 + np.arange(90) * 2 * np.pi / 90, np.linspace(0.6, 0.03, 12)
    nearest, _ = _cast(
        scene.walls[raised], scene.facades[scene.wall_building[raised]], bearings, slopes
    )
    range_m = (parts.PASSAGE_HEIGHT_M - CAMERA_HEIGHT_M) / slopes
    east_m, north_m = np.outer(np.sin(bearings), range_m), np.outer(np.cos(bearings), range_m)
    under = shapely.contains_xy(outline, east_m, north_m)
    np.testing.assert_array_equal(nearest == _CEILING, under)
    assert 0.2 < under.mean() < 0.9


def test_the_stored_scene_renders_the_stored_panoramas(town):
    again = Renderer(town.scene()).panorama(town.graph.xy_m[5], town.graph.heading_deg[5])
    np.testing.assert_array_equal(again, town.panoramas[5])


def test_turning_only_shifts_the_panorama(town):
    renderer, xy_m = Renderer(town.scene()), town.graph.xy_m[9] + 0.8
    north, east = renderer.panorama(xy_m, 0, 256, 128), renderer.panorama(xy_m, 90, 256, 128)
    assert north.shape == (128, 256, 3)
    assert np.abs(np.roll(north, -64, axis=1).astype(int) - east).mean() < 0.1


def test_neighbours_look_more_alike_than_strangers(town):
    a, b = town.graph.edges.T
    along = town.graph.heading_deg[a]

    def difference(others):
        return np.abs(town.views(a, along).astype(int) - town.views(others, along)).mean()

    assert difference(b) < 0.7 * difference(np.random.default_rng(0).permutation(b))


def test_pixels_hold_no_coordinates(town):
    scene, xy_m, shift = town.scene(), town.graph.xy_m[40], np.array([4321.0, -987.0])
    moved = replace(
        scene,
        junctions=scene.junctions + shift,
        **{
            name: getattr(scene, name) + np.tile(shift, 2) for name in ("walls", "streets", "water")
        },
    )
    here, there = Renderer(scene).panorama(xy_m, 10), Renderer(moved).panorama(xy_m + shift, 10)
    assert np.abs(here.astype(int) - there).mean() < 0.05


def test_facades_say_nothing_about_position_and_keep_off_the_streets():
    graph, river = generate_town(3000, seed=1)
    scene = invent_scene(graph, 1, river)
    correlation = np.corrcoef(scene.walls[::4, :2].T, scene.facades[:, : parts.RAISED].T)[:2, 2:]
    assert np.abs(correlation).max() < 0.07
    on_walls, _ = parts.points_along(scene.walls, 1.0)
    assert KDTree(on_walls).query(graph.xy_m)[0].min() > parts.ROAD_HALF_WIDTH_M
