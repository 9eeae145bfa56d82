"""The robot drives 14 m east, turns left on the spot, and drives 12 m north."""

import av
import numpy as np
import pytest

from citynav.city.places import find_place, read_places
from citynav.errors import CitynavError


def test_gps_places_a_path_and_does_not_bend_it(pavement, taught):
    drive, [path] = pavement.drive(), pavement.passes(taught)
    assert pavement.bend_m(pavement.place(*drive.gps(2 - 1j, 2.0).T), drive.place) > 1.5
    assert pavement.bend_m(path, drive.place) < 0.15
    assert pavement.asides_m(path - (2 - 1j), drive.place).max() < 1.5
    steps_m = abs(np.diff(path))
    assert steps_m.sum() == pytest.approx(26, rel=0.04) and steps_m.max() < 0.65
    nodes = pavement.place(taught.graph.lat_deg, taught.graph.lng_deg)
    assert pavement.asides_m(nodes, path).max() < 0.1


def test_a_place_is_named_where_the_robot_was(pavement, taught):
    [path], bakery = pavement.passes(taught), find_place(taught.path, "bakery")
    assert list(read_places(taught.path)) == ["Bakery"]
    assert "names that no place can have" in (taught.path / "city.json").read_text()
    place = pavement.place(*bakery[:2])
    assert abs(place - path[0]) == pytest.approx(8, abs=0.25) and abs(path - place).min() < 0.01
    assert bakery.bearing_deg == pytest.approx(90 - np.angle(place - path[0], deg=True), abs=1)


def test_odometry_alone_starts_at_the_origin(pavement):
    drive = pavement.drive(left_deg=10)
    city = pavement.city(pavement.bag(drive, left_deg=10), origin=pavement.origin)
    [path], paths = pavement.passes(city), city.paths()
    assert abs(path[0]) < 0.01 and pavement.asides_m(path, drive.odometry).max() < 0.05
    np.testing.assert_allclose(np.degrees(paths.mounts[:, 2]), 10, atol=0.01)
    np.testing.assert_allclose(np.degrees(paths.poses[[0, -1], 2]), (0, 90), atol=3)


def test_a_video_with_gps_gets_its_shape_from_the_pictures(pavement, tmp_path):
    drive, start = pavement.drive(), "2026-05-01T00:00:00"
    with av.open(str(video := tmp_path / "walk.mp4"), "w") as file:
        stream = file.add_stream("libx264", 5, {"qp": "10", "threads": "1"})
        stream.height, stream.width = drive.rgb.shape[1:3]
        for rgb in (*map(av.VideoFrame.from_ndarray, drive.rgb), None):
            file.mux(stream.encode(rgb))
    points = "".join(
        f'<trkpt lat="{lat}" lon="{lng}"><time>2026-05-01T00:00:{s:02}Z</time></trkpt>'
        for s, (lat, lng) in enumerate(drive.gps(2 - 1j, 1.0)[::5].tolist())
    )
    (tmp_path / "walk.gpx").write_text(f"<gpx><trk><trkseg>{points}</trkseg></trk></gpx>")
    [path] = pavement.passes(pavement.city(video, field_of_view=80.2, start_time=start))
    assert pavement.bend_m(path, drive.place) < 0.4
    assert pavement.asides_m(path - (2 - 1j), drive.place).max() < 1.5
    assert abs(np.diff(path)).sum() == pytest.approx(26, rel=0.15)


def test_a_time_lapse_teaches_no_shrunken_path(pavement):
    drive = pavement.drive()
    gps, half = drive.gps(wander_m=0.2), len(drive.place) // 2
    lapse = type(drive)(*(each[::2][:half] for each in drive))._replace(time_s=drive.time_s[:half])
    with pytest.raises(CitynavError, match="--time-lapse"):
        pavement.city(pavement.bag(lapse, gps, has_odometry=False))


def test_odometry_carries_a_path_round_a_corner_without_gps(pavement):
    gps = (drive := pavement.drive()).gps()
    gps[abs(drive.place - 44) < 6] = np.nan
    [path] = pavement.passes(pavement.city(pavement.bag(drive, gps)))
    assert pavement.asides_m(path, drive.place).max() < 0.3 and abs(path - 44).min() < 0.4


@pytest.mark.parametrize("fault", ["in feet", "mirrored", "backwards", "stuck"])
def test_wrong_odometry_teaches_no_wrong_path(pavement, caplog, fault):
    drive = pavement.drive()
    place, yaw_rad = drive.odometry, drive.odometry_rad
    place, yaw_rad = {
        "in feet": (3.28 * place, yaw_rad),
        "mirrored": (place.conj(), -yaw_rad),
        "backwards": (-place, yaw_rad),
        "stuck": (0 * place, 0 * yaw_rad),
    }[fault]
    bag = pavement.bag(drive._replace(odometry=place, odometry_rad=yaw_rad), drive.gps())
    city = pavement.city(bag)
    assert city.paths() is None and "check its odometry" in caplog.text
    nodes = pavement.place(city.graph.lat_deg, city.graph.lng_deg)
    assert pavement.asides_m(nodes, drive.place).max() < 0.1


@pytest.mark.parametrize(("has_odometry", "every"), [(True, 6), (False, 2)])
def test_sparse_frames_teach_no_path_but_still_name_places(pavement, has_odometry, every):
    drive = pavement.drive()
    names = [(1.1, "door"), (3.1, "DOOR"), (6.1, "door")]
    bag = pavement.bag(drive, drive.gps(), has_odometry, every, names=names)
    city = pavement.city(bag)
    assert city.paths() is None and not (city.path / "paths").exists() and city.has_keyframes
    door = find_place(city.path, "door")
    assert abs(pavement.place(*door[:2]) - 36) < 0.1 and door.bearing_deg is None


def test_pictures_of_nothing_teach_no_path_and_say_so(pavement, caplog):
    drive = pavement.drive()
    city = pavement.city(pavement.bag(drive._replace(rgb=drive.rgb // 255), drive.gps()))
    assert city.paths() is None and "teaches no path" in caplog.text


def test_two_passes_keep_their_true_distance_whatever_gps_says(pavement):
    first, second = pavement.drive(), pavement.drive((31 - 0.4j, 43 - 0.4j), "dusk")
    bags = pavement.bag(first, first.gps(2j)), pavement.bag(second, second.gps(1 - 2j))
    one, other = pavement.passes(pavement.city(*bags))
    np.testing.assert_allclose(pavement.asides_m(other, one), 0.4, atol=0.15)
    assert abs(other[0] - one[0] - (1 - 0.4j)) < 0.4


def test_opposite_passes_are_laid_on_one_line(pavement):
    first, second = pavement.drive(), pavement.drive((43, 31))
    bags = pavement.bag(first, first.gps(1.5j)), pavement.bag(second, second.gps(-1.5j))
    one, other = pavement.passes(pavement.city(*bags))
    assert pavement.asides_m(other, one).max() < 0.3
