import hashlib
from itertools import combinations

import numpy as np
import pytest
import shapely

from citynav.city.build import build_invented_city
from citynav.city.render import props
from citynav.city.render import scene as parts
from citynav.city.render.days import daylight, kind_of_day, street_renderer
from citynav.city.render.renderer import CAMERA_HEIGHT_M, Conditions, Renderer, _cast_boxes, sky_map
from citynav.errors import CitynavError


def panoramas(town, day, nodes=slice(0, None, 25)):
    graph = town.graph
    renderer = street_renderer(town.scene(), graph.xy_m, day)
    return np.stack([*map(renderer.panorama, graph.xy_m[nodes], graph.heading_deg[nodes])])


def place(town, seed):
    return props.place_props(town.scene(), town.graph.xy_m, 0.1, 0.05, np.random.RandomState(seed))


def outlines(boxes):
    ahead = boxes[:, props.AXIS : props.AXIS + 2]
    long, wide = boxes[:, [props.HALF_LENGTH_M]], boxes[:, [props.HALF_WIDTH_M]]
    left = ahead[:, ::-1] * [-1, 1]
    signs = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
    corners = [boxes[:, :2] + a * long * ahead + b * wide * left for a, b in signs]
    return shapely.polygons(np.stack(corners, axis=1))


def test_day_0_is_the_city_that_stored_runs_know(town):
    """The pixels are those of `city generate --nodes 200 --seed 3` at commit 3da625a."""
    stored = np.load(town.path / "panoramas.npy")
    assert hashlib.sha256(stored.tobytes()).hexdigest()[:16] == "11b73ee205af8ac9"
    assert (town.fingerprint, town.day) == ("cb796d0d1dc6e123", 0)
    assert "day" not in (town.path / "city.json").read_text()


def test_the_kinds_take_turns():
    assert [*map(kind_of_day, range(9))] == ["sun", *["sun", "overcast", "dusk", "night"] * 2]


def test_days_differ_and_each_repeats_itself(town):
    days = [panoramas(town, day, [40, 90]) for day in range(9)]
    assert all(np.abs(a.astype(int) - b).mean() > 3 for a, b in combinations(days, 2))
    np.testing.assert_array_equal(panoramas(town, 4, [90, 40])[::-1], days[4])


@pytest.mark.parametrize("first", [1, 3])
def test_the_sun_may_stand_at_any_bearing(first):
    suns = [daylight(day)[0] for day in range(first, 1600, 4)]
    counts, _ = np.histogram([sun.sun_bearing_deg for sun in suns], 4, (0, 360))
    assert counts.min() > 0.5 * counts.mean()
    assert len({sun.clouds for sun in suns}) == len(suns)


def test_one_days_sky_does_not_give_anothers_bearing():
    def around(day):
        sun, palette, _ = daylight(day)
        brightness = sky_map.__wrapped__(sun, palette)[:, :135].mean(axis=(1, 2))
        return np.fft.rfft(brightness - brightness.mean())

    pairs = combinations(map(around, range(1, 12, 2)), 2)
    best_turn_deg = np.array([np.fft.irfft(a * b.conj()).argmax() / 4 for a, b in pairs])
    assert np.median(np.minimum(best_turn_deg, 360 - best_turn_deg)) > 45


def test_night_is_dark_with_lights_in_it(town):
    night = panoramas(town, 4)
    brightness = night.max(axis=3).reshape(len(night), -1)
    assert 25 < night.mean() < 0.6 * town.panoramas[::25].mean()
    assert (brightness < 10).mean() < 0.1 and 0.002 < (brightness > 180).mean() < 0.1
    assert brightness.std(axis=1).min() > 15


def test_lit_windows_stay_lit_whichever_walls_are_in_range(town, monkeypatch):
    _, palette, lighting = daylight(4)
    conditions = Conditions(palette, lighting._replace(noise=0.0))

    def seen():
        return Renderer(town.scene(), conditions=conditions).panorama(town.graph.xy_m[40], 0)

    with_all = seen()
    monkeypatch.setattr("citynav.city.render.renderer._WALL_RANGE_M", 100.0)
    lit = with_all.max(axis=2) > 150
    assert lit.sum() > 50 and (seen() == with_all).all(axis=2)[lit].mean() > 0.9


def test_props_move_between_days_and_keep_clear_of_walls_lanes_and_cameras(town):
    scene, boxes = town.scene(), place(town, 0)
    assert len(boxes) > 500 and not np.isin(boxes[:, 0], place(town, 1)[:, 0]).any()
    for obstacle, clearance_m in [
        (shapely.multilinestrings(scene.walls.reshape(-1, 2, 2)), 0.05),
        (shapely.multilinestrings(scene.streets.reshape(-1, 2, 2)), parts.ROAD_HALF_WIDTH_M - 2.5),
        (shapely.multipoints(town.graph.xy_m), props.CAMERA_CLEARANCE_M - 0.05),
    ]:
        assert shapely.distance(outlines(boxes), obstacle).min() > clearance_m


def test_boxes_match_a_slow_ray_caster(town):
    boxes = place(town, 0)
    boxes[:, :2] -= town.graph.xy_m[40]
    boxes = boxes[np.linalg.norm(boxes[:, :2], axis=1) < 40]
    shapes = outlines(boxes)
    bearings, slopes = 0.3 + np.arange(90) * 2 * np.pi / 90, np.linspace(-0.02, -0.5, 8)
    nearest, range_m = np.full((90, 8), -1, np.int32), np.full((90, 8), np.inf)
    _cast_boxes(boxes, bearings, slopes, nearest, range_m)
    expected_m = np.full_like(range_m, np.inf)
    for column, bearing in enumerate(bearings):
        ray = shapely.LineString([(0, 0), (99 * np.sin(bearing), 99 * np.cos(bearing))])
        for box in np.flatnonzero(shapely.intersects(shapes, ray)):
            in_m, out_m = sorted(np.linalg.norm((shapes[box] & ray).coords, axis=1))
            top_m, bottom_m = boxes[box, [[props.TOP_M], [props.BOTTOM_M]]] - CAMERA_HEIGHT_M
            hit_m = np.maximum(in_m, top_m / slopes)
            hit_m[hit_m > np.minimum(out_m, bottom_m / slopes)] = np.inf
            expected_m[column] = np.minimum(expected_m[column], hit_m)
    assert np.isfinite(expected_m).sum() > 10
    np.testing.assert_allclose(range_m, expected_m)


def test_a_prop_is_seen_where_it_stands_from_every_node(town):
    node = 40
    neighbours = town.graph.edges[(town.graph.edges == node).any(axis=1)].ravel()
    post_m = town.graph.xy_m[node] + [2.0, 1.0]
    post = np.array([[*post_m, 1, 0, 0.2, 0.2, 0, 4, 1, 0, 1, 1]])
    renderer = Renderer(town.scene(), conditions=Conditions(boxes=post))
    for xy_m in town.graph.xy_m[np.unique(neighbours)]:
        bearing_deg = np.degrees(np.arctan2(*(post_m - xy_m)))
        red, green, blue = renderer.panorama(xy_m, bearing_deg)[48, 256]
        assert min(red, blue) > 240 and green < 15


def test_a_negative_day_is_refused(tmp_path, make_graph):
    with pytest.raises(CitynavError, match="numbered from 0 up"):
        build_invented_city(tmp_path / "city", make_graph([(0, 0), (10, 0)]), day=-1)
