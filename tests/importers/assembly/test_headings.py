"""The motion check, on pictures of a street that goes 60 m north and then east."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.signal import lfilter

from citynav.city.cameras.patches import Patch, Photograph
from citynav.city.cameras.pictures import Cover
from citynav.city.geodesy import wrap_deg
from citynav.city.view_sizes import DEFAULT_BAND
from citynav.errors import CitynavError
from citynav.importers.assembly.motion import measure_motions
from citynav.importers.assembly.timing import Course, check_timing
from citynav.importers.importing import import_city
from citynav.importers.source import Reading, Recording, Shot, Skipped
from citynav.robot.check import replay

KITTI = Path("/work/shared/data/kitti")
WALLS_M = np.array([(-8, -70), (-8, 68), (130, 68), (130, 52), (8, 52), (8, -70), (-8, -70)]) @ [
    1j,
    1,
]
PAINT = cv2.resize(
    np.random.default_rng(0).integers(1, 256, (24, 400, 3), np.uint8),
    None,
    fx=8,
    fy=8,
    interpolation=0,
)
ALONG_M = np.arange(0, 121, 4.0)


def place(along_m):
    return np.stack([np.maximum(along_m - 60, 0), np.minimum(along_m, 60)], axis=-1)


def course(along_m):
    return np.interp(along_m, [50, 70], [0, 90])


def picture(xy_m, heading_deg, span_deg=90, band=DEFAULT_BAND):
    right_rad, down_rad = ((np.arange(n) - (n - 1) / 2) * 2 * np.pi / band[0] for n in band)
    ray = np.exp(1j * (right_rad + np.radians(heading_deg) + 1e-6))
    start, wall = (WALLS_M[:-1] - xy_m @ [1j, 1])[:, None], np.diff(WALLS_M)[:, None]
    range_m = (start * wall.conj()).imag / (ray * wall.conj()).imag
    share = (start / ray).imag / -(wall / ray).imag
    range_m = np.where((range_m > 0) & (abs(share - 0.5) <= 0.5), range_m, np.inf)
    hit = range_m.argmin(axis=0), np.arange(len(ray))
    along_m = (abs(wall).cumsum()[:, None] - (1 - share) * abs(wall))[hit]
    drop_m = np.tan(down_rad)[:, None] * range_m[hit]
    maps = np.float32(np.broadcast_arrays(5 * along_m, 5 * drop_m + 150))
    rgb = cv2.remap(PAINT, *maps, cv2.INTER_LINEAR, borderValue=(90, 90, 90))
    seen = np.tile(abs(right_rad) < np.radians(span_deg / 2), (band[1], 1))
    return Patch(rgb * seen[..., None], seen, Photograph(rgb, Cover(0, 0.3125, 1, 0.375)))


@pytest.fixture
def film(studio):
    def recording(facing_deg=0, told_deg=np.nan, track_m=None, along_m=ALONG_M, **more):
        """`facing_deg` is from the true course. The track is the true one unless it is given."""
        true_deg, span_deg = course(along_m) + facing_deg, more.setdefault("span_deg", 90)
        track_m = place(along_m) if track_m is None else track_m
        told_deg, camera = np.broadcast_to(told_deg, len(along_m)), more.get("camera", "")
        shots = [
            Shot(f"{camera}{i}", "", i, *studio.frame.to_lat_lng(xy_m), told_deg[i], **more)
            for i, xy_m in enumerate(track_m)
        ]
        jobs = {
            shot.name: partial(picture, xy_m, deg, span_deg)
            for shot, xy_m, deg in zip(shots, place(along_m), true_deg, strict=True)
        }
        return Recording(Path("film"), shots, lambda names: ((n, jobs[n]) for n in names))

    return recording


def worst_deg(city, facing_deg=0):
    at = city.graph.ids.astype(int)
    return abs(wrap_deg(city.graph.heading_deg - (course(ALONG_M) + facing_deg)[at])).max()


@pytest.mark.parametrize("span_deg", [90, 360])
@pytest.mark.parametrize("facing_deg", [0, 50, 180])
def test_pictures_show_the_turn_and_the_direction(span_deg, facing_deg):
    poses = [((0, 0), facing_deg), ((0, 3), facing_deg + 12)]
    [(turn_deg, direction_deg, _)] = measure_motions(
        picture(np.array(xy_m), deg, span_deg) for xy_m, deg in poses
    )
    assert turn_deg == pytest.approx(12, abs=1.5)
    assert abs(wrap_deg(direction_deg + facing_deg)) < 4


def test_unrelated_or_frozen_pictures_show_nothing():
    north, east = picture(place(0), 0), picture(place(90), 90)
    assert np.isnan(measure_motions([north, east, east])).all()


@pytest.mark.parametrize(
    ("facing_deg", "told_deg", "span_deg"),
    [
        pytest.param(180, np.nan, 90, id="rear camera"),
        pytest.param(90, np.nan, 360, id="sideways sphere"),
        pytest.param(-course(ALONG_M), np.nan, 360, id="locked sphere"),
        pytest.param(0, course(ALONG_M) + ALONG_M / 2, 90, id="drifting IMU"),
        pytest.param(0, 213.4, 90, id="altitude"),
        pytest.param(0, 0, 360, id="all zero"),
        pytest.param(0, course(ALONG_M) + 12, 90, id="declination"),
        pytest.param(0, course(ALONG_M) + 15 * np.sin(ALONG_M**2), 90, id="jitter"),
        pytest.param(0, course(ALONG_M) + 100 * (ALONG_M == 20), 360, id="wild heading"),
    ],
)
def test_pictures_correct_headings(studio, film, facing_deg, told_deg, span_deg, caplog):
    assert worst_deg(studio.city(film(facing_deg, told_deg, span_deg=span_deg)), facing_deg) < 6
    assert "corrected" in caplog.text


@pytest.mark.parametrize("facing_deg", [0, 90, 180, 40 * np.sin(ALONG_M / 9), 40 * (ALONG_M == 20)])
def test_right_headings_stay_exactly(studio, film, facing_deg, caplog):
    city = studio.city(film(facing_deg, course(ALONG_M) + facing_deg))
    assert worst_deg(city, facing_deg) < 1e-6 and "headings" not in caplog.text


def test_the_user_overrules_the_pictures(studio, film):
    assert worst_deg(studio.city(film(0, course(ALONG_M) + 40), heading="recorded"), 40) < 1e-6
    assert worst_deg(studio.city(film(0, course(ALONG_M)), heading_offset=40), 40) < 1e-6


def test_a_jittering_track_does_not_turn_the_pictures(studio, film):
    track_m = place(ALONG_M) + 2.5 * np.stack([np.sin(ALONG_M / 4), np.cos(ALONG_M / 5)], axis=1)
    assert worst_deg(studio.city(film(track_m=track_m), heading="travel")) > 20
    assert worst_deg(studio.city(film(track_m=track_m))) < 8


def rig_of(*cameras):
    def decoders(names):
        for each in cameras:
            yield from each.decoders([shot.name for shot in each.shots if shot.name in names])

    return Recording(Path("rig"), [shot for each in cameras for shot in each.shots], decoders)


def test_a_rigs_cameras_are_aimed_by_their_pictures(studio, film):
    city = studio.city(rig_of(film(0, camera="a"), film(180, camera="b")))
    poses = city.keyframes().poses
    assert not (city.path / "visits").exists()
    assert sorted(abs(wrap_deg(poses.bearing_deg[:2]))) == pytest.approx([0, 180], abs=5)


def test_a_rig_that_nothing_aims_is_refused(studio):
    mute = studio.recording(studio.line((0, 0), (90, 0)), 90, np.nan, span_deg=80)
    shots = [shot._replace(camera=str(i % 2)) for i, shot in enumerate(mute.shots)]
    with pytest.raises(CitynavError, match=r"carried together.*--heading travel"):
        studio.city(Recording(mute.path, shots, mute.decoders))


@pytest.mark.parametrize(
    ("track_m", "told_deg", "cause"),
    [
        pytest.param(place(ALONG_M)[:, ::-1], 90 - course(ALONG_M), "mirrored", id="NED"),
        pytest.param(place(ALONG_M) * [1, 0], 90, "z axis is not up", id="camera axes"),
        pytest.param(place(ALONG_M + 32), np.nan, "--start-time", id="clock"),
    ],
)
def test_a_track_that_the_pictures_contradict_is_refused(studio, film, track_m, told_deg, cause):
    with pytest.raises(CitynavError, match=f"{cause}.*--heading recorded"):
        studio.city(film(0, told_deg, track_m))
    assert len(studio.city(film(0, told_deg, track_m), heading="recorded").graph) > 1


def test_a_time_lapse_is_refused(studio, film):
    recording = film(track_m=place(ALONG_M / 8))
    shots = [shot._replace(time_s=shot.time_s / 10) for shot in recording.shots]
    with pytest.raises(CitynavError, match="faster than the track, as in a time lapse"):
        studio.city(Recording(recording.path, shots, recording.decoders))


def video(film, lapse=1, late_s=0, span_deg=90, facing_deg=0):
    """Five frames a second, and a track at 5 m/s that wavers. Also each frame's true place."""
    time_s = np.arange(0, 22 / lapse, 0.2)
    along_m = 5 * (lapse * time_s + late_s)
    track_m = place(5 * time_s) + 0.3 * np.sin(time_s)[:, None]
    recording = film(facing_deg * np.sin(time_s), np.nan, track_m, along_m, span_deg=span_deg)
    shots = [shot._replace(time_s=shot.time_s / 5) for shot in recording.shots]
    return Recording(recording.path, shots, recording.decoders), place(along_m)


@pytest.mark.parametrize("span_deg", [90, 360])
@pytest.mark.parametrize("lapse", [2, 4])
def test_a_slight_time_lapse_is_refused(studio, film, lapse, span_deg):
    with pytest.raises(CitynavError, match=r"time lapse.*--time-lapse"):
        studio.city(video(film, lapse, span_deg=span_deg)[0])


@pytest.mark.parametrize(
    ("late_s", "span_deg", "facing_deg"), [(2, 90, 0), (-3, 360, 0), (3, 360, 30), (0, 90, 30)]
)
def test_a_corner_corrects_a_clock_that_is_a_little_off(
    studio, film, caplog, late_s, span_deg, facing_deg
):
    recording, true_m = video(film, 1, late_s, span_deg, facing_deg)
    graph = studio.city(recording).graph
    found_m = studio.frame.to_xy_m(graph.lat_deg, graph.lng_deg)
    assert abs(found_m - true_m[graph.ids.astype(int)]).max() < 2.5
    assert ("moved along their track" in caplog.text) == bool(late_s)


def test_check_replays_a_recording_with_its_clock_corrected(studio, film):
    recording, true_m = video(film, 1, 3)
    city = studio.city(video(film)[0])
    poses = np.array(
        [frame.pose for frame in replay([recording], Reading(spacing=1), city, Skipped())]
    )
    found_m = studio.frame.to_xy_m(*city.graph.frame.to_lat_lng(poses[:, :2]))
    assert np.linalg.norm(found_m[:, None] - true_m, axis=2).min(axis=1).max() < 2.5


def test_the_false_corners_of_a_poor_receiver_are_not_taken_for_a_wrong_clock():
    rng, rows = np.random.default_rng(1), np.arange(40)
    for _ in range(50):
        true_deg = rng.choice([-90, 90], 4).cumsum().repeat(10)
        true_m = 10 * np.c_[np.sin(np.radians(true_deg)), np.cos(np.radians(true_deg))].cumsum(0)
        error_m = lfilter([0.6], [1, -0.8], rng.normal(0, 8, (40, 2)), axis=0)
        zeros = np.zeros(39, int)
        seen = Course(np.array([rows[:-1], rows[1:]]), true_deg[1:], zeros, zeros)
        assert check_timing(7.0 * rows, true_m + error_m, seen)[:2] == ("", 0)


def test_a_nominal_straight_track_is_kept(studio, film):
    city = studio.city(film(0, 0, ALONG_M[:, None] * [0, 1]))
    assert not city.graph.heading_deg.any()


@pytest.mark.parametrize("wild_m", [[25], [20, 40, 60, 80, 100]])
def test_a_wild_fix_is_dropped(studio, film, wild_m):
    track_m = place(ALONG_M)
    track_m[4 : 4 + len(wild_m), 0] -= wild_m
    city = studio.city(film(track_m=track_m))
    assert studio.skipped == {"far off their walk": [str(4 + i) for i in range(len(wild_m))]}
    assert city.graph.piece.max() == 0 and np.ptp(city.graph.xy_m, axis=0).max() < 61
    assert worst_deg(city) < 6


def test_a_sphere_that_faces_backwards_teaches_no_path(studio, film):
    recording = film(180, along_m=np.arange(0, 16, 0.4), span_deg=360)
    shots = [shot._replace(time_s=shot.time_s / 5) for shot in recording.shots]
    city = studio.city(Recording(recording.path, shots, recording.decoders), spacing=2)
    assert not city.has_paths and city.graph.heading_deg == pytest.approx(180, abs=4)


def test_a_real_detour_is_kept(studio, film):
    along_m = np.r_[0:48:4, 48:0:-4]
    city = studio.city(film(0, 0, along_m=along_m))
    assert np.ptp(city.graph.xy_m[:, 1]) > 39


@pytest.fixture
def eastwards(studio):
    def headings(told_deg, span_deg, **how):
        """Of pictures that are all the same, and so tell nothing."""
        recording = studio.recording(studio.line((0, 0), (190, 0)), 90, told_deg, span_deg=span_deg)
        return studio.city(recording, **how).graph.heading_deg

    return headings


@pytest.mark.parametrize("span_deg", [80, 360])
def test_placeholders_are_replaced_unless_told_not_to(eastwards, span_deg, caplog):
    told_deg = np.arange(20) % 2 * 90
    assert eastwards(told_deg, span_deg) == pytest.approx(90)
    assert caplog.text.count("corrected 10 headings") == 1
    assert eastwards(told_deg, span_deg, heading="recorded") == pytest.approx(told_deg)


def test_a_flat_cameras_wild_heading_follows_the_travel(eastwards):
    assert eastwards(np.where(np.arange(20) == 7, 230, 90), 80) == pytest.approx(90)


def test_a_sphere_may_point_anywhere_and_its_pictures_find_the_wild_heading(studio, film, caplog):
    facing_deg = np.random.default_rng(0).uniform(0, 360, len(ALONG_M))
    true_deg = course(ALONG_M) + facing_deg
    assert worst_deg(studio.city(film(facing_deg, true_deg, span_deg=360)), facing_deg) < 1e-6
    assert "headings" not in caplog.text
    told_deg = true_deg + 100 * (ALONG_M == 20)
    city = studio.city(film(facing_deg, told_deg, span_deg=360), spacing=4)
    assert worst_deg(city, facing_deg) < 2


@pytest.mark.parametrize(("told_deg", "span_deg"), [(180, 80), (270, 80), (0, 360), (137, 360)])
def test_likely_headings_that_the_pictures_cannot_judge_are_kept(
    eastwards, told_deg, span_deg, caplog
):
    assert eastwards(told_deg, span_deg) == pytest.approx(told_deg)
    assert "--heading travel" in caplog.text


@pytest.mark.parametrize(
    ("told_deg", "span_deg", "cause"),
    [
        (0, 80, "stuck or drifting"),
        (213.4, 80, "stuck or drifting"),
        (course(ALONG_M) + 45, 80, "stuck or drifting"),
        (course(ALONG_M) + 1.5 * ALONG_M, 80, "stuck or drifting"),
        (np.radians(course(ALONG_M)), 80, "stuck or drifting"),
        (90 - course(ALONG_M), 360, "turn left where the track turns right"),
    ],
)
def test_unlikely_headings_that_the_pictures_cannot_judge_are_refused(
    studio, told_deg, span_deg, cause
):
    recording = studio.recording(place(ALONG_M), 0, told_deg, span_deg=span_deg)
    with pytest.raises(CitynavError, match=f"{cause}.*--heading travel.*--heading recorded"):
        studio.city(recording)
    assert worst_deg(studio.city(recording, heading="travel")) < 30


@pytest.mark.parametrize("span_deg", [90, 360])
@pytest.mark.parametrize(("off_deg", "zeros"), [(-45.5, [14, 15, 16]), (-20, slice(0, None, 3))])
def test_zeros_among_wrong_headings_do_not_spoil_a_corner(studio, film, off_deg, zeros, span_deg):
    told_deg = course(ALONG_M) + off_deg
    told_deg[zeros] = 0
    assert worst_deg(studio.city(film(0, told_deg, span_deg=span_deg))) < 4


@pytest.mark.skipif(not KITTI.is_dir(), reason="needs the KITTI clips")
@pytest.mark.parametrize("clip", ["clip1", "clip2"])
def test_a_cars_true_headings_are_found_again(clip, tmp_path):
    header, *rows = (KITTI / clip / "poses.csv").read_text().split()
    (folder := tmp_path / "photos").mkdir()
    for row in rows:
        (folder / row.split(",")[0]).write_bytes((KITTI / clip / row.split(",")[0]).read_bytes())
    wrong = [row.rsplit(",", 1)[0] + ",137" for row in rows]
    (folder / "poses.csv").write_text("\n".join([header, *wrong]))
    graph = import_city(folder, tmp_path / "city", field_of_view=81.7).graph
    true_deg = {row.split(",")[0]: float(row.split(",")[3]) for row in rows}
    errors_deg = abs(wrap_deg(graph.heading_deg - [true_deg[name] for name in graph.ids]))
    assert np.median(errors_deg) < 4 and errors_deg.max() < 15
