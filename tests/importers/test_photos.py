import json
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from citynav.city.cameras.pictures import decode_band
from citynav.errors import CitynavError
from citynav.importers.importing import import_city


def save(path, rgb, place=(48.0, 7.0), direction_deg=None, second=0, **xmp):
    exif = Image.Exif()
    gps = exif.get_ifd(IFD.GPSInfo)
    for tag, value, letters in zip((2, 4), place, ("NS", "EW"), strict=False):
        minutes, seconds = divmod(abs(value) * 3600, 60)
        gps[tag], gps[tag - 1] = (*divmod(minutes, 60), seconds), letters[int(value < 0)]
    if direction_deg is not None:
        gps[GPS.GPSImgDirection] = direction_deg
    taken = datetime(2024, 12, 31, 23, 59) + timedelta(seconds=second)
    exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = f"{taken:%Y:%m:%d %H:%M:%S}"
    tags = "".join(f"<g:{name}>{value}</g:{name}>" for name, value in xmp.items())
    packet = f'<x xmlns:g="http://ns.google.com/photos/1.0/panorama/">{tags}</x>'.encode()
    Image.fromarray(rgb).save(path, "JPEG", exif=exif, xmp=packet, quality=95)


def test_a_town_survives_a_round_trip(drive, tmp_path, imported, assert_is_the_village):
    names = np.random.default_rng(0).permutation(len(drive))
    for second, (name, frame) in enumerate(zip(names, drive, strict=True)):
        save(tmp_path / f"{name}.JPG", frame.rgb, frame[:2], frame.heading_deg, second)
    assert_is_the_village(imported(tmp_path))


@pytest.mark.parametrize("place", [(40.7, -74.01), (-33.9, 151.2), (-0.5, -0.25), (35.7, 139.7)])
def test_every_hemisphere(tmp_path, sphere, imported, place):
    save(tmp_path / "a.jpg", sphere(), place, 0)
    graph = imported(tmp_path).graph
    assert (graph.lat_deg[0], graph.lng_deg[0]) == pytest.approx(place, abs=1e-7)


def test_a_position_in_xmp_alone(tmp_path, sphere, imported):
    tags = {"GPSLatitude": "33,54.0S", "GPSLongitude": "18,24,36E", "GPSImgDirection": "905/10"}
    save(tmp_path / "a.jpg", sphere(), (), **tags)
    graph = imported(tmp_path).graph
    assert [*graph.lat_deg, *graph.lng_deg, *graph.heading_deg] == pytest.approx(
        [-33.9, 18.41, 90.5]
    )


@pytest.mark.parametrize(
    ("direction_deg", "pose_deg", "how", "expected_deg"),
    [
        (349, 0, {}, 349),
        (0, 67, {}, 67),
        (None, 67, {}, 67),
        (0, None, {}, 90),
        (0, None, {"heading": "recorded"}, 0),
        (None, None, {}, 90),
        (None, 0, {}, 90),
        (None, 0, {"heading": "recorded"}, 0),
        (349, 0, {"heading": "travel", "heading_offset": 180}, 270),
    ],
)
def test_whose_heading_counts(
    tmp_path, sphere, imported, direction_deg, pose_deg, how, expected_deg
):
    xmp = {} if pose_deg is None else {"PoseHeadingDegrees": pose_deg}
    for n in (8, 9, 10):
        save(tmp_path / f"{n}.jpg", sphere(), (1, n * 1e-4), direction_deg, **xmp)
    assert imported(tmp_path, **how).graph.heading_deg == pytest.approx(expected_deg, abs=0.01)


@pytest.mark.parametrize("left", [300, 600])
def test_a_downsized_part_of_the_sphere_lies_where_it_belongs(
    tmp_path, sphere, imported, dot_in_view, left
):
    turn_deg = (left + 150) / 2 - 180
    part = np.roll(sphere(turn_deg, 12), -left, axis=1)[130:200, :250]
    sizes = {"CroppedAreaLeft": left, "CroppedAreaTop": 130, "CroppedAreaImageWidth": 250}
    sizes |= {"CroppedAreaImageHeight": 70, "FullPanoWidth": 720, "FullPanoHeight": 360}
    tags = {f"{name}Pixels": 10 * size for name, size in sizes.items()}
    save(tmp_path / "a.jpg", part, PoseHeadingDegrees=144, **tags)
    assert dot_in_view(imported(tmp_path), 0, 144 + turn_deg) == pytest.approx([0, 12], abs=0.6)


def test_what_cannot_serve_is_skipped_counted_and_named(tmp_path, sphere, imported, caplog):
    noise = np.random.default_rng(0).integers(256, size=(100, 200, 3), dtype=np.uint8)
    for n in range(3):
        save(tmp_path / f"good{n}.jpg", noise, (48, 7 + n * 1.4e-4), 90, second=n)
    (tmp_path / "good1.jpg").write_bytes((tmp_path / "good1.jpg").read_bytes()[:-2000])
    save(tmp_path / "flat.jpg", noise[:, :150], direction_deg=0)
    save(tmp_path / "zero.jpg", noise, (0, 0), 0)
    save(tmp_path / "pole.jpg", noise, (95, 7), 0)
    save(tmp_path / "lost.jpg", noise, (), 0)
    save(tmp_path / "holiday.jpg", noise, (41, 2), 0)
    save(tmp_path / "alone.jpg", noise, (48.1, 7), second=99)
    (tmp_path / "notes.txt").write_text("Tuesday")
    city = imported(tmp_path)
    assert city.graph.ids.tolist() == ["good0.jpg", "good2.jpg"] and len(city.graph.edges) == 1
    assert json.loads((city.path / "city.json").read_text())["skipped"] == {
        "flat pictures": ["flat.jpg"],
        "no position": ["lost.jpg"],
        "not pictures of a known format": ["notes.txt"],
        "bad coordinates": ["pole.jpg", "zero.jpg"],
        "over 50 km from the others": ["holiday.jpg"],
        "no heading, and no travel to take one from": ["alone.jpg"],
        "damaged pictures": ["good1.jpg"],
    }
    assert "skipped 2 (bad coordinates): pole.jpg, zero.jpg" in caplog.text


@pytest.mark.filterwarnings("ignore:Truncated File Read")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_a_cut_picture_is_refused_or_whole(tmp_path, outcomes_of_cuts, name):
    path = tmp_path / name
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype="u1")).save(path)
    size = path.stat().st_size
    sizes = [*range(0, size, size // 12), size - 3]
    errors, bands = outcomes_of_cuts(path, sizes, lambda: decode_band(path))
    assert errors and all(np.array_equal(band, decode_band(path)) for band in bands)


@pytest.fixture
def short_walk(tmp_path, sphere):
    for n in range(3):
        save(tmp_path / f"{n}.jpg", sphere(width=128), (48, 7 + n * 1.4e-4), 90, n)
    return tmp_path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_picture_beyond_the_limit_is_skipped(short_walk, imported, png_claiming, caplog):
    (short_walk / "vast.png").write_bytes(png_claiming(18_900, 9_450))
    assert len(imported(short_walk).graph) == 3
    assert "(larger than the 178 megapixels allowed): vast.png" in caplog.text


@pytest.mark.parametrize("limit", ["importers.photos.folder.MAX_FILES", "city.build.MAX_NODES"])
def test_too_many_are_refused_before_any_is_decoded(short_walk, imported, monkeypatch, limit):
    monkeypatch.setattr(f"citynav.{limit}", 2)
    monkeypatch.delattr("citynav.importers.photos.photo.Photo.decode")
    with pytest.raises(CitynavError, match=r"more than the 2 (files )?allowed"):
        imported(short_walk)


def test_photographs_have_no_other_day(short_walk, imported):
    with pytest.raises(CitynavError, match=r"--day does not apply .* has photographs"):
        imported(short_walk, day=1)


def test_a_city_among_the_photographs_is_no_part_of_the_next(short_walk, caplog):
    first = import_city(short_walk, short_walk / "cities" / "first")
    save(first.path / "preview.jpg", np.full((64, 128, 3), 9, np.uint8), (48, 7.001), 90)
    second = import_city(short_walk, short_walk / "second")
    assert second.fingerprint == first.fingerprint and "skipped" not in caplog.text
    with pytest.raises(CitynavError, match="already exists"):
        import_city(short_walk, short_walk)


def test_linked_folders_are_read_once(tmp_path, sphere, imported):
    for name in ("walks", "elsewhere"):
        (tmp_path / name).mkdir()
    for n in range(2):
        save(tmp_path / "walks" / f"{n}.jpg", sphere(), (48, 7 + n * 1.4e-4), 90, n)
        save(tmp_path / "elsewhere" / f"{n}.jpg", sphere(), (48.001, 7 + n * 1.4e-4), 90, n)
    (tmp_path / "walks" / "current").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "walks" / "loop").symlink_to(tmp_path / "walks")
    assert len(imported(tmp_path / "walks").graph) == 4


def test_a_folder_with_nothing_usable_says_why(tmp_path, sphere, imported):
    save(tmp_path / "cat.jpg", sphere()[:, :400])
    with pytest.raises(CitynavError, match=r"no usable panorama.*flat pictures.*cat\.jpg"):
        imported(tmp_path)


def test_the_gopro_pictures_show_one_scene_at_one_bearing(real_data, imported):
    city = imported(real_data / "photos" / "gopro_max_sequence", spacing=0)
    assert city.graph.heading_deg == pytest.approx([349.1, 11.2, 1.5, 350.4, 356.5], abs=0.1)
    # The camera's own headings are some 20 degrees astray, so only the quarter can be checked.
    quarters_deg = np.arange(4) * 90.0
    views = [city.views(np.full(4, node), quarters_deg).astype(int) for node in range(5)]
    for here, there in pairwise(views):
        assert (
            np.argmin([abs(np.roll(there, turn, axis=0) - here).mean() for turn in range(4)]) == 0
        )


def test_fine_detail_survives_in_a_city_for_large_views(tmp_path, imported):
    stripes = np.zeros((1344, 2688, 3), np.uint8)
    stripes[:, np.arange(2688) % 8 < 4] = 255
    for n in range(2):
        save(tmp_path / f"{n}.jpg", stripes, (48, 7 + n * 1.4e-4), 90, n)
    fine = imported(tmp_path, view_size_px=224).panoramas
    assert fine.shape == (2, 252, 1344, 3)
    assert fine.std() > 120 and imported(tmp_path).panoramas.std() < 60
