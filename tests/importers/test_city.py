"""A city of one corner is extended northwards, by a drive that begins on its path."""

import shutil

import numpy as np
import pytest

from citynav.city.places import read_places
from citynav.city.store import open_city
from citynav.errors import CitynavError

ONWARDS = 44 + 3j, 44 + 24j


@pytest.mark.parametrize(("has_gps", "origin"), [(True, ""), (False, ""), (False, "--origin 46,7")])
def test_a_later_recording_extends_a_city(pavement, taught, command, caplog, has_gps, origin):
    drive = pavement.drive(ONWARDS, "dusk")
    bag = pavement.bag(drive, drive.gps(-3 + 1j) if has_gps else None, names=[(18.1, "school")])
    assert command(f"city import {taught.path} {bag} more {origin}")[0] == 0
    city, [before] = open_city("more"), pavement.passes(taught)
    old, new = pavement.passes(city)
    np.testing.assert_allclose(old, before, atol=0.02)
    assert pavement.asides_m(new[:15], old).max() < 0.15
    assert abs(new[-1] - old[-1]) == pytest.approx(12, abs=0.7)
    assert city.graph.piece.max() == 0 and "only --origin places it" not in caplog.text
    assert "face away" not in caplog.text and "corrected" not in caplog.text
    places = read_places(city.path)
    assert places["Bakery"] == read_places(taught.path)["Bakery"]
    assert abs(pavement.place(*places["school"][:2]) - old[-1]) == pytest.approx(9, abs=0.7)


def test_odometry_that_shares_no_view_is_said_to_be_unplaced(pavement, taught, caplog):
    bag = pavement.bag(pavement.drive((28j, 18j)))
    with pytest.raises(CitynavError, match="only --origin places it"):
        pavement.city(taught, bag)
    origin = tuple(pavement.drive().gps(10j)[0])
    city = pavement.city(taught, bag, origin=origin)
    assert "only --origin places it" in caplog.text
    assert abs(pavement.passes(city)[1][0] - pavement.place(*origin)) < 0.01


def test_the_city_in_a_run_is_imported_with_its_paths_as_they_were(pavement, taught, tmp_path):
    shutil.copytree(taught.path, tmp_path / "run/city")
    city = pavement.city(tmp_path / "run")
    np.testing.assert_allclose(pavement.passes(city), pavement.passes(taught), atol=0.02)
    np.testing.assert_allclose(city.paths().poses[:, 2], taught.paths().poses[:, 2], atol=0.005)
    assert read_places(city.path) == read_places(taught.path)


def test_a_city_without_keyframes_is_refused(pavement, make_city):
    with pytest.raises(CitynavError, match="has no keyframes, so it cannot be extended"):
        pavement.city(make_city([(0, 0), (10, 0)]))


@pytest.mark.parametrize("heading", ["auto", "recorded", "travel"])
def test_the_heading_of_a_later_recording_does_not_turn_the_city(pavement, taught, heading):
    drive = pavement.drive(ONWARDS, "dusk")
    bag = pavement.bag(drive, drive.gps(), has_odometry=False, every=10)
    city = pavement.city(taught, bag, heading=heading, heading_offset=20)
    np.testing.assert_allclose(city.paths().mounts, taught.paths().mounts, atol=1e-6)
    first_deg = [each.keyframes().poses.bearing_deg[0] for each in (city, taught)]
    assert first_deg[0] == pytest.approx(first_deg[1], abs=2)
