import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from citynav.city.visits import Coverage

BACK_DEG = np.where(np.arange(31) <= 10, 270, np.nan)  # the western third, westwards


def test_info_says_what_was_seen_and_what_to_record_next(command, lane, make_recorded, tmp_path):
    city = make_recorded(lane, 90, BACK_DEG)
    told = json.loads(command("city info recorded --json --preview map.png")[1])
    assert (told["visits"], told["visit_coverage"]) == (2, {"1": 1, "2": 11 / 31})
    assert told["nodes_seen"] == {"both_ways": 11 / 31, "one_way": 20 / 31, "not_at_all": 0}
    assert told["street_length_seen"]["one_way"] == pytest.approx(2 / 3)
    [stretch] = told["record_next"]
    assert (stretch["length_m"], stretch["direction"], stretch["street"]) == (200, "west", None)
    ends_deg = stretch["from"][1], stretch["to"][1]
    assert ends_deg == pytest.approx(city.graph.lng_deg[[30, 10]], abs=1e-6)
    assert "200 m from 0.0," in command("city info recorded")[1]
    magenta_bgr = 0x9B, 0x18, 0xC2
    drawn = (cv2.imread(str(tmp_path / "map.png")) == magenta_bgr).all(axis=2)
    assert drawn.sum(axis=1).max() > 200  # far longer than the legend's line


def test_whole_panoramas_leave_nothing_to_record(lane):
    told = Coverage(lane, []).summary()
    assert told["street_length_seen"]["both_ways"] == 1 and told["record_next"] == []


def test_a_stretch_is_named_and_a_sideways_camera_sees_no_way(lane, make_recorded):
    city = make_recorded(lane, np.where(np.arange(31) < 15, 90, 0))
    named = replace(city.graph, street_name=np.full(30, "Mill Lane", object))
    told = Coverage(replace(city, graph=named), []).summary()
    assert [each["street"] for each in told["record_next"]] == ["Mill Lane"]
    assert told["street_length_seen"]["not_at_all"] == pytest.approx(0.5)


def test_a_view_comes_from_a_visit_that_saw_it(command, lane, make_recorded, tmp_path):
    make_recorded(lane, 90, BACK_DEG)
    assert "visits/2" in command("city view recorded --node p3 --bearing 270 --out a.png")[2]
    assert cv2.imread(str(tmp_path / "a.png")).all()
    assert "no camera saw" in command("city view recorded --node p20 --bearing 270 --out a.png")[2]
