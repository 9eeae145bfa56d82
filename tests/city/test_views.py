from dataclasses import replace

import numpy as np
import pytest

from citynav.city.build import build_invented_city
from citynav.city.geodesy import direction
from citynav.city.projection import Projector, ViewSettings
from citynav.city.render.renderer import Renderer
from citynav.city.store import open_city
from citynav.city.view_sizes import DEFAULT_BAND, Band
from citynav.city.view_synthesis import Corridors, ViewSynthesiser
from citynav.city.visits import open_visit, with_pictures_of
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.evaluation.sketches import CONE, CitySketch, draw_panorama

WIDE = ViewSettings(size_px=151, field_of_view_deg=110)
NODES = np.arange(3)


@pytest.fixture
def street(make_graph):
    return make_graph([(0, 0), (10, 0), (20, 0)], [(0, 1), (1, 2)])


@pytest.fixture
def plain(street, tmp_path):
    return build_invented_city(tmp_path / "plain", street)


@pytest.fixture
def fine(street, tmp_path):
    return build_invented_city(tmp_path / "fine", street, band=Band.for_view(224, 110))


def test_a_band_serves_the_view_that_it_was_chosen_for_and_the_papers():
    assert Band.for_view(84, 60) == Band.for_view(32, 67.5) == DEFAULT_BAND == (512, 96)
    assert Band.for_view(224, 60) == (1344, 252)
    for size_px in range(32, 225):
        for field_deg in np.linspace(20, 120, 31):
            band = Band.for_view(size_px, field_deg)
            assert band.sharpest_view_px(field_deg) >= size_px and band.sharpest_view_px() >= 84
            assert band.height_deg >= max(field_deg, 67.5) - 1e-9 and band.height_px % 2 == 0


def test_a_visit_may_have_another_resolution(plain, fine):
    bearing_deg = np.array([10.0, 100.0, 250.0])
    for city, other in ((plain, fine), (fine, plain)):
        visit = open_visit(city, other)
        views = visit.views(NODES, bearing_deg)
        assert 0 < abs(views.astype(int) - city.views(NODES, bearing_deg)).mean() < 5
        assert (with_pictures_of(visit, city).views(NODES, bearing_deg) == views).all()


def test_a_band_that_is_too_low_is_refused_wherever_views_are_cut(plain, fine):
    low = replace(open_city(plain), view=WIDE)
    for cut in (
        lambda: open_city(plain, WIDE),
        lambda: low.views(NODES, np.zeros(3)),
        lambda: ViewSynthesiser(low, Corridors(low.graph, NODES)),
        lambda: open_visit(open_city(fine, WIDE), plain),
    ):
        with pytest.raises(CitynavError, match=r"67\.5 degrees high.*--view-field 110"):
            cut()


@pytest.mark.parametrize(("size_px", "field_deg"), [(33, 20), (151, 110), (224, 60)])
def test_a_synthesised_view_from_a_node_is_the_projected_one(fine, size_px, field_deg):
    city = open_city(fine, ViewSettings(size_px=size_px, field_of_view_deg=field_deg))
    bearing_deg = np.array([90.0, 0.0, 300.0])
    synthesiser = ViewSynthesiser(city, Corridors(city.graph, NODES))
    views = np.stack([synthesiser.faded(city.graph.xy_m[n], bearing_deg[n], 8.0) for n in NODES])
    assert abs(views.astype(int) - city.views(NODES, bearing_deg)).mean() < 0.5


def test_the_drawn_cone_and_frame_follow_the_field(fine):
    def cone_px(city):
        route_m, nowhere = np.zeros((1, 2)), np.full(2, np.nan)
        picture = CitySketch(city, 1).draw(np.zeros((8, 8, 3), np.uint8), route_m, 0, nowhere, "")
        return (picture == CONE).all(axis=2).sum()

    wide = open_city(fine, WIDE)
    assert cone_px(wide) / cone_px(fine) == pytest.approx(110 / 60, rel=0.15)
    for city, field_deg in ((fine, 60), (wide, 110)):
        frame = np.argwhere((draw_panorama(city, 0, 0.0) == CONE).all(axis=2))
        side_deg = np.ptp(frame, axis=0) * 360 / Band.of(city.panoramas).width_px
        assert side_deg == pytest.approx([field_deg, field_deg], abs=1)


@pytest.mark.parametrize("forward", ["central", "nearest"])
def test_routes_do_not_change_with_the_view(town, forward):
    def route(view):
        task = TaskSettings(forward=forward)
        simulation = Simulation(replace(town, view=view), WorldSettings(agents=8), task, seed=0)
        nodes = []
        for actions in np.random.default_rng(0).choice([0, 0, 0, 1, 2, 3, 4], (100, 8)):
            simulation.step(actions)
            nodes.append(simulation.poses.node.tolist())
        return nodes

    usual = route(town.view)
    assert len(np.unique(usual)) > 30
    assert route(WIDE) == route(ViewSettings(size_px=32, field_of_view_deg=20)) == usual


def test_views_between_nodes_are_nearer_the_truth_than_the_nodes_own(town):
    rng, count = np.random.default_rng(0), 40
    node = rng.choice(len(town.graph), count)
    along_deg = town.graph.heading_deg[node]
    xy_m = town.graph.xy_m[node] + rng.choice([-3, 3], (count, 1)) * direction(along_deg + 90)
    renderer = Renderer(town.scene())
    panoramas = np.stack([renderer.panorama(here_m, 0) for here_m in xy_m])
    true = Projector(panoramas, np.zeros(count)).views(np.arange(count), along_deg).astype(int)
    synthesiser = ViewSynthesiser(town, Corridors(town.graph, np.arange(len(town.graph))))
    made = np.stack([synthesiser.faded(*pose, 9.0) for pose in zip(xy_m, along_deg, strict=True)])
    assert np.abs(true - made).mean() < 0.7 * np.abs(true - town.views(node, along_deg)).mean()
