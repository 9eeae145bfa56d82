from collections import Counter
from pathlib import Path

import av
import cv2
import numpy as np
import pavement_world
import pytest
from click.testing import CliRunner
from PIL import Image
from recordings import EARTH

from citynav.city.cameras.patches import (
    Lens,
    Photograph,
    Tilt,
    lens_of,
    patch_of,
    through_lens,
    tilted,
)
from citynav.city.cameras.pictures import WHOLE
from citynav.city.store import open_city
from citynav.city.view_sizes import DEFAULT_BAND, Band
from citynav.cli.city_import import import_
from citynav.errors import CitynavError
from citynav.importers.assembly.upright import turned, upright
from citynav.importers.source import Reading, Recording, Shot


def meadow(width=96, height=64):
    """Blue sky above grass, with a white shed to the left of the middle."""
    rgb = np.empty((height, width, 3), np.uint8)
    rgb[: height // 2], rgb[height // 2 :] = (135, 185, 250), (70, 110, 50)
    rgb[height * 3 // 8 : height // 2, width // 4 : width // 3] = 255
    return rgb


def places(count=5):
    """Latitudes and longitudes 10 m apart, eastwards."""
    return np.transpose(EARTH.to_lat_lng(np.arange(count)[:, None] * [10.0, 0.0]))


def folder_of(folder, rgb, heading_deg=90, **columns):
    folder.mkdir()
    rows = [",".join(["file,lat,lng,heading_deg", *columns])]
    for index, (lat_deg, lng_deg) in enumerate(places()):
        Image.fromarray(rgb).save(folder / f"{index}.png")
        cells = f"{index}.png", lat_deg, lng_deg, heading_deg, *columns.values()
        rows.append(",".join(map(str, cells)))
    (folder / "poses.csv").write_text("\n".join(rows))
    return folder


def assert_shows(city, rgb, optics):
    """In its panoramas and in its keyframes."""
    expected = patch_of(rgb, optics, DEFAULT_BAND).rgb.astype(int)
    stored, lens, tilt = city.keyframes()[0]
    assert abs(city.panoramas[0] - expected).mean() < 1
    assert abs(patch_of(stored, lens, DEFAULT_BAND, tilt).rgb - expected).mean() < 1.5


def recording_of(cameras, decoded=None):
    """From each camera's flat pictures, which are 5 m apart."""
    pictures = {f"{c}{i}": rgb for c, own in cameras.items() for i, rgb in enumerate(own)}
    shots = [
        Shot(f"{camera}{i}", "", i, 46 + i * 5e-5, 7, 0, camera)
        for camera, own in cameras.items()
        for i in range(len(own))
    ]

    def decoder(name):
        def decode(band):
            if decoded is not None:
                decoded.append(name)
            rgb = np.ascontiguousarray(pictures[name])
            return patch_of(rgb, lens_of(*rgb.shape[1::-1], 80), band)

        return name, decode

    return Recording(Path("drive"), shots, lambda names: map(decoder, names))


def pictures_of(recording):
    band = Band(64, 8)
    jobs = upright(recording, Reading(), band).decoders([shot.name for shot in recording.shots])
    return {name: decode(band).source.rgb for name, decode in jobs}


@pytest.fixture(scope="module")
def street():
    """Grey pictures at dusk, so that only their edges and their brightness tell."""
    world, views = pavement_world.World(), []
    for start, end in zip(pavement_world.TOUR[:12], pavement_world.TOUR[1:], strict=False):
        for share in 0.2, 0.6:
            rgb = world.picture(start + share * (end - start), np.angle(end - start), 0.2, "dusk")
            views.append(rgb[..., [1, 1, 1]])
    return views


@pytest.mark.parametrize("quarters", range(4))
def test_each_camera_is_turned_by_its_own_pictures_which_are_decoded_once(street, quarters, caplog):
    cameras, decoded = {"a": street, "b": [np.rot90(rgb, quarters) for rgb in street]}, []
    found = pictures_of(recording_of(cameras, decoded))
    for index, rgb in enumerate(street):
        assert np.array_equal(found[f"a{index}"], rgb) and np.array_equal(found[f"b{index}"], rgb)
    assert Counter(decoded) == dict.fromkeys(found, 1)
    assert caplog.text.count("now upright") == bool(quarters)


def test_a_blue_floor_or_a_few_odd_pictures_turn_nothing(street):
    painted = [rgb.copy() for rgb in street]
    for rgb in painted:
        rgb[70:] = 30, 60, 140
    cameras = {"blue": painted, "few": [rgb[::-1] for rgb in street[:1]]}
    found = pictures_of(recording_of(cameras))
    assert np.array_equal(found["blue0"], painted[0])
    assert np.array_equal(found["few0"], street[0][::-1])


def test_pictures_that_are_turned_in_two_ways_are_refused():
    mixed = [np.rot90(meadow(), quarters) for quarters in (1, 2)] * 6
    with pytest.raises(CitynavError, match=r"not clear which way is up: give --rotate 90"):
        pictures_of(recording_of({"a": mixed}))


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_photographs_without_tags_are_turned(tmp_path, imported, quarters):
    city = imported(folder_of(tmp_path / "in", np.rot90(meadow(), quarters)), field_of_view=80)
    assert_shows(city, meadow(), lens_of(96, 64, 80))


@pytest.mark.parametrize(
    ("rolled_deg", "quarters", "tagged_deg"), [(180, 0, 0), (90, 0, 0), (0, 0, 180), (0, 1, 0)]
)
def test_spheres_are_turned(tmp_path, imported, rolled_deg, quarters, tagged_deg):
    sphere = meadow(512, 256)
    stored = np.rot90(patch_of(sphere, WHOLE, Band(512, 256), Tilt(0, rolled_deg)).rgb, quarters)
    folder = folder_of(tmp_path / "in", stored, roll_deg=tagged_deg)
    assert_shows(imported(folder, field_of_view=360), sphere, WHOLE)


def test_a_video_that_lost_its_display_matrix_is_turned(tmp_path, imported):
    with av.open(str(tmp_path / "walk.mp4"), "w") as file:
        stream = file.add_stream("libx264", 1, {"crf": "5"}, width=64, height=96)
        for _ in range(5):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(meadow())))
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    points = "".join(
        f'<trkpt lat="{lat}" lon="{lng}"><time>2025-03-02T09:00:0{second}Z</time></trkpt>'
        for second, (lat, lng) in enumerate(places())
    )
    (tmp_path / "walk.gpx").write_text(f"<gpx><trk><trkseg>{points}</trkseg></trk></gpx>")
    city = imported(tmp_path / "walk.mp4", field_of_view=80, start_time="2025-03-02T09:00:00Z")
    assert_shows(city, meadow(), lens_of(96, 64, 80))


def bag_of(bag, rgb, roll_deg=None):
    if roll_deg is not None:
        bag.tf("base_link", "camera_link", (0, 0, roll_deg))
    for second, place in enumerate(places()):
        bag.picture(second, rgb, "/camera/image_raw", "camera_link")
        bag.fix(second, *place)
    return bag.save()


@pytest.mark.parametrize(("quarters", "roll_deg"), [(2, None), (0, 180), (2, 180), (1, 0)])
def test_a_bags_pictures_overrule_its_tf(tmp_path, new_bag, imported, quarters, roll_deg):
    bag, rgb = new_bag(tmp_path), np.rot90(meadow(), quarters)
    bag.info("/camera/camera_info", rgb.shape[1::-1], 60)
    lens = Lens(96, 64, (60, 0, 47.5, 0, 60, 31.5, 0, 0, 1))
    assert_shows(imported(bag_of(bag, rgb, roll_deg)), meadow(), lens)


@pytest.mark.parametrize("rotate", [0, 90])
def test_rotate_overrules_the_pictures_and_tf(tmp_path, new_bag, imported, rotate):
    rgb = meadow(64, 64)[::-1]
    city = imported(bag_of(new_bag(tmp_path), rgb, 180), field_of_view=80, rotate=rotate)
    assert_shows(city, np.ascontiguousarray(np.rot90(rgb, -rotate // 90)), lens_of(64, 64, 80))


def test_rotate_takes_only_quarter_turns_and_only_recordings(tmp_path, imported, village):
    with pytest.raises(CitynavError, match="rotate must be 0, 90, 180 or 270"):
        imported(tmp_path, rotate=45)
    arguments = [str(village.path), str(tmp_path / "out"), "--rotate", "0"]
    assert "--rotate does not apply" in str(CliRunner().invoke(import_, arguments).exception)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_lens_sees_what_the_rolled_one_did(quarters):
    distortion = -0.1, 0.02, 0.03, -0.02, 0, 0, 0, 0, 0.02, 0.01, -0.03, 0, 0.01, -0.02
    lens = Lens(96, 64, (70, 0, 42, 0, 64, 35, 0, 0, 1), "rational_polynomial", distortion)
    rgb = np.dstack(np.meshgrid(np.arange(96), np.arange(64))).astype(np.float32)
    rolled = Photograph(rgb, lens, Tilt(5, 90 * quarters + 4))
    rays = np.dstack([*np.meshgrid(*[np.linspace(-0.3, 0.3, 5)] * 2), np.ones((5, 5))])

    def seen_by(rgb, lens, tilt):
        pixels = through_lens(tilted(rays, tilt), lens)[0] * lens[:2] - 0.5
        return cv2.remap(rgb, pixels.astype(np.float32), None, cv2.INTER_LINEAR)

    assert (result := turned(rolled, quarters)).tilt == Tilt(5, 4)
    assert abs(seen_by(*result) - seen_by(*rolled)).max() < 0.05


def test_a_camera_upside_down_teaches_the_same_path(pavement):
    drive = pavement.drive((30, 44))
    hung = drive._replace(rgb=drive.rgb[:, ::-1, ::-1])
    right = pavement.city(pavement.bag(drive), origin=pavement.origin).paths().keyframes
    found = pavement.city(pavement.bag(hung), origin=pavement.origin, rotate=180).paths().keyframes
    assert np.allclose(found.poses, right.poses) and np.array_equal(found.jpegs, right.jpegs)


def test_a_bags_flat_pictures_of_a_spheres_shape_are_refused(tmp_path, new_bag, imported):
    rgb = meadow(128, 64)
    rgb[:, :20] = 20
    bag = bag_of(new_bag(tmp_path), rgb)
    with pytest.raises(CitynavError, match="edges do not meet: give --field-of-view"):
        imported(bag)
    assert_shows(imported(bag, field_of_view=360), rgb, WHOLE)


def test_options_for_a_new_recording_leave_an_extended_city_alone(tmp_path, imported):
    old = imported(folder_of(tmp_path / "old", meadow(), heading_deg=0), field_of_view=80)
    new = folder_of(tmp_path / "new", meadow()[::-1, ::-1], heading_deg=200)
    city = imported([old.path, new], field_of_view=80, heading="travel", rotate=180)
    visits = [city, *map(open_city, city.visit_folders)]
    keyframes = [each.keyframes() for each in visits]
    bearings_deg = np.concatenate([each.poses.bearing_deg for each in keyframes])
    assert Counter(bearings_deg.round() % 360) == {0: 5, 90: 5}
    assert all(
        rgb[0, 0, 2] > 200
        for each in keyframes
        for rgb, *_ in map(each.__getitem__, range(len(each)))
    )


@pytest.mark.parametrize("suffix", ["fit", "tcx", "nmea", "gpx"])
def test_a_track_is_no_source(tmp_path, imported, suffix):
    (track := tmp_path / f"ride.{suffix}").write_text("$GPRMC,1,2,3")
    with pytest.raises(CitynavError, match=f"a {suffix.upper()} track.*as GPX, with --track"):
        imported(track)
