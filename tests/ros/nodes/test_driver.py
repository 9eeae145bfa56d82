"""The driver's process, with the test in the place of every other node."""

import signal

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import Twist, TwistStamped
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Bool, UInt32

from citynav.ros.bringup.processes import start_node
from citynav.ros.bringup.programs import NodeSpec
from citynav.ros.components.base_node import latched
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.parameters import DriverParameters


class Rig:
    """Answers each look with forward, which here takes minutes."""

    def __init__(self, probe, namespace, **given):
        parameters = DriverParameters(step_m=50, max_speed_m_s=0.25, **given)
        self.probe, self.process = probe, start_node(NodeSpec("driver", namespace, parameters))
        self.commands = probe.collect(TwistStamped if parameters.stamped else Twist, "cmd_vel")
        self.alive, beat = {"camera", "policy", "courier"}, probe.heart()
        probe.every(0.1, lambda: [beat(name) for name in self.alive])
        self.act, self.step = probe.publisher_of(topics.ACTION, 9), 0
        probe.create_subscription(UInt32, "ready", self.answer, 1)
        self.trips = probe.create_publisher(UInt32, "trip", latched(1))
        self.trips.publish(UInt32(data=1))

    def answer(self, ready):
        if ready.data == self.step:
            self.act(self.step, np.zeros(1))
            self.step += 1

    def until_speed(self, speed_m_s):
        def latest_m_s():
            return getattr(self.commands[-1], "twist", self.commands[-1]).linear.x

        self.probe.until(lambda: self.commands and latest_m_s() == speed_m_s)

    def stands(self, cause):
        self.probe.diagnosis("driver", cause)
        self.until_speed(0)


def test_it_publishes_zero_whenever_it_must(probe, namespace, segments_of):
    rig = Rig(probe, namespace)
    with probe.running([rig.process]):
        for source in ("camera", "policy"):
            rig.until_speed(0.25)
            rig.alive.remove(source)
            rig.stands(f"nothing from the {source}")
            rig.alive.add(source)
        for qos in (qos_profile_sensor_data, 10, latched(1)):
            rig.until_speed(0.25)
            button = probe.connected(Bool, "emergency_stop", qos)
            for pressed in (True, False):
                message = Bool(data=pressed)
                timer = probe.every(0.1, lambda b=button, m=message: b.publish(m))
                rig.stands("emergency stop") if pressed else rig.until_speed(0.25)
                timer.cancel()
        rig.trips.publish(UInt32(data=0))
        rig.stands("no goal")
        rig.trips.publish(UInt32(data=2))
        rig.until_speed(0.25)
        segments = segments_of(rig.process)
        rig.process.terminate()
        rig.until_speed(0)
        assert rig.process.wait(30) == -signal.SIGTERM
    assert segments and not any(segment.exists() for segment in segments)


def test_a_manager_switches_it_and_an_earlier_stop_holds(probe, namespace):
    button = probe.create_publisher(Bool, "emergency_stop", latched(1))
    button.publish(Bool(data=True))
    rig = Rig(probe, namespace, stamped=True, autostart=False)
    client = probe.create_client(ChangeState, "driver/change_state")

    def change(**transition):
        reply = client.call_async(ChangeState.Request(transition=Transition(**transition)))
        probe.until(reply.done)
        return reply.result().success

    with probe.running([rig.process]):
        probe.diagnosis("driver", "emergency stop")
        button.publish(Bool(data=False))
        probe.diagnosis("driver", "not active")
        assert not rig.commands and client.wait_for_service(30)
        assert not change(id=Transition.TRANSITION_ACTIVATE)
        assert change(id=Transition.TRANSITION_CONFIGURE) and change(label="activate")
        rig.until_speed(0.25)
        assert rig.commands[-1].header.frame_id == "base_link"
        assert change(label="deactivate")
        rig.stands("not active")
