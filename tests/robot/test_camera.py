import cv2
import numpy as np
import pytest

from citynav.city.cameras.patches import Lens
from citynav.city.projection import Projector
from citynav.robot.camera import CameraSettings, ChangeDetector, cut_view, picture_fault
from citynav.robot.odometry import Pose
from citynav.robot.simulator import SimulatedBase, SimulatorSettings

RNG = np.random.default_rng(0)
PINHOLE = CameraSettings(field_of_view_deg=90)


def painted(rays):
    """A world whose colour is a smooth function of direction: right, down, ahead `[..., 3]`."""
    unit = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    return np.rint(128 + 120 * np.sin(unit * [7, 9, 11])).astype(np.uint8)


def photograph(lens):
    pixels = np.stack(np.meshgrid(np.arange(lens.width), np.arange(lens.height)), -1)
    model = cv2.fisheye if lens.distortion_model == "equidistant" else cv2
    flat = model.undistortPoints(
        pixels.reshape(-1, 1, 2).astype(float),
        np.reshape(lens.matrix, (3, 3)),
        np.array(lens.distortion or [0.0] * 4),
    )
    return painted(np.dstack([flat.reshape(pixels.shape), np.ones(pixels.shape[:2])]))


def error(view):
    side = np.tan(np.radians(30)) * (np.arange(84) - 41.5) / 42
    true = painted(np.dstack([*np.meshgrid(side, side), np.ones((84, 84))]))
    return np.abs(view.astype(int) - true).mean()


OFF_CENTRE = (150.0, 0, 170.0, 0, 160.0, 110.0, 0, 0, 1)


@pytest.mark.parametrize(
    "lens",
    [
        Lens(320, 240, OFF_CENTRE),
        Lens(320, 240, OFF_CENTRE, "plumb_bob", (-0.2, 0.05, 0.002, -0.001, 0.0)),
        Lens(320, 240, OFF_CENTRE, "equidistant", (0.0, 0.0, 0.0, 0.0)),
        Lens.ideal(480, 240, 110),
    ],
)
def test_any_calibrated_camera_gives_the_same_sixty_degrees(lens):
    picture = photograph(lens)
    view, coverage = cut_view(picture, PINHOLE, lens.checked())
    assert error(view) < 1 and coverage == 1
    assert error(cut_view(picture, PINHOLE).view) > 5
    halved = cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    assert error(cut_view(halved, PINHOLE, lens.checked()).view) < 1


def test_the_field_of_view_stands_in_for_a_calibration():
    picture = photograph(Lens.ideal(320, 240, 100))
    assert error(cut_view(picture, CameraSettings(field_of_view_deg=100)).view) < 1


def test_a_narrow_camera_says_how_much_it_covers():
    _, coverage = cut_view(np.zeros((180, 320, 3), np.uint8), CameraSettings(field_of_view_deg=60))
    assert coverage == pytest.approx(9 / 16, abs=0.01)


@pytest.mark.parametrize("forward_deg", [0, -75, 180])
def test_a_sphere_is_cut_as_a_citys_panorama_is(forward_deg):
    right, down = np.meshgrid(
        np.radians(np.arange(720) - 359.5) / 2, np.radians(np.arange(360) - 179.5) / 2
    )
    level = np.cos(down)
    sphere = painted(np.dstack([level * np.sin(right), np.sin(down), level * np.cos(right)]))
    expected = Projector(sphere[None], np.zeros(1)).views(np.array([0]), np.array([forward_deg]))
    view, _ = cut_view(
        sphere, CameraSettings(projection="equirectangular", forward_deg=forward_deg)
    )
    assert np.abs(view.astype(int) - expected[0]).mean() < 1


@pytest.mark.parametrize(
    ("lens", "cause"),
    [
        (Lens(320, 240, (0.0,) * 9), "not calibrated"),
        (Lens(320, 240, (np.nan,) * 9), "not finite"),
        (Lens(320, 240, OFF_CENTRE, "mystery", (0.1,)), "mystery"),
    ],
)
def test_a_useless_calibration_is_refused(lens, cause):
    with pytest.raises(ValueError, match=cause):
        lens.checked()


@pytest.mark.parametrize("size", [(120, 160), (720, 1280)])
@pytest.mark.parametrize(
    ("low", "high", "fault"),
    [(0, 1, "black"), (0, 12, "black"), (255, 256, "blank"), (0, 256, "noise")],
)
def test_a_picture_of_nothing_is_named(size, low, high, fault):
    frame = RNG.integers(low, high, (*size, 3)).astype(np.uint8)
    assert picture_fault(cut_view(frame, CameraSettings(field_of_view_deg=90)).view) == fault


def test_no_street_is_taken_for_one_even_by_night(town, night):
    for city in (town, night):
        views = city.views(np.arange(len(city.graph)), RNG.uniform(0, 360, len(city.graph)))
        assert not any(map(picture_fault, views))


def filmed(base, noise_levels, rng):
    """Through a camera that vibrates, whose exposure flickers and whose sensor has noise."""
    shake = np.column_stack([np.eye(2), rng.normal(0, 0.3, 2)])
    frame = cv2.warpAffine(base.picture(), shake, (160, 120), borderMode=cv2.BORDER_REPLICATE)
    frame = rng.normal(frame * rng.normal(1, 0.02), noise_levels).clip(0, 255).astype(np.uint8)
    return cut_view(frame, CameraSettings(), base.lens).view


@pytest.mark.parametrize(("day", "noise_levels"), [(1, 1.5), (1, 8), (4, 4)])
def test_a_real_cameras_noise_is_no_motion_and_a_few_decimetres_are(town, day, noise_levels):
    base, rng = SimulatedBase(town, SimulatorSettings(day=day), (0, 0), 0), np.random.default_rng(0)
    for node in (9, 60, 150):
        base.pose, detector = Pose.at(town.graph.xy_m[node], node), ChangeDetector()
        changes = []
        for motion in [*[(0, 0, 0)] * 6, (0.4, 0, 0), (0, 0, 0.05)]:
            base.pose = base.pose.then(Pose(*motion))
            changes.append(detector.has_changed(filmed(base, noise_levels, rng)))
        assert changes == [True, *[False] * 5, True, True]
