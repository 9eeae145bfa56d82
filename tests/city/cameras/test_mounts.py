from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import FrameTree, angles_of, tilt_of

TO_OPTICAL_DEG = -90, 0, -90  # as in every camera's URDF


def stamped(parent, child, xyz_m=(0, 0, 0), angles_deg=(0, 0, 0), quaternion=None):
    turn = quaternion or Rotation.from_euler("ZYX", angles_deg, degrees=True).as_quat()
    transform = SimpleNamespace(
        translation=SimpleNamespace(**dict(zip("xyz", xyz_m, strict=True))),
        rotation=SimpleNamespace(**dict(zip("xyzw", turn, strict=True))),
    )
    header = SimpleNamespace(frame_id=parent)
    return SimpleNamespace(header=header, child_frame_id=child, transform=transform)


@pytest.fixture
def tree():
    tree = FrameTree()
    tree.add(stamped("odom", "base_link", (50, 60, 0), (33, 0, 0)))
    tree.add(stamped("/base_link", "/mast", (0.2, 0, 0.5), (90, 0, 0)))
    tree.add(stamped("mast", "camera_link", (0.1, 0, 0), (-80, 15, 0)))
    tree.add(stamped("camera_link", "camera_optical", angles_deg=TO_OPTICAL_DEG))
    tree.add(stamped("camera_link", "camera", angles_deg=TO_OPTICAL_DEG))
    tree.add(stamped("base_link", "laser", (-0.3, 0, 0), (180, 0, 0)))
    return tree


@pytest.mark.parametrize("frame", ["camera_link", "/camera_optical", "camera"])
def test_a_camera_has_one_mount_whichever_frame_its_driver_names(tree, frame):
    mount = tree.camera_mount(frame, "base_link")
    np.testing.assert_allclose(mount.xyz_m, (0.2, 0.1, 0.5), atol=1e-9)
    np.testing.assert_allclose(angles_of(mount.turn), (10, 15, 0), atol=1e-9)
    assert tilt_of(angles_of(mount.turn)) == (-15, 0)


def test_a_point_is_carried_between_branches(tree):
    found_m = tree.mount("laser", "mast").apply(np.array([[1.0, 0, 0]]))
    np.testing.assert_allclose(found_m, [(0, 1.5, -0.5)], atol=1e-9)


def test_what_is_not_on_the_body_has_no_mount(tree):
    tree.add(stamped("odom", "other_robot"))
    tree.add(stamped("a", "b")), tree.add(stamped("b", "a"))
    for frame in ("other_robot", "odom", "unknown", "a", ""):
        assert tree.camera_mount(frame, "base_link") is None


def test_a_transform_replaces_the_last_unless_it_is_unsound(tree):
    tree.add(stamped("base_link", "laser", (1, 2, 3)))
    tree.add(stamped("base_link", "laser", (np.nan, 0, 0)))
    tree.add(stamped("base_link", "laser", quaternion=(0, 0, 0, 0)))
    np.testing.assert_allclose(tree.mount("laser", "base_link").xyz_m, (1, 2, 3))
