"""Folders of photographs as recordings: their shots, their patches and what they skip."""

import math
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from citynav.city.view_sizes import DEFAULT_BAND, Band
from citynav.errors import CitynavError
from citynav.importers.importing import import_city
from citynav.importers.photos.folder import read_photos
from citynav.importers.source import Reading

NOON = datetime(2024, 5, 6, 12)
FLAT = np.full((48, 64, 3), 90, np.uint8)
LENS = {Base.FocalLengthIn35mmFilm: 26}
M_PER_DEG = 111_195


def world(rays):
    """A smooth colour for each direction `[..., 3]`: east, north and up."""
    return (128 + 120 * rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.uint8)


def sphere_rays(width=256):
    turn, up = np.meshgrid(
        ((np.arange(width) + 0.5) / width - 0.5) * math.tau,
        (0.5 - (np.arange(width // 2) + 0.5) / (width // 2)) * math.pi,
    )
    return np.dstack([np.sin(turn) * np.cos(up), np.cos(turn) * np.cos(up), np.sin(up)])


def flat_rays(width, height, field_deg):
    x, y = np.meshgrid(np.arange(width) - (width - 1) / 2, np.arange(height) - (height - 1) / 2)
    return np.dstack([x, 0 * x + width / 2 / math.tan(math.radians(field_deg / 2)), -y])


def posed(rays, heading_deg=0, pitch_deg=0, roll_deg=0):
    """By GPano's definition: Rz(-heading) Rx(pitch) Ry(roll)."""
    angles = np.radians([-heading_deg, pitch_deg, roll_deg])
    (cz, cx, cy), (sz, sx, sy) = np.cos(angles), np.sin(angles)
    z = np.array([[cz, -sz, 0], [sz, cz, 0], [0, 0, 1]])
    x = np.array([[1, 0, 0], [0, cx, -sx], [0, sx, cx]])
    y = np.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]])
    return rays @ (z @ x @ y).T


SPHERE = world(sphere_rays())


def save(path, rgb=SPHERE, north_m=0, second=0, gps=(), exif=(), **xmp):
    """None leaves a tag out."""
    tags = Image.Exif()
    taken = None if second is None else f"{NOON + timedelta(seconds=second):%Y:%m:%d %H:%M:%S}"
    place = {1: "N", 2: (48, 0, north_m / M_PER_DEG * 3600), 3: "W", 4: (7, 0, 0)}
    for ifd, told in (
        (IFD.GPSInfo, place | dict(gps)),
        (IFD.Exif, {Base.DateTimeOriginal: taken} | dict(exif)),
    ):
        for tag, value in told.items():
            if value is not None:
                is_main = ifd == IFD.Exif and tag in (Base.Orientation, Base.Model, Base.Artist)
                (tags if is_main else tags.get_ifd(ifd))[tag] = value
    packet = "<x " + " ".join(f'{name}="{value}"' for name, value in xmp.items()) + "/>"
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = "HEIF" if path.suffix == ".HEIC" else "JPEG"
    Image.fromarray(rgb).save(path, kind, exif=tags.tobytes(), xmp=packet.encode(), quality=95)


def fix_at(second):
    moment = NOON + timedelta(hours=-2, seconds=second)
    time = (moment.hour, moment.minute, moment.second)
    return {GPS.GPSDateStamp: f"{moment:%Y:%m:%d}", GPS.GPSTimeStamp: time}


def read(folder, **how):
    return read_photos(folder, Reading(**how))


def names(recording):
    return [shot.name for shot in recording.shots]


def assert_shows_the_world(recording, span_deg=360, band=DEFAULT_BAND):
    patch = next(recording.decoders(names(recording)[:1]))[1](band)
    top = (band.width_px // 2 - band.height_px) // 2
    true = world(sphere_rays(band.width_px))[top : top + band.height_px]
    assert abs(patch.rgb.astype(int) - true)[patch.seen].mean() < 2
    assert patch.seen[band.height_px // 2].mean() * 360 == pytest.approx(span_deg, abs=3)


@pytest.mark.parametrize(
    "table",
    [
        "file,lat,lng,heading_deg\nb.jpg,1.5,2,90\nin/a.jpg,1.6,2,\n",
        "b.jpg,1.5,2,90\nin/a.jpg,1.6,2,\n",
        "\ufeff# me\r\nLon;Lat;Heading (deg);Image\r\n2;1,5;-270;B.JPG\r\n2;1,6;;.\\in\\a.jpg\r\n",
        "# file lat lng heading\nb 1.5 2 90\na.jpg 1.6 2 nan\n",
    ],
)
def test_poses_override_tags_and_give_the_order(tmp_path, table):
    for name in ("in/a.jpg", "b.jpg"):
        save(tmp_path / name, world(flat_rays(96, 48, 70)), gps={GPS.GPSImgDirection: 5})
    (tmp_path / "poses.csv").write_text(table)
    recording = read(tmp_path, field_of_view=70)
    first, second = recording.shots
    assert names(recording) == ["b.jpg", "in/a.jpg"] and first[1:3] == second[1:3]
    assert first[3:6] == (1.5, 2, 90) and second.lat_deg == 1.6 and math.isnan(second.heading_deg)
    assert_shows_the_world(recording, 70)


def test_poses_in_metres_with_every_column(tmp_path):
    save(tmp_path / "a.jpg", world(posed(flat_rays(96, 96, 80), 0, 6, -9)))
    (tmp_path / "poses.csv").write_text(
        "file,x,y,time,pitch_deg,roll_deg,camera,field_of_view_deg\n"
        "a.jpg,0,100,1970-01-01T01:00:07+01:00,6,-9,nose,80\n"
    )
    with pytest.raises(CitynavError, match="--origin"):
        read(tmp_path)
    (shot,) = (recording := read(tmp_path, origin=(10, 20))).shots
    assert (shot.time_s, shot.camera, shot.lng_deg) == (7, "nose", pytest.approx(20))
    assert (shot.lat_deg - 10) * M_PER_DEG == pytest.approx(100, abs=1)
    assert_shows_the_world(recording, 80)


def test_rows_and_pictures_that_do_not_match_are_named(tmp_path):
    for name in ("in/a.jpg", "in/b.jpg", "in/c.jpg", "out.jpg"):
        save(tmp_path / name)
    table = tmp_path / "in" / "poses.csv"
    table.write_text("file,lat,lng\na.jpg,1,2\na.jpg,3,4\ngone.jpg,1,2\n../out.jpg,1,2\nc.jpg,,\n")
    recording = read(tmp_path / "in")
    assert [(shot.lat_deg, shot.span_deg) for shot in recording.shots] == [(1, 360)]
    assert recording.skipped == {
        "rows of poses.csv that repeat a file": ["a.jpg"],
        "rows of poses.csv whose file is missing": ["gone.jpg"],
        "rows of poses.csv whose file is outside its folder": ["../out.jpg"],
        "no position in poses.csv": ["c.jpg"],
        "pictures with no row in poses.csv": ["b.jpg"],
    }
    table.write_text("file,lat,lng\na.jpg,91,2\n")
    with pytest.raises(CitynavError, match="line 2: lat is '91'"):
        read(tmp_path / "in")


SENSOR = {Base.FocalLength: 18, Base.FocalPlaneXResolution: 6000 / 24 * 25.4}
SENSOR |= {Base.ExifImageWidth: 6000, Base.ExifImageHeight: 4000}


@pytest.mark.parametrize(
    ("size", "exif", "how", "field_deg"),
    [
        ((60, 40), {Base.FocalLengthIn35mmFilm: 18}, {}, 90),
        ((64, 32), {Base.FocalLengthIn35mmFilm: 18}, {}, 90),
        ((64, 48), LENS, {}, 67.3),
        ((64, 48), LENS | {Base.Orientation: 6}, {}, 53.1),
        ((64, 48), LENS | {Base.DigitalZoomRatio: 2}, {}, 36.8),
        ((64, 48), {Base.FocalLengthIn35mmFilm: 52, Base.DigitalZoomRatio: 2}, {}, 36.8),
        ((60, 40), SENSOR, {}, 67.4),
        ((64, 48), LENS, {"field_of_view": 100}, 100),
        ((64, 48), {}, {"field_of_view": 190}, 190),
        ((64, 32), LENS, {"field_of_view": 360}, 360),
    ],
)
def test_the_field_of_view(tmp_path, size, exif, how, field_deg):
    told = exif | {Base.Artist: "Ada"}
    save(tmp_path / "a.jpg", FLAT[: size[1], : size[0]], gps={31: 4.5}, exif=told)
    (shot,) = read(tmp_path, **how).shots
    assert (shot.span_deg, shot.error_m, shot.credit) == (
        pytest.approx(field_deg, abs=0.1),
        4.5,
        "Ada",
    )


def test_an_unknown_field_of_view_is_asked_for(tmp_path):
    save(tmp_path / "a.jpg", FLAT, exif={Base.FocalLength: 4})
    with pytest.raises(CitynavError, match=r"--field-of-view.*a\.jpg"):
        read(tmp_path)


@pytest.mark.parametrize("pattern", ["{side}/{n}.jpg", "{n}_{side}.jpg", "{n}/{side}.jpg"])
@pytest.mark.parametrize("heading_deg", [None, 10])
def test_a_rig_shares_a_track(tmp_path, pattern, heading_deg):
    for n in range(4):
        for side in ("front", "left"):
            path = tmp_path / pattern.format(side=side, n=n)
            save(path, FLAT, 10 * n, 5 * n, {GPS.GPSImgDirection: heading_deg}, LENS)
        save(tmp_path / "later" / f"{n}.jpg", FLAT, 10 * n, 5000 + 5 * n, exif=LENS)
    shots = read(tmp_path).shots
    rig = [shot for shot in shots if "later" not in shot.name]
    assert len(rig) == 8 and len({s.track for s in rig}) == 1 and len({s.track for s in shots}) == 2
    assert {(s.camera, s.mount_deg) for s in rig} == {("front", 0), ("left", 270)}
    assert heading_deg is None or {shot.heading_deg for shot in rig} == {10, 280}


@pytest.mark.parametrize(
    "layout",
    [
        "front right back left up down",
        "pz px nz nx py ny",
        "pz nx nz px py ny",
        "f r b l u d",
        ".4../3012/.5..",
        ".4./301/.5./.6.",
        "012345",
        "134502",
        "1/3/4/5/0/2",
    ],
)
def test_a_cube_map_is_one_whole_patch(tmp_path, layout):
    poses = [(0, 0), (90, 0), (180, 0), (270, 0), (0, 90), (0, -90), (180, 0, 180)]
    faces = [world(posed(flat_rays(48, 48, 90), *pose)) for pose in poses]
    if " " in layout:
        faces[4] = np.rot90(faces[4])
        for word, face in zip(layout.split(), faces, strict=False):
            save(tmp_path / f"place1_{word}.jpg", face)
    else:
        rows = [[0 * faces[0] if c == "." else faces[int(c)] for c in r] for r in layout.split("/")]
        save(tmp_path / "a.jpg", np.vstack([np.hstack(row) for row in rows]))
    recording = read(tmp_path)
    assert len(recording.shots) == 1 and not recording.skipped
    assert_shows_the_world(recording, band=Band(256, 112))


@pytest.mark.parametrize(("pitch_deg", "roll_deg"), [(0, 180), (17, -121), (-8, 5)])
def test_a_tilted_sphere_is_levelled(tmp_path, pitch_deg, roll_deg):
    rgb = world(posed(sphere_rays(), 0, pitch_deg, roll_deg))
    save(tmp_path / "a.jpg", rgb, PosePitchDegrees=pitch_deg, PoseRollDegrees=roll_deg)
    assert_shows_the_world(read(tmp_path))


def test_a_level_sphere_is_not_levelled_again(tmp_path, caplog):
    street = SPHERE.copy()
    street[44:84, np.arange(256) % 40 < 20] = 30
    save(tmp_path / "a.jpg", street, PoseRollDegrees=9)
    patch = next(read(tmp_path).decoders(["a.jpg"]))[1](Band(256, 48))
    with Image.open(tmp_path / "a.jpg") as stored:
        assert np.array_equal(patch.rgb, np.asarray(stored)[40:88])
    assert "level already" in caplog.text


def test_a_gimbal_tilts_flat_pictures_and_not_spheres(tmp_path):
    gimbal = {"GimbalPitchDegree": "-10.0", "GimbalRollDegree": "+0.0", "GimbalYawDegree": "-90"}
    save(tmp_path / "flat" / "a.jpg", world(posed(flat_rays(64, 64, 70), 0, -10)), **gimbal)
    save(tmp_path / "sphere" / "a.jpg", ProjectionType="equirectangular", **gimbal)
    assert_shows_the_world(flat := read(tmp_path / "flat", field_of_view=70), 70)
    assert_shows_the_world(read(tmp_path / "sphere"))
    assert flat.shots[0].heading_deg == 270


def test_files_beside_the_panoramas_are_named_for_what_they_are(tmp_path):
    x, y = np.meshgrid(np.arange(256) % 128 - 63.5, np.arange(128) - 63.5)
    twins = SPHERE * (np.hypot(x, y) < 63)[..., None]
    expected = {
        "unstitched fisheye pictures": {"a1.insp": SPHERE, "360_1.jpg": twins},
        "raw files": {"a1.DNG": SPHERE},
        "thumbnails or previews": {"a1.THM": SPHERE, "thumbs/a1.jpg": SPHERE},
        "hidden files, trash or a file manager's thumbnails": dict.fromkeys(
            ["._a1.jpg", "@eaDir/a1.jpg/x.jpg", ".Trash-1000/a0.jpg"], SPHERE
        ),
        "depth maps or masks": {"a1_depth.jpg": SPHERE, "masks/a1.jpg": SPHERE},
        "copies of other pictures": {
            "a1 (1).jpg": SPHERE,
            "a1-edited.jpg": SPHERE // 2,
            "0web/x.jpg": SPHERE[::2, ::2],
        },
        "flat pictures": {"cat.jpg": FLAT},
    }
    for files in [{"a1.jpg": SPHERE}, *expected.values()]:
        for name, rgb in files.items():
            save(tmp_path / name, rgb, exif=LENS if rgb is FLAT else {})
    recording = read(tmp_path)
    assert names(recording) == ["a1.jpg"]
    assert {why: set(each) for why, each in recording.skipped.items()} == {
        why: set(files) for why, files in expected.items()
    }


@pytest.mark.parametrize(
    ("gps", "why"),
    [
        ({1: None, 3: None}, "lack GPSLatitudeRef and GPSLongitudeRef"),
        ({3: ""}, "lack GPSLongitudeRef"),
        ({2: (IFDRational(0, 0),) * 3}, "0/0"),
        ({GPS.GPSStatus: "V"}, "GPSStatus is void"),
        (fix_at(-3600), "much older"),
        (fix_at(10) | {2: (48, 0, 20 / M_PER_DEG * 3600)}, "much older"),
    ],
)
def test_a_position_that_cannot_be_believed_is_named(tmp_path, gps, why):
    for n in range(3):
        save(tmp_path / f"{n}.jpg", SPHERE, 10 * n, 5 * n, fix_at(5 * n))
    save(tmp_path / "x.jpg", SPHERE, 40, 60, gps)
    ((reason, skipped),) = read(tmp_path).skipped.items()
    assert why in reason and skipped == ["x.jpg"]


def test_doubtful_tags_that_still_serve(tmp_path, caplog):
    gps = {4: (7, 30, IFDRational(0, 0)), GPS.GPSStatus: "V", 17: 20, GPS.GPSTrack: 99}
    save(tmp_path / "a" / "a.jpg", gps=gps)
    assert read(tmp_path / "a").shots[0][3:6] == (48, -7.5, 20)
    assert "void GPSStatus" in caplog.text
    save(tmp_path / "b" / "a.jpg", gps={GPS.GPSTrack: 99})
    assert read(tmp_path / "b").shots[0].heading_deg == 99


@pytest.mark.parametrize(
    "clock_s", [lambda n: None, lambda n: 0, lambda n: 5 * n - 3600 * (n >= 4), lambda n: 5 * n]
)
def test_the_receiver_corrects_the_clock(tmp_path, clock_s):
    for n in range(8):
        save(tmp_path / f"{n}.jpg", SPHERE[::8, ::8], 10 * n, clock_s(n), fix_at(5 * n))
    assert np.diff([shot.time_s for shot in read(tmp_path).shots]).tolist() == [5] * 7


@pytest.mark.parametrize("second", [None, 0])
@pytest.mark.parametrize("shuffled", [False, True])
def test_without_times_the_names_count_only_if_they_give_a_walk(tmp_path, second, shuffled):
    order = np.random.default_rng(0).permutation(20) if shuffled else range(20)
    for n, name in enumerate(order):
        save(tmp_path / f"{name}.jpg", SPHERE[::8, ::8], 10 * n, second)
    assert [math.isnan(shot.time_s) for shot in read(tmp_path).shots] == [shuffled] * 20


def test_real_folders(real_data):
    walk = read(real_data / "walks" / "night_right", field_of_view=70)
    assert len(walk.shots) == 200 and {shot.span_deg for shot in walk.shots} == {70}
    assert len(read(real_data / "photos" / "singles").shots) == 3


def test_a_row_of_poses_that_lacks_a_cell_does_not_shift_its_heading_into_its_place(tmp_path):
    (tmp_path / "poses.csv").write_text("file,lat,lng,heading_deg\na.jpg,1.5,2,90\nb.jpg,1.6,90\n")
    with pytest.raises(CitynavError, match="line 3: 3 values where other rows have 4"):
        read(tmp_path, field_of_view=70)


def test_poses_as_a_spreadsheet_on_another_system_saves_them(tmp_path):
    for name in ("cafe\u0301.jpg", "%b.jpg"):
        save(tmp_path / name)
    (tmp_path / "poses.csv").write_text(
        "File name,Latitude (deg),Longitude [°],Time (UTC),Camera\n"
        "caf\xe9.jpg,1.5,2,45418.5,Nose\n// left here, then right\n"
        "%b.jpg,1.6,2,45418.500023148,nose\n"
    )
    first, second = (recording := read(tmp_path)).shots
    assert (first.lat_deg, second.lat_deg) == (1.5, 1.6) and not recording.skipped
    assert first.camera == second.camera
    assert (first.time_s, second.time_s) == pytest.approx((1714996800, 1714996802), abs=1e-3)


def test_seconds_of_the_day_are_not_a_spreadsheets_days(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        save(tmp_path / name)
    table = "file,lat,lng,time\na.jpg,1.5,2,45418.5\nb.jpg,1.6,2,45418.51\n"
    (tmp_path / "poses.csv").write_text(table)
    assert [shot.time_s for shot in read(tmp_path).shots] == [45418.5, 45418.51]


def test_poses_with_only_a_header_are_refused(tmp_path):
    (tmp_path / "poses.csv").write_text("file,lat,lng\n")
    with pytest.raises(CitynavError, match="has no rows"):
        read(tmp_path)


@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_heic_is_placed_and_turned_once(tmp_path, orientation, quarters):
    stored = np.rot90(world(flat_rays(96, 128, 53.1)), quarters)
    told = LENS | {Base.Orientation: orientation}
    save(tmp_path / "IMG_1.HEIC", stored, gps={GPS.GPSImgDirection: 40}, exif=told)
    (tmp_path / "IMG_1.MOV").write_bytes(b"a Live Photo's clip")
    (shot,) = (recording := read(tmp_path)).shots
    assert shot[3:6] == (48, -7, 40) and shot.span_deg == pytest.approx(53.1, abs=0.1)
    assert recording.skipped == {"videos, or clips of Live Photos": ["IMG_1.MOV"]}
    assert_shows_the_world(recording, 53.1)


def test_a_folder_of_live_photos_is_one_of_photographs(tmp_path, imported):
    for n in range(2):
        save(tmp_path / f"{n}.HEIC", SPHERE, 15 * n, 9 * n, {GPS.GPSImgDirection: 3})
        (tmp_path / f"{n}.MOV").write_bytes(b"a clip")
    assert imported(tmp_path).graph.ids.tolist() == ["0.HEIC", "1.HEIC"]
    for file in tmp_path.glob("*.HEIC"):
        file.write_bytes(file.read_bytes()[:40])
    with pytest.raises(CitynavError, match=r"skipped 2 \(HEIC files that cannot be decoded"):
        imported(tmp_path)


@pytest.mark.parametrize(
    "backup",
    [
        "a{}.jpg_original",
        "a{}.jpg~",
        "a{}.jpg.bak",
        "a{}.jpg.20240506",
        "a{}_original.jpg",
        "a{}.orig.jpg",
        "old_a{}.jpg",
        "Originals/a{}.jpg",
    ],
)
def test_a_backup_from_before_the_tags_were_corrected_is_skipped(tmp_path, backup):
    for n in range(3):
        save(tmp_path / f"a{n}.jpg", SPHERE, 10 * n, 5 * n)
        save(tmp_path / backup.format(n), SPHERE, 10 * n + 14, 5 * n + 3600)
    assert names(read(tmp_path)) == ["a0.jpg", "a1.jpg", "a2.jpg"]


@pytest.mark.parametrize("copy", ["a1 copy.jpg", "a1.HEIC", "tagged/a1.jpg"])
def test_a_copy_that_was_moved_is_refused_unless_it_hardly_matters(tmp_path, copy):
    save(tmp_path / "a1.jpg")
    save(tmp_path / copy, north_m=1)
    assert names(read(tmp_path)) == ["a1.jpg"]
    save(tmp_path / copy, north_m=20)
    with pytest.raises(CitynavError, match="copies of one picture, but their tags are 20 m apart"):
        read(tmp_path)


def test_other_pictures_in_a_folder_called_old_are_no_backups(tmp_path):
    save(tmp_path / "a.jpg")
    save(tmp_path / "old" / "a.jpg", np.roll(SPHERE, 90, axis=1), 20, -90_000)
    assert len(read(tmp_path).shots) == 2


@pytest.mark.parametrize(("north", "expected_deg"), [("T", 100), ("M", 115.1)])
def test_a_magnetic_heading_becomes_a_true_one(tmp_path, north, expected_deg):
    seattle = {2: (47, 37, 0), 4: (122, 21, 0)}  # where the declination was 15.1 east in 2024
    save(tmp_path / "a.jpg", gps=seattle | {GPS.GPSImgDirectionRef: north, 17: 100})
    assert read(tmp_path).shots[0].heading_deg == pytest.approx(expected_deg, abs=0.3)


def test_a_picture_whose_edges_do_not_meet_is_not_taken_for_a_sphere(tmp_path):
    save(tmp_path / "a.jpg", world(flat_rays(128, 64, 90)))
    with pytest.raises(CitynavError, match="edges do not meet; give --field-of-view"):
        read(tmp_path)
    assert read(tmp_path, field_of_view=360).shots[0].span_deg == 360


def test_a_rig_that_does_not_say_where_its_cameras_face_is_refused(tmp_path):
    for n in range(3):
        for model in ("one", "two"):
            told = LENS | {Base.Model: model}
            save(tmp_path / model / f"{n}.jpg", FLAT, 10 * n, 5 * n, exif=told)
    with pytest.raises(CitynavError, match="name their folders front, left, right or back"):
        import_city(tmp_path, tmp_path / "city")
    assert len(read(tmp_path, heading="travel").shots) == 6
