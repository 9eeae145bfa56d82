import numpy as np
import pavement_world
import pytest
from scipy.spatial.transform import Rotation

from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.errors import CitynavError

ORIGIN = (46.0, 7.0)


@pytest.fixture
def bag(new_bag, tmp_path):
    return new_bag(tmp_path).drive(range(10), status=-1)


def places_m(shots):
    return LocalFrame(*ORIGIN).to_xy_m(*np.array([shot[3:5] for shot in shots]).T)


def test_odometry_needs_an_origin_and_is_carried_across_a_reset(bag, shots_of, caplog):
    for second in range(10):
        bag.pose(second, *((0, 3 * second, 90) if second < 6 else (3 * (second - 6), 0, 0)))
    with pytest.raises(CitynavError, match="poses on /odom: give --origin"):
        shots_of(bag.save())
    shots = shots_of(bag.path, origin=ORIGIN)
    np.testing.assert_allclose(places_m(shots), [(0, 3 * s) for s in range(10)], atol=1e-3)
    assert np.cos(np.radians([shot.heading_deg for shot in shots])) == pytest.approx(1)
    assert shots[0].error_m == 2 and "/odom was reset" in caplog.text


def test_a_map_is_preferred_and_its_corrections_are_kept(bag, shots_of, caplog):
    for second in range(10):
        bag.pose(second, second, 0, 0)
        bag.pose(second, 50, 50, 0, "/goal_pose", "map")
        bag.pose(second, second, 9 * (second > 4), 0, "/slam", "map")
    found_m = places_m(shots_of(bag.save(), origin=ORIGIN))
    np.testing.assert_allclose(found_m, [(s, 9 * (s > 4)) for s in range(10)], atol=1e-3)
    assert "/slam jumps" in caplog.text


def test_a_long_jump_in_a_map_is_kept_only_if_its_topic_is_named(bag, shots_of):
    for second in range(10):
        bag.pose(second, second, 20 * (second > 4), 0, "/slam", "map")
    with pytest.raises(CitynavError, match=r"/slam jumps by 20 m at 1004.0 s.*--topic /slam"):
        shots_of(bag.save(), origin=ORIGIN)
    found_m = places_m(shots_of(bag.path, origin=ORIGIN, topic=("/slam",)))
    np.testing.assert_allclose(found_m, [(s, 20 * (s > 4)) for s in range(10)], atol=1e-3)


@pytest.mark.parametrize("stands", [True, False])
def test_a_reset_after_a_silence_is_bridged_only_if_the_robot_stood(
    new_bag, tmp_path, pavement, shots_of, stands
):
    """The odometry is silent for 10 s before the corner, and then starts again from zero."""
    drive, bag = pavement.drive(), new_bag(tmp_path, is_prompt=True)
    rows = np.arange(0, len(drive.place), 2)
    rows = np.r_[rows[:20], [rows[19]] * 26, rows[20:]] if stands else rows
    for tick, row in enumerate(rows):
        zero = 0 if tick < 20 else rows[45]
        place = (drive.place[row] - drive.place[zero]) * np.exp(-1j * drive.yaw_rad[zero])
        yaw_deg = np.degrees(drive.yaw_rad[row] - drive.yaw_rad[zero])
        bag.picture(0.4 * tick, drive.rgb[row], "/image")
        if not 20 <= tick < 45:
            bag.pose(0.4 * tick, place.real, place.imag, yaw_deg)
    bag.info("/camera_info", drive.rgb.shape[2:0:-1], pavement_world.FOCAL_PX)
    if stands:
        end_m = places_m(shots_of(bag.save(), origin=ORIGIN))[-1]
        assert complex(*end_m) == pytest.approx(drive.place[rows[-1]] - drive.place[0], abs=0.1)
    else:
        with pytest.raises(CitynavError, match=r"/odom was reset between 1007.6 and 1018.*--topic"):
            shots_of(bag.save(), origin=ORIGIN)


def test_a_reset_in_a_bend_keeps_the_bend(bag, shots_of):
    """At 10 Hz, on a circle of 4 m that is driven at half a radian a second."""
    for tick in range(91):
        yaw_rad = 0.05 * (tick if tick < 40 else tick - 40)
        bag.pose(tick / 10, 4 * np.sin(yaw_rad), 4 - 4 * np.cos(yaw_rad), np.degrees(yaw_rad))
    last = shots_of(bag.save(), origin=ORIGIN)[-1]
    assert wrap_deg(last.heading_deg - 90 + np.degrees(4.5)) == pytest.approx(0, abs=0.1)


def test_all_of_tf_places_a_drive_that_extends_a_city(bag, shots_of, monkeypatch):
    monkeypatch.setattr("citynav.importers.bags.poses._SAMPLED", 3)
    for second in range(10):
        bag.tf("odom", "base_link", xy_m=(2 * second, 0), time_s=second)
    assert len(shots_of(bag.save(), extended=ORIGIN)) == 10


def test_the_map_on_tf_is_composed_with_odometry(bag, shots_of):
    bag.tf("map", "odom", (90, 0, 0), (5, 0), time_s=0)
    for second in range(10):
        bag.pose(second, 2 * second, 0, 0)
        bag.tf("odom", "base_link", xy_m=(2 * second, 0), time_s=second)
    found_m = places_m(shots_of(bag.save(), origin=ORIGIN))
    np.testing.assert_allclose(found_m, [(5, 2 * s) for s in range(10)], atol=1e-3)


def axes(*columns):
    """From the letters of where x, y and z point: East, North, Up, or West, South, Down."""
    ways = dict(zip("ENUWSD", np.vstack([np.eye(3), -np.eye(3)]), strict=True))
    return Rotation.from_matrix(np.column_stack([ways[each] for each in columns]))


def turned(axis, degrees):
    return Rotation.from_euler(axis, degrees, degrees=True)


ENU, NED, OPTICAL, OPENGL = axes(*"ENU"), axes(*"NED"), axes(*"SDE"), axes(*"SUW")
FRD, DIPPED = axes(*"ESD"), turned("y", 25) * OPTICAL


@pytest.fixture
def driven(new_bag, tmp_path, shots_of):
    """Drives east and then north. `world` and `sensor` are axes, the sensor's as it faces east."""

    def drive(world, sensor, frames=("odom", ""), east_s=15, height_m=0.0, start_m=0.0, **options):
        bag, second = new_bag(tmp_path, is_prompt=True).drive(range(30), -1), np.arange(30)
        true_m = 4.0 * np.column_stack([second.clip(max=east_s), (second - east_s).clip(min=0)])
        yaw_deg = 90.0 * (second >= east_s)
        xyz_m = world.inv().apply(np.column_stack([true_m, height_m + 0 * second])) + start_m
        for row in range(30):
            bag.pose(row, 0, 0, 0, frame=frames[0])
            odometry = bag.rows[-1][2]
            odometry.child_frame_id, pose = frames[1], odometry.pose.pose
            pose.position = bag.make("geometry_msgs/Point", *xyz_m[row])
            turn = world.inv() * turned("z", yaw_deg[row]) * sensor if sensor else ENU
            pose.orientation = bag.make("geometry_msgs/Quaternion", *turn.as_quat())
        return shots_of(bag.save(), **{"origin": ORIGIN} | options), true_m, 90 - yaw_deg

    return drive


@pytest.mark.parametrize("east_s", [2, 15, 30])
@pytest.mark.parametrize(
    ("world", "sensor", "frames"),
    [
        (NED, FRD, ("odom_ned", "base_link")),
        (NED, ENU, ("odom", "base_link")),
        (NED, FRD, ("odom", "base_link_frd")),
        (ENU, FRD, ("odom", "imu")),
        (ENU, OPTICAL, ("world", "")),
        (ENU, axes(*"USE"), ("world", "imu")),
        (OPTICAL, OPTICAL, ("world", "")),
        (OPTICAL, ENU, ("world", "base_link")),
        (OPENGL, OPENGL, ("world", "")),
        (DIPPED, DIPPED, ("world", "")),
        (turned("y", 30), turned("y", 30), ("camera_init", "body")),
    ],
)
def test_poses_in_any_axes_give_one_path(driven, world, sensor, frames, east_s):
    shots, true_m, heading_deg = driven(world, sensor, frames, east_s)
    np.testing.assert_allclose(places_m(shots), true_m, atol=0.5)
    assert abs(wrap_deg([shot.heading_deg for shot in shots] - heading_deg)).max() < 2


@pytest.mark.parametrize(
    "height_m",
    [np.arange(30.0), 300.0 * (np.arange(30) > 9), np.random.default_rng(0).normal(0, 4, 30)],
)
def test_hills_and_bad_altitudes_tilt_nothing(driven, height_m):
    shots, true_m, _ = driven(ENU, ENU, height_m=height_m)
    np.testing.assert_allclose(places_m(shots), true_m, atol=1e-3)


def test_a_path_that_is_not_level_is_refused(driven):
    with pytest.raises(CitynavError, match="/odom is not level"):
        driven(OPTICAL, None, east_s=10)


def test_utm_is_read_in_the_zone_of_the_origin(driven):
    """In zone 32, 46 N 7 E is at 345,136 m east and 5,095,992 m north, and its grid leans west."""
    shots, true_m, heading_deg = driven(
        ENU, ENU, start_m=(345_136, 5_095_992, 0), origin=(46.02, 7.03)
    )
    lean_deg = 2 * np.sin(np.radians(46))
    leaning_m = turned("z", lean_deg).apply(np.column_stack([true_m, np.zeros(30)]))[:, :2]
    np.testing.assert_allclose(places_m(shots), leaning_m, atol=1)
    off_deg = wrap_deg([shot.heading_deg for shot in shots] - heading_deg)
    assert off_deg == pytest.approx(-lean_deg, abs=0.1) and not shots[0].is_dead_reckoned


def test_far_poses_that_do_not_fit_the_origin_are_refused(driven):
    with pytest.raises(CitynavError, match=r"/odom lies 5,108 km from zero.*UTM.*18T.*--origin"):
        driven(ENU, ENU, start_m=(345_136, 5_095_992, 0), origin=(40.7, -74))


def test_an_imu_may_be_north_east_down(new_bag, tmp_path, shots_of):
    bag = new_bag(tmp_path, is_prompt=True).drive(range(2))
    for second in range(2):
        bag.imu(second, 90 - 70)  # a yaw of 70 degrees
        bag.rows[-1][2].header.frame_id = "imu_link_ned"
    assert [shot.heading_deg for shot in shots_of(bag.save())] == pytest.approx([70, 70])
