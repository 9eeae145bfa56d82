import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("rclpy")

from geometry_msgs.msg import Quaternion
from sensor_msgs.msg import (
    CameraInfo,
    CompressedImage,
    Image,
    Imu,
    NavSatFix,
    NavSatStatus,
    RegionOfInterest,
)

from citynav.city.views.projection import ViewSettings
from citynav.robot.sensors import Senses, SenseSettings

RGB = np.dstack([*np.meshgrid(np.arange(0, 256, 4), np.arange(0, 240, 5)), np.full((48, 64), 60)])
RGB = RGB.astype(np.uint8)


def senses_of(town, topic="", **settings):
    return Senses(town.graph, SenseSettings(**{"field_of_view_deg": 90} | settings), topic)


@pytest.fixture
def senses(town):
    return senses_of(town)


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
def test_every_encoding_gives_the_same_view(senses, frame):
    plain = senses.see(image(RGB, "rgb8"), 0)
    assert np.abs(senses.see(frame, 0).astype(int) - plain).mean() < 2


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
def test_a_useless_frame_is_skipped_with_its_cause(senses, frame, now_s, cause):
    assert senses.see(frame, now_s) is None
    assert cause in senses.complaints()[0] and senses.counts == {"camera skipped": 1}


@given(
    st.sampled_from(["rgb8", "mono8", "yuyv", "bayer_bggr8", "rgba8", ""]),
    *[st.integers(0, 5)] * 2,
    st.integers(0, 20),
    st.integers(-1, 1),
)
def test_no_frame_raises(town, encoding, height, width, step, extra):
    data = bytes(max(height * step + extra, 0))
    frame = Image(height=height, width=width, step=step, encoding=encoding, data=data)
    view = senses_of(town).see(frame, 0)
    assert view is None or view.shape == (84, 84, 3)


def calibration(focal_px=32.0, **fields):
    """By default of `RGB`'s size, with 90 degrees across."""
    k = [focal_px, 0, 31.5, 0, focal_px, 23.5, 0, 0, 1]
    return CameraInfo(**{"width": 64, "height": 48, "k": [*map(float, k)]} | fields)


def test_an_empty_calibration_leaves_the_field_of_view(senses):
    before = senses.see(image(RGB, "rgb8"), 0)
    senses.calibrate(CameraInfo())
    np.testing.assert_array_equal(senses.see(image(RGB, "rgb8"), 0), before)
    assert not any("camera" in each for each in senses.complaints())


@pytest.mark.parametrize("pixels", [RGB, RGB[:32]], ids=["4:3", "2:1"])
@pytest.mark.parametrize("info", [None, CameraInfo(), calibration(width=640)])
def test_no_lens_is_guessed(town, pixels, info):
    senses = senses_of(town, field_of_view_deg=None)
    senses.calibrate(info)
    assert senses.see(image(pixels, "rgb8"), 0) is None and senses.camera_state == "uncalibrated"
    assert "sensors.field_of_view_deg" in senses.complaints()[0]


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
def test_camera_info_is_read_as_a_bags_is(town, senses, topic, info):
    calibrated, frame = senses_of(town, topic, field_of_view_deg=None), image(RGB, "rgb8")
    calibrated.calibrate(info)
    assert abs(calibrated.see(frame, 0).astype(int) - senses.see(frame, 0)).max() <= 1


@pytest.mark.parametrize(
    ("model", "projection", "same_model"),
    [("fisheye", "auto", "equidistant"), ("equirectangular", "equirectangular", "")],
)
def test_a_lens_model_has_its_other_names(town, model, projection, same_model):
    one, other = senses_of(town, field_of_view_deg=None), senses_of(town, projection=projection)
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
def test_a_useless_fix_leaves_the_place_unknown(senses, status, lat_deg, cause):
    assert senses.locate(NavSatFix(status=NavSatStatus(status=status), latitude=lat_deg), 0) is None
    assert cause in senses.complaints()[0]
    assert np.isnan(senses.poses(False).xy_m).all() and senses.poses(False).node == -1


@pytest.mark.parametrize("status", [0, -2])
def test_a_fix_and_an_orientation_make_a_pose(town, senses, status):
    place = {"latitude": town.graph.lat_deg[7], "longitude": town.graph.lng_deg[7]}
    senses.locate(NavSatFix(status=NavSatStatus(status=status), **place), 0)
    senses.orient(Imu(orientation=Quaternion(z=1.0, w=0.0)), 0)
    assert not senses.complaints()
    senses.orient(Imu(orientation=Quaternion(w=math.nan)), 0)
    senses.orient(Imu(orientation_covariance=[-1.0] + [0.0] * 8), 0)
    assert senses.counts["imu skipped"] == 2
    assert senses.poses(False).node == 7 and senses.poses(False).bearing_deg == pytest.approx(270)


def test_a_sliver_of_the_view_and_a_huge_quaternion_are_skipped(town):
    senses = senses_of(town, field_of_view_deg=15)
    assert senses.see(image(RGB, "rgb8"), 0) is None
    senses.orient(Imu(orientation=Quaternion(w=1e200)), 0)
    assert senses.counts == {"camera skipped": 1, "imu skipped": 1}


@pytest.mark.parametrize("size", [(1280, 720), (5376, 2688)])
def test_a_large_jpeg_gives_the_view_of_its_full_size_pixels(senses, size):
    blocks = np.random.default_rng(0).integers(256, size=(36, 64, 3), dtype=np.uint8)
    frame = compressed(cv2.resize(blocks, size, interpolation=cv2.INTER_CUBIC), ".jpg", "jpeg")
    whole = cv2.imdecode(np.frombuffer(frame.data, np.uint8), cv2.IMREAD_COLOR)
    expected = senses.see(image(whole, "bgr8"), 0.0)
    assert abs(senses.see(frame, 0.0).astype(int) - expected).mean() < 4


def test_a_large_view_keeps_a_jpegs_detail_and_a_wide_one_is_named(town):
    stripes = np.zeros((1344, 2688, 3), np.uint8)
    stripes[:, np.arange(2688) % 8 < 4] = 255
    stripes = np.roll(stripes, 2, axis=1)  # which a quarter of the size would turn grey
    frame = CompressedImage(format="jpeg", data=cv2.imencode(".jpg", stripes)[1].tobytes())
    assert (
        senses_of(town, projection="equirectangular", view=ViewSettings(size_px=224))
        .see(frame, 0)
        .std()
        > 60
    )
    senses = senses_of(town, view=ViewSettings(field_of_view_deg=100))
    senses.see(image(RGB, "rgb8"), 0)
    assert "of the 100-degree view" in senses.complaints()[0]


def test_frames_that_are_steadily_late_are_refused(senses):
    frame = image(RGB, "rgb8")
    for now_s in range(10, 20):
        frame.header.stamp.sec = now_s - 1
        assert senses.see(frame, now_s + 0.4) is None and senses.camera_state == "late"
    assert senses.see(frame, 18.6) is not None and senses.taken_s(frame, 18.6) == 18


def test_stamps_that_are_said_to_be_early_are_taken_and_put_right(town):
    senses, frame = senses_of(town, max_lag_s=1.5), image(RGB, "rgb8")
    for now_s in range(10, 20):
        frame.header.stamp.sec = now_s - 1
        assert senses.see(frame, now_s + 0.05) is not None
        assert senses.taken_s(frame, now_s + 0.05) == pytest.approx(now_s, abs=0.1)
    assert senses.see(frame, 20.5) is None and "2.5 s old" in senses.complaints()[0]


@pytest.mark.parametrize(("variance_m2", "error_m"), [(9, 3), (0, 5), (math.nan, 5), (1e6, None)])
def test_a_fix_is_as_good_as_it_declares(town, senses, variance_m2, error_m):
    fix = NavSatFix(latitude=town.graph.lat_deg[7], longitude=town.graph.lng_deg[7])
    fix.position_covariance[4] = variance_m2
    found = senses.locate(fix, 0)
    assert (found and found.error_m) == error_m
    assert error_m or "an error of 1,000 m" in senses.complaints()[0]


def test_a_spheres_rectified_view_faces_the_robots_front(town):
    senses = senses_of(town, projection="equirectangular", forward_deg=90)
    assert senses.rectified_view() is None
    sphere = np.zeros((400, 800, 3), np.uint8)
    sphere[:, 600:] = 200
    senses.see(image(sphere, "rgb8"), 0)
    view = senses.rectified_view()
    assert (
        view.shape == (196, 266, 3) and (view[:, :131] == 0).all() and (view[:, 135:] == 200).all()
    )
