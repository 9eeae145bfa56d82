import csv

import numpy as np
import pytest

from citynav.city.cameras.patches import Patch
from citynav.city.graph import cut_around
from citynav.city.store import open_city
from citynav.importers.assembly.visits import compose
from citynav.importers.importing import import_city


def test_one_spherical_walk_is_stored_as_it_came(studio):
    city = studio.city(studio.recording(studio.line((0, 0), (50, 0), 2)))
    assert city.seen is None and city.visit_count == 1
    assert (city.panoramas == np.roll(studio.scenery(0), -128, axis=1)).all()
    assert studio.calls == 1 and list(studio.decoded.values()) == [1] * 6
    assert [path.name for path in city.path.parent.iterdir()] == ["city"]


def test_the_way_back_fills_the_panorama_and_a_second_pass_is_a_visit(studio):
    path_m = studio.line((0, 0), (50, 0))
    there, again = (studio.recording(path_m, 90, scenes=s, span_deg=80) for s in (0, 1))
    city = studio.city(there, studio.recording(path_m[::-1], 270, span_deg=80), again)
    [visit] = map(open_city, city.visit_folders)
    assert city.graph.ids.tolist() == visit.graph.ids.tolist() == [f"a/{i}" for i in range(6)]
    assert (city.seen[:, ::32] == [0, 68, 0, 68]).all()
    assert (visit.seen[:, ::32] == [0, 68, 0, 0]).all()
    assert (visit.panoramas[:, :, 256] == studio.scenery(1)[:, 384]).all()


@pytest.mark.parametrize("is_rig", [True, False])
def test_four_faces_make_a_whole_panorama(studio, is_rig):
    path_m, faces_deg = studio.line((0, 0), (50, 0)).repeat(4, axis=0), np.arange(24) % 4 * 90
    recording = studio.recording(path_m, faces_deg, span_deg=90)
    for i, shot in enumerate(recording.shots if is_rig else []):
        mount_deg = shot.heading_deg - 90
        recording.shots[i] = shot._replace(time_s=i // 4, camera=str(i % 4), mount_deg=mount_deg)
    city = studio.city(recording)
    assert len(city.graph) == 6 and city.seen is None and city.visit_count == 1
    assert (city.panoramas == studio.scenery(0)).all()


def test_real_pixels_come_before_stretched_ones():
    def patch(level, half_px):
        seen = np.tile(abs(np.arange(360) - 179.5) < half_px, (2, 1))
        return Patch(np.full((2, 360, 3), level, np.uint8), seen)

    rgb, seen, _ = compose([patch(1, 10), patch(2, 40)], np.array([0, 55]))
    assert rgb[0, [180, 192, 196], 0].tolist() == [1, 1, 2]
    assert seen[0, [180, 192, 196]].tolist() == [True, False, True]


def test_visits_are_limited_and_in_order(studio):
    path_m = studio.line((0, 0), (20, 0))
    city = studio.city(*(studio.recording(path_m, 0, scenes=scene) for scene in range(18)))
    assert city.visit_count == 16
    assert (open_city(city.visit_folders[-1]).panoramas == studio.scenery(15)).all()


def test_only_the_region_is_decoded_and_a_damaged_picture_costs_one_more(studio):
    recording = studio.recording(studio.line((0, 0), (1000, 0), 1), damaged={20})
    city = studio.city(recording, cut=lambda graph: cut_around(graph, 0, max_nodes=5))
    assert city.graph.ids.astype(int) == pytest.approx([0, 10, 20, 30, 40], abs=1)
    assert studio.skipped == {"damaged pictures": ["20"]}
    assert studio.calls == 2 and studio.decoded.total() == 7


def test_every_picture_is_credited(studio):
    path_m, credits = studio.line((0, 0), (20, 0)), ["=Ann, CC BY", "Bo\nCC0"]
    city = studio.city(*(studio.recording(path_m, credit=credit) for credit in credits))
    assert city.credit == "=Ann, CC BY; Bo CC0"
    rows = list(csv.reader((city.path / "credits.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 7 and rows[1] == ["a/0", "a/0", "1", "'=Ann, CC BY"]
    assert rows[6] == ["a-2/2", "a/2", "2", "Bo CC0"]


def test_three_real_walks_are_three_visits(real_data, tmp_path):
    walks = [real_data / "walks" / name for name in ("day_right", "day_left", "night_right")]
    city = import_city(walks, tmp_path / "city", field_of_view=70)
    assert [len(open_city(each).graph) for each in (city, *city.visit_folders)] == [67] * 3
