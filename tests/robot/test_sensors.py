import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

pytest.importorskip("rclpy")

from geometry_msgs.msg import Quaternion, TransformStamped
from sensor_msgs.msg import (
    CameraInfo,
    CompressedImage,
    Image,
    Imu,
    LaserScan,
    NavSatFix,
    NavSatStatus,
    PointCloud2,
    PointField,
    RegionOfInterest,
)

from citynav.city.projection import ViewSettings
from citynav.robot.safety import Beat
from citynav.robot.sensors import Sensors, SensorSettings

RGB = np.dstack([*np.meshgrid(np.arange(0, 256, 4), np.arange(0, 240, 5)), np.full((48, 64), 60)])
RGB = RGB.astype(np.uint8)


def sensors_of(topic="", **settings):
    return Sensors(SensorSettings(**{"field_of_view_deg": 90} | settings), topic)


@pytest.fixture
def sensors():
    return sensors_of()


def image(pixels, encoding, padding=0):
    rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), [(0, 0), (0, padding)])
    height, width = pixels.shape[:2]
    return Image(
        height=height, width=width, encoding=encoding, step=rows.shape[1], data=rows.tobytes()
    )


def compressed(pixels, suffix, name):
    return CompressedImage(format=name, data=cv2.imencode(suffix, pixels)[1].tobytes())


def mosaic():
    pixels = RGB[..., 1].copy()
    pixels[::2, ::2], pixels[1::2, 1::2] = RGB[::2, ::2, 0], RGB[1::2, 1::2, 2]
    return pixels


@pytest.mark.parametrize(
    "frame",
    [
        image(RGB, "rgb8", padding=5),
        image(RGB[..., ::-1].copy(), "bgr8"),
        image(cv2.cvtColor(RGB, cv2.COLOR_RGB2BGRA), "bgra8", padding=8),
        image(cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_UYVY), "yuv422"),
        image(cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_YUY2), "yuv422_yuy2", padding=2),
        image(mosaic(), "bayer_rggb8"),
        compressed(RGB[..., ::-1], ".jpg", "rgb8; jpeg compressed bgr8"),
        compressed(RGB[..., ::-1], ".png", "png"),
    ],
    ids=lambda frame: getattr(frame, "encoding", "compressed"),
)
def test_every_encoding_gives_the_same_view(sensors, frame):
    plain = sensors.see(image(RGB, "rgb8"), 0)
    assert np.abs(sensors.see(frame, 0).astype(int) - plain).mean() < 2


@pytest.mark.parametrize(
    ("frame", "now_s", "cause"),
    [
        (image(np.ones((48, 64), np.uint16), "16UC1"), 0, "depth"),
        (image(np.full((48, 64), np.nan, np.float32), "32FC1"), 0, "depth"),
        (compressed(np.ones((48, 64), np.uint16), ".png", "png"), 0, "depth"),
        (CompressedImage(format="jpeg", data=b"no picture"), 0, "unreadable"),
        (Image(encoding="rgb8"), 0, "0x0"),
        (Image(height=9, width=9, step=27, encoding="rgb8", data=bytes(99)), 0, "99 bytes"),
        (image(RGB, "rgb8"), 3, "3.0 s old"),
        (image(RGB, "rgb8"), -3, "3.0 s ahead"),
    ],
)
def test_a_useless_frame_is_skipped_with_its_cause(sensors, frame, now_s, cause):
    assert sensors.see(frame, now_s) is None
    assert cause in sensors.complaints()[0] and sensors.counts == {"camera skipped": 1}


@given(
    st.sampled_from(["rgb8", "mono8", "yuyv", "bayer_bggr8", "rgba8", ""]),
    *[st.integers(0, 5)] * 2,
    st.integers(0, 20),
    st.integers(-1, 1),
)
def test_no_frame_raises(encoding, height, width, step, extra):
    data = bytes(max(height * step + extra, 0))
    frame = Image(height=height, width=width, step=step, encoding=encoding, data=data)
    view = sensors_of().see(frame, 0)
    assert view is None or view.shape == (84, 84, 3)


def calibration(focal_px=32.0, **fields):
    """By default of `RGB`'s size, with 90 degrees across."""
    k = [focal_px, 0, 31.5, 0, focal_px, 23.5, 0, 0, 1]
    return CameraInfo(**{"width": 64, "height": 48, "k": [*map(float, k)]} | fields)


def test_an_empty_calibration_leaves_the_field_of_view(sensors):
    before = sensors.see(image(RGB, "rgb8"), 0)
    sensors.calibrate(CameraInfo())
    np.testing.assert_array_equal(sensors.see(image(RGB, "rgb8"), 0), before)
    assert not any("camera" in each for each in sensors.complaints())


@pytest.mark.parametrize("pixels", [RGB, RGB[:32]], ids=["4:3", "2:1"])
@pytest.mark.parametrize("info", [None, CameraInfo(), calibration(width=640)])
def test_no_lens_is_guessed(pixels, info):
    sensors = sensors_of(field_of_view_deg=None)
    sensors.calibrate(info)
    assert sensors.see(image(pixels, "rgb8"), 0) is None
    assert sensors.camera_fault == Beat.CAMERA_UNCALIBRATED
    assert "sensors.field_of_view_deg" in sensors.complaints()[0]


@pytest.mark.parametrize(
    ("topic", "info"),
    [
        ("image_raw", calibration()),
        (
            "image_rect_color",
            calibration(
                45.0,
                distortion_model="plumb_bob",
                d=[-0.3, 0.1, 0.0, 0.0, 0.0],
                p=[32.0, 0.0, 31.5, 0.0, 0.0, 32.0, 23.5, 0.0, 0.0, 0.0, 1.0, 0.0],
            ),
        ),
        (
            "image_raw",
            calibration(
                width=200,
                height=100,
                k=[32.0, 0.0, 41.5, 0.0, 32.0, 43.5, 0.0, 0.0, 1.0],
                roi=RegionOfInterest(x_offset=10, y_offset=20, width=64, height=48),
            ),
        ),
    ],
    ids=["plain", "rectified", "region"],
)
def test_camera_info_is_read_as_a_bags_is(sensors, topic, info):
    calibrated, frame = sensors_of(topic, field_of_view_deg=None), image(RGB, "rgb8")
    calibrated.calibrate(info)
    assert abs(calibrated.see(frame, 0).astype(int) - sensors.see(frame, 0)).max() <= 1


@pytest.mark.parametrize(
    ("model", "projection", "same_model"),
    [("fisheye", "auto", "equidistant"), ("equirectangular", "equirectangular", "")],
)
def test_a_lens_model_has_its_other_names(model, projection, same_model):
    one, other = sensors_of(field_of_view_deg=None), sensors_of(projection=projection)
    one.calibrate(calibration(distortion_model=model, d=[0.1, 0.0, 0.0, 0.0]))
    other.calibrate(calibration(distortion_model=same_model, d=[0.1, 0.0, 0.0, 0.0]))
    frame = image(RGB, "rgb8")
    assert abs(one.see(frame, 0).astype(int) - other.see(frame, 0)).max() == 0


@pytest.mark.parametrize(
    ("status", "lat_deg", "cause"),
    [
        (-1, 0.001, "no fix"),
        (-2, 0.0, "no position"),
        (0, math.nan, "no position"),
        (0, 0.0, "no position"),
    ],
)
def test_a_useless_fix_leaves_the_place_unknown(town, sensors, status, lat_deg, cause):
    assert (
        sensors.locate(NavSatFix(status=NavSatStatus(status=status), latitude=lat_deg), 0) is None
    )
    assert cause in sensors.complaints()[0]
    assert (
        np.isnan(sensors.poses(town.graph, False).xy_m).all()
        and sensors.poses(town.graph, False).node == -1
    )


@pytest.mark.parametrize("status", [0, -2])
def test_a_fix_and_an_orientation_make_a_pose(town, sensors, status):
    place = {"latitude": town.graph.lat_deg[7], "longitude": town.graph.lng_deg[7]}
    sensors.locate(NavSatFix(status=NavSatStatus(status=status), **place), 0)
    sensors.orient(Imu(orientation=Quaternion(z=1.0, w=0.0)), 0)
    assert not sensors.complaints()
    sensors.orient(Imu(orientation=Quaternion(w=math.nan)), 0)
    sensors.orient(Imu(orientation_covariance=[-1.0] + [0.0] * 8), 0)
    assert sensors.counts["imu skipped"] == 2
    assert sensors.poses(town.graph, False).node == 7 and sensors.poses(
        town.graph, False
    ).bearing_deg == pytest.approx(270)


def test_a_sliver_of_the_view_and_a_huge_quaternion_are_skipped():
    sensors = sensors_of(field_of_view_deg=15)
    assert sensors.see(image(RGB, "rgb8"), 0) is None
    sensors.orient(Imu(orientation=Quaternion(w=1e200)), 0)
    assert sensors.counts == {"camera skipped": 1, "imu skipped": 1}


@pytest.mark.parametrize("size", [(1280, 720), (5376, 2688)])
def test_a_large_jpeg_gives_the_view_of_its_full_size_pixels(sensors, size):
    blocks = np.random.default_rng(0).integers(256, size=(36, 64, 3), dtype=np.uint8)
    frame = compressed(cv2.resize(blocks, size, interpolation=cv2.INTER_CUBIC), ".jpg", "jpeg")
    whole = cv2.imdecode(np.frombuffer(frame.data, np.uint8), cv2.IMREAD_COLOR)
    expected = sensors.see(image(whole, "bgr8"), 0.0)
    assert abs(sensors.see(frame, 0.0).astype(int) - expected).mean() < 4


def test_a_large_view_keeps_a_jpegs_detail_and_a_wide_one_is_named():
    stripes = np.zeros((1344, 2688, 3), np.uint8)
    stripes[:, np.arange(2688) % 8 < 4] = 255
    stripes = np.roll(stripes, 2, axis=1)  # which a quarter of the size would turn grey
    frame = CompressedImage(format="jpeg", data=cv2.imencode(".jpg", stripes)[1].tobytes())
    assert (
        sensors_of(projection="equirectangular", view=ViewSettings(size_px=224)).see(frame, 0).std()
        > 60
    )
    sensors = sensors_of(view=ViewSettings(field_of_view_deg=100))
    sensors.see(image(RGB, "rgb8"), 0)
    assert "of the 100-degree view" in sensors.complaints()[0]


def test_frames_that_are_steadily_late_are_refused(sensors):
    frame = image(RGB, "rgb8")
    for now_s in range(10, 20):
        frame.header.stamp.sec = now_s - 1
        assert sensors.see(frame, now_s + 0.4) is None and sensors.camera_fault == Beat.CAMERA_LATE
    assert sensors.see(frame, 18.6) is not None and sensors.taken_s(frame, 18.6) == 18


def test_stamps_that_are_said_to_be_early_are_taken_and_put_right():
    sensors, frame = sensors_of(max_lag_s=1.5), image(RGB, "rgb8")
    for now_s in range(10, 20):
        frame.header.stamp.sec = now_s - 1
        assert sensors.see(frame, now_s + 0.05) is not None
        assert sensors.taken_s(frame, now_s + 0.05) == pytest.approx(now_s, abs=0.1)
    assert sensors.see(frame, 20.5) is None and "2.5 s old" in sensors.complaints()[0]


@pytest.mark.parametrize(("variance_m2", "error_m"), [(9, 3), (0, 5), (math.nan, 5), (1e6, None)])
def test_a_fix_is_as_good_as_it_declares(town, sensors, variance_m2, error_m):
    fix = NavSatFix(latitude=town.graph.lat_deg[7], longitude=town.graph.lng_deg[7])
    fix.position_covariance[4] = variance_m2
    found = sensors.locate(fix, 0)
    assert (found and found.error_m) == error_m
    assert error_m or "an error of 1,000 m" in sensors.complaints()[0]


def test_a_spheres_rectified_view_faces_the_robots_front():
    sensors = sensors_of(projection="equirectangular", forward_deg=90)
    sphere = np.zeros((400, 800, 3), np.uint8)
    sphere[:, 600:] = 200
    sensors.see(image(sphere, "rgb8"), 0)
    view, _ = sensors.rectified_view()
    assert (
        view.shape == (196, 266, 3) and (view[:, :131] == 0).all() and (view[:, 135:] == 200).all()
    )


def transform(child, xyz_m=(0, 0, 0), zyx_deg=(0, 0, 0), parent="base_link"):
    message = TransformStamped(child_frame_id=child)
    message.header.frame_id, shift, turn = (
        parent,
        message.transform.translation,
        message.transform.rotation,
    )
    shift.x, shift.y, shift.z = map(float, xyz_m)
    turn.x, turn.y, turn.z, turn.w = Rotation.from_euler("ZYX", zyx_deg, True).as_quat()
    return message


@pytest.mark.parametrize(("left_deg", "down_deg"), [(10, 0), (0, 10)])
def test_a_cameras_mount_is_the_same_from_tf_and_from_a_parameter(sensors, left_deg, down_deg):
    frame, mount = image(RGB, "rgb8"), {"ahead_m": 0.2, "left_deg": left_deg, "down_deg": down_deg}
    frame.header.frame_id = "camera_optical_frame"
    level, configured = sensors.see(frame, 0), sensors_of(camera_mount=mount)
    sensors.frames.add(transform("camera_link", (0.2, 0, 0), (left_deg, down_deg, 0)))
    sensors.frames.add(transform(frame.header.frame_id, (0, 0, 0), (-90, 0, -90), "camera_link"))
    view = sensors.see(frame, 0).astype(int)
    assert abs(view - configured.see(frame, 0)).max() <= 1
    assert sensors.rectified_view()[1].xyz_m == pytest.approx((0.2, 0, 0))
    # What is ahead lies right of the picture's middle, where it is redder, or above, less green.
    shift_px = 32 * math.tan(math.radians(10))
    expected = (4 * shift_px, 0) if left_deg else (0, -5 * shift_px)
    assert (view - level)[41:43, 41:43, :2].mean(axis=(0, 1)) == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize("body", ["base_footprint", "robot1/base_link", "chassis"])
def test_the_body_may_have_another_usual_name(sensors, body):
    frame = image(RGB, "rgb8")
    frame.header.frame_id = "camera_link"
    sensors.frames.add(transform("camera_link", (0.2, 0, 0), parent=body))
    sensors.see(frame, 0)
    is_unknown = body == "chassis"
    assert sensors.camera_mount.xyz_m[0] == (0 if is_unknown else 0.2)
    assert any("sensors.camera_mount" in each for each in sensors.complaints()) == is_unknown


def scan(ranges_m, frame="laser"):
    message = LaserScan(angle_increment=math.pi / 2, range_min=0.1, range_max=5.0, ranges=ranges_m)
    message.header.frame_id = frame
    return message


def test_a_scan_is_laid_on_the_base_and_no_mount_is_guessed(sensors):
    message = scan([2.0, 1.0, math.inf, math.nan, 0.0, -math.inf])
    assert (
        sensors.sense(message, 0) is None and sensors.lidar_beat(["scan"]) == Beat.LIDAR_UNMOUNTED
    )
    sensors.frames.add(transform("laser", (0.3, 0, 0.05), (0, 0, 180)))  # upside down
    found = sorted(sensors.sense(message, 0).round(3).tolist())
    assert found == [[0.3, -1], [0.3, -0.1], [2.3, 0]] and sensors.lidar_beat([]) == Beat.LIDAR
    configured = sensors_of(lidar_mount={"ahead_m": 0.3, "roll_deg": 180})
    assert sorted(configured.sense(message, 0).round(3).tolist()) == found


def cloud(points_m, dtype="<f4", names="xyz"):
    rows = np.pad(np.array(points_m), [(0, 0), (1, 1)]).astype(dtype)
    size, kind = rows.itemsize, PointField.FLOAT32 if rows.itemsize == 4 else PointField.FLOAT64
    fields = [PointField(name=n, offset=size * i, datatype=kind) for i, n in enumerate(names, 1)]
    shape = {"height": 1, "width": len(rows), "point_step": 5 * size, "row_step": rows.nbytes}
    return PointCloud2(fields=fields, is_bigendian=">" in dtype, data=rows.tobytes(), **shape)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8"])
def test_a_cloud_gives_what_is_neither_ground_nor_overhead(sensors, dtype):
    message = cloud([(-1, 0, 2), (0, 0.5, 2), (0, -2, 2), (math.nan,) * 3, (0, 0, 50)], dtype)
    message.header.frame_id = "depth_optical_frame"
    sensors.frames.add(transform(message.header.frame_id, (0, 0, 0.5), (-90, 0, -90)))
    assert sensors.sense(message, 0).round(3).tolist() == [[2, 1]]


def test_a_good_scan_does_not_hide_a_cloud_that_is_silent_or_unmounted(sensors):
    points = cloud([(1, 1, 1)])
    points.header.frame_id = "depth"
    sensors.sense(scan([2.0], "base_link"), 0)
    assert sensors.lidar_beat(["scan", "points"]) == Beat.LIDAR_SILENT
    sensors.sense(points, 0), sensors.sense(scan([2.0], "base_link"), 0)
    assert sensors.lidar_beat(["scan", "points"]) == Beat.LIDAR_UNMOUNTED


def cut_short():
    message = cloud([(1, 1, 1)])
    message.width = 9
    return message


@pytest.mark.parametrize(
    "message",
    [LaserScan(), PointCloud2(), cloud([(1, 1, 1)], names="xyi"), cut_short()]
    + [scan([each] * 9, "base_link") for each in (math.nan, 0.0, -math.inf)],
)
def test_a_useless_scan_or_cloud_is_not_taken_for_a_free_way(sensors, message):
    assert sensors.sense(message, 0) is None and sensors.lidar_beat([]) is None
    assert sensors.silent_lidars(["scan", "points"]) == ["points", "scan"]
    assert "skipped" in sensors.complaints()[0]
