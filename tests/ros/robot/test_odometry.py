"""The transform from the map to the odometry's frame, in real messages of tf2_msgs."""

import ctypes
import sys
from pathlib import Path

import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Odometry

from citynav.city.geodesy import yaw_rad_of
from citynav.robot.odometry import Pose
from citynav.ros.interfaces.messages import header, write_pose
from citynav.ros.robot.odometry import MapToOdom, OdometryListener

pytestmark = pytest.mark.system


@pytest.fixture
def tf_message(tf2_msgs, monkeypatch):
    """A running process takes no new LD_LIBRARY_PATH, so the libraries are loaded here."""
    if tf2_msgs:
        libraries, packages = (
            tf2_msgs[name].split(":")[0] for name in ("LD_LIBRARY_PATH", "PYTHONPATH")
        )
        for library in sorted(Path(libraries).glob("*.so")):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        monkeypatch.syspath_prepend(packages)
    from tf2_msgs.msg import TFMessage

    yield TFMessage
    del sys.modules["tf2_msgs"]


def test_it_completes_the_tree_until_another_node_does(probe, tf_message, monkeypatch):
    monkeypatch.setattr("citynav.ros.robot.odometry._LISTENING_S", 0.0)
    odometry, heard = OdometryListener(probe), probe.collect(tf_message, "/tf")
    transform = MapToOdom(probe, "map", "auto", odometry)
    wheels, on_map, reading = probe.connected(Odometry, "odom"), Pose(5, -3, 2), Pose(1, 2, 0.5)
    others, sent = probe.connected(tf_message, "/tf"), []

    def tick(parent, child):
        sent.append(message := Odometry(header=header(probe.now_s(), "wheels")))
        write_pose(message.pose.pose, reading)
        wheels.publish(message)
        theirs = TransformStamped(header=header(probe.now_s(), parent), child_frame_id=child)
        others.publish(tf_message(transforms=[theirs]))
        transform.publish(on_map)

    def ours():
        return [each.transforms[0] for each in heard if each.transforms[0].transform.translation.x]

    base = probe.every(0.05, lambda: tick("wheels", "base_link"))
    probe.until(lambda: len(ours()) > 10)
    stamped = ours()[-1]
    assert (stamped.header.frame_id, stamped.child_frame_id) == ("map", "wheels")
    shift, turn = stamped.transform.translation, stamped.transform.rotation
    assert Pose(shift.x, shift.y, yaw_rad_of(turn)).then(reading) == pytest.approx(on_map)

    base.cancel()
    probe.every(0.05, lambda: tick("map", "wheels"))  # as AMCL would
    for _ in range(2):
        heard.clear()
        probe.until(lambda: len(heard) > 10)
    assert not ours()
