"""Tables of poses as other programs write them."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.errors import CitynavError
from citynav.importers.photos.folder import read_photos
from citynav.importers.photos.poses import read_poses
from citynav.importers.source import Reading, Skipped

ORIGIN = (52.0, 4.0)


@pytest.fixture
def shots(tmp_path):
    def read(text, table="poses.csv", files=("a1.jpg", "a2.jpg"), **how):
        for file in (tmp_path / name for name in files):
            file.parent.mkdir(exist_ok=True)
            Image.new("RGB", (32, 16), "grey").save(file)
        (tmp_path / table).write_text(text)
        return read_photos(tmp_path, Reading(**how)).shots

    return read


@pytest.mark.parametrize(
    "text",
    [
        "SourceFile,GPSLatitude,GPSLongitude,GPSImgDirection\n"
        "./a2.jpg,-33.5001,-70.25,181.5\n./a1.jpg,-33.5,-70.25,180\n",
        "SourceFile,FileName,FOV,GPSLatitude,GPSLongitude,GPSImgDirection\n"
        """{folder}/a2.jpg,a2.jpg,6 deg,"33 deg 30' 0.36"" S","70 deg 15' 0.00"" W",181.5\n"""
        """{folder}/a1.jpg,a1.jpg,6 deg,"33 deg 30' 0.00"" S","70 deg 15' 0.00"" W",180\n""",
        "SourceFile,GPS:GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef,GPSImgDirection\n"
        "a1.jpg,33.5,S,70.25,West,180\na2.jpg,33.5001,S,70.25,West,181.5\nnotes.txt,-,-,-,-,-\n",
    ],
)
def test_exiftools_csv(shots, tmp_path, text):
    found = shots(text.format(folder=tmp_path.name))
    assert [shot.name for shot in found] == ["a1.jpg", "a2.jpg"]
    expected = np.array([(-33.5, -70.25, 180), (-33.5001, -70.25, 181.5)])
    assert [shot[3:6] for shot in found] == pytest.approx(expected, abs=1e-7)


def test_exiftools_times_and_magnetic_north(shots):
    first, second = shots(
        "SourceFile,DateTimeOriginal,GPSLatitude,GPSLongitude,GPSImgDirection,GPSImgDirectionRef\n"
        "a1.jpg,2024:05:06 10:00:09,47.6,-122.3,20,Magnetic North\n"
        "a2.jpg,2024:05:06 10:00:02,47.6001,-122.3,20,True North\n"
    )
    assert first.time_s - second.time_s == 7
    assert (first.heading_deg, second.heading_deg) == pytest.approx((35.1, 20), abs=0.3)


# A zone's middle meridian has the easting 500 km, and 45 degrees are 4,982,950.4 m up it.
@pytest.mark.parametrize(
    ("projection", "xy", "place"),
    [
        ("EPSG:4326", "9 45", (45, 9)),
        ("+proj=longlat +datum=WGS84 +no_defs", "-120.5 45", (45, -120.5)),
        ("WGS84 UTM 32N", "500000 4982950.4", (45, 9)),
        ("EPSG:25832", "500000\t4982950.4", (45, 9)),
        ("wgs84 utm 19s", "500000 5017049.6", (-45, -69)),
        ("EPSG:32719", "500000 5017049.6", (-45, -69)),
        ("+proj=utm +zone=19 +south +ellps=WGS84 +units=m", "500000 5017049.6", (-45, -69)),
    ],
)
def test_opendronemaps_geo_txt(shots, projection, xy, place):
    rows = f"a1.jpg {xy} 198.6 -30 90 0 2.5 5 by the gate\na2.jpg {xy} 198.6 0 0 0 2.5 5\n"
    first, second = shots(f"{projection}\n{rows}", "geo.txt", ("images/a1.jpg", "images/a2.jpg"))
    assert (first.lat_deg, first.lng_deg) == pytest.approx(place, abs=1e-5)
    assert (first.heading_deg, first.error_m) == (330, 2.5) and np.isnan(second.heading_deg)


@pytest.mark.parametrize("how", [{}, {"origin": ORIGIN}])
def test_x_and_y_of_a_gis_are_degrees(shots, how):
    found = shots("X,Y,file\n4.1,52.2,a1.jpg\n4.1002,52.2,a2.jpg\n", **how)
    assert [shot[3:5] for shot in found] == [(52.2, 4.1), (52.2, 4.1002)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("EPSG:2154\na1.jpg 652000 6862000\n", "must be EPSG:4326 or a UTM zone"),
        ("+proj=utm +zone=32 +ellps=intl\na1.jpg 500000 5e6\n", "must be EPSG:4326 or a UTM"),
        ("EPSG:4326\na1.jpg 35.6 139.7\n", "line 2: .* x must be the longitude"),
        ("WGS84 UTM 32N\na1.jpg 9.1 45.2\n", "line 2: .* outside the projection"),
        ("file,x,y\na1.jpg,35.6,139.7\na2.jpg,35.6001,139.7\n", "call them lat and lng"),
        ("file,x,y\na1.jpg,500000,5000000\n", "if they are UTM, list them in a geo.txt"),
        ("Bild,Breite,Länge\na1.jpg,52.1,4.1\n", r"a header must name file \(or filename,"),
        ("SourceFile,GPSLatitude,Make\na1.jpg,52.1,X\nb.txt,,\n", "has no column GPSLongitude"),
        ("file,lat,lng,time\na1.jpg,52.1,4.1,06/05/2024 10:00\n", "line 2: time is '06/05"),
        ("file,lat (rad),lng (rad)\na1.jpg,0.9,0.1\n", r"convert lat \(rad\) and lng \(rad\) to"),
        ("file,x_km,y_km\na1.jpg,0.9,0.1\n", "convert x_km and y_km to degrees or metres"),
        ("file,lat,lng\na1.jpg,0.9,0.1\na2.jpg,0.900001,0.1\n", "look like radians"),
        ("file,x,y\na1.jpg,0,0\na2.jpg,0.01,0\n", "convert kilometres or radians"),
        ("file,lat,lng,yaw\na1.jpg,52.1,4.1,1.5\n", "column yaw .* call it heading_deg"),
        ("# t e n u w i j k\n0.5 0 0 0 1 0 0 0\n", "unknown names; TUM's are timestamp tx"),
        ("t, e, n, u, w, i, j, k\n0.5,0,0,0,1,0,0,0\n", "unknown names; TUM's are timestamp tx"),
        ("t e n u w i j k\n0.5 0 0 0 1 0 0 0\n", "a header must name timestamp"),
        ("0.5 0 0 0 0 0 0 0\n", "line 1: .* hold no rotation"),
        ("0.5 0 0 0 0 0 0 1\n", "has 1 poses for 2 pictures"),
        ("0.5 0 0 0 0 0 0 1\n1.5 0 0 -9 0 0 0 1\n", "faces backward or has y up"),
    ],
)
def test_what_is_ambiguous_or_unknown_is_refused(shots, text, message):
    with pytest.raises(CitynavError, match=message):
        shots(text, origin=ORIGIN)


@pytest.mark.parametrize(
    ("header", "fourth", "how", "expected_deg"),
    [
        ("", [31.5] * 8, {}, None),
        ("", [31.5] * 8, {"heading": "recorded"}, [31.5] * 8),
        ("", [88] * 8, {}, [88] * 8),
        ("", [10, 200] * 4, {}, [10, 200] * 4),
        ("file,lat,lng,alt\n", [31.5] * 8, {}, [90] * 8),
    ],
)
def test_an_unnamed_fourth_column_that_blank_pictures_cannot_check(
    tmp_path, imported, header, fourth, how, expected_deg
):
    for n in range(8):
        Image.new("RGB", (64, 32), "grey").save(tmp_path / f"{n}.jpg")
    rows = [f"{n}.jpg,52,{4 + n / 5000},{number}\n" for n, number in enumerate(fourth)]
    (tmp_path / "poses.csv").write_text(header + "".join(rows))
    if expected_deg is None:
        with pytest.raises(CitynavError, match="may be a heading or an altitude"):
            imported(tmp_path)
    else:
        assert imported(tmp_path, **how).graph.heading_deg == pytest.approx(expected_deg, abs=0.1)


def test_kilometres_from_zero_are_not_taken_for_degrees(shots):
    with pytest.raises(CitynavError, match="convert kilometres"):
        shots("file,x,y\na1.jpg,0,0\na2.jpg,0.01,0\n")


def test_a_table_in_a_subfolder_is_not_passed_over(shots):
    with pytest.raises(CitynavError, match="only at the top of a source"):
        shots("file,lat,lng\na1.jpg,52,4\n", "monday/poses.csv", ["monday/a1.jpg"])


OPTICAL = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # a camera's axes in a robot's
UPRIGHT = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])  # east, north and up in a camera's world


def drive(turn_deg):
    """Places `[N, 3]`, a robot's axes `[N, 3, 3]` and headings, from north and turning right."""
    headings_deg = np.linspace(0, turn_deg, 12)
    axes = Rotation.from_euler("z", 90 - headings_deg[:, None], degrees=True).as_matrix()
    return np.cumsum(5 * axes[..., 0], axis=0), axes, headings_deg


def tum(times_s, places_m, axes):
    rows = np.c_[times_s, places_m, Rotation.from_matrix(axes).as_quat()]
    return "".join(" ".join(f"{number:.6f}" for number in row) + "\n" for row in rows)


def assert_is_the_drive(found, places_m, headings_deg):
    xy_m = LocalFrame(*ORIGIN).to_xy_m(*np.array([shot[3:5] for shot in found]).T)
    assert xy_m == pytest.approx(places_m[:, :2], abs=0.01)
    assert abs(wrap_deg([shot.heading_deg for shot in found] - headings_deg)).max() < 0.01


@pytest.mark.parametrize("turn_deg", [0, 20, 200])
@pytest.mark.parametrize(
    ("world", "body"), [(np.eye(3), np.eye(3)), (np.eye(3), OPTICAL), (UPRIGHT, OPTICAL)]
)
def test_a_tum_trajectory_in_each_convention(shots, turn_deg, world, body):
    places_m, axes, headings_deg = drive(turn_deg)
    times_s = 1_600_000_000.25 + np.arange(12)
    text = tum(times_s, places_m @ world.T, world @ axes @ body)
    files = [f"rgb/{time_s + 0.01:.6f}.png" for time_s in times_s[::2]]
    found = shots("# timestamp tx ty tz qx qy qz qw\n" + text, files=files, origin=ORIGIN)
    assert_is_the_drive(found, places_m[::2], headings_deg[::2])


def test_a_camera_that_looks_sideways_is_told_by_the_axis_of_its_turns(shots):
    places_m, axes, headings_deg = drive(120)
    to_the_left = Rotation.from_euler("z", 90, degrees=True).as_matrix()
    text = tum(np.arange(12) / 10, places_m @ UPRIGHT.T, UPRIGHT @ axes @ to_the_left @ OPTICAL)
    found = shots(text, files=[f"{n}.png" for n in range(12)], origin=ORIGIN)
    assert_is_the_drive(found, places_m, headings_deg - 90)


def test_a_cameras_tilt_in_a_level_world(tmp_path):
    places_m, axes, _ = drive(90)
    down_and_right = Rotation.from_euler("YX", [20, 5], degrees=True).as_matrix()
    text = tum(np.arange(12), places_m, axes @ down_and_right @ OPTICAL)
    (path := tmp_path / "poses.txt").write_text(text)
    poses = read_poses(path, ["7.png"], (), Reading(origin=ORIGIN), Skipped())
    assert poses.rows["7.png"]["tilt"] == pytest.approx((-20, 5), abs=0.01)


def test_a_kitti_trajectory_places_the_first_camera(shots):
    places_m, axes, headings_deg = drive(100)
    matrices = UPRIGHT @ np.dstack([axes @ OPTICAL, places_m])
    text = "".join(" ".join(f"{n:e}" for n in matrix.ravel()) + "\n" for matrix in matrices)
    files = [f"image_{camera}/{n:06}.png" for camera in (0, 1) for n in range(12)]
    found = shots(text, "poses.txt", files, origin=ORIGIN)
    assert [shot.name for shot in found] == files[:12]
    assert_is_the_drive(found, places_m, headings_deg)
