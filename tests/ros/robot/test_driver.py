"""The navigator's process, with the test in the place of every other node."""

import signal
from dataclasses import replace

import pytest

pytest.importorskip("rclpy")

import rclpy
from action_msgs.srv import CancelGoal
from geometry_msgs.msg import Twist
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Bool, Empty, String

from citynav.ros.node import lasting_state, latched


def test_it_publishes_zero_whenever_it_must(start_rig, probe, segments_of):
    rig = start_rig()
    rig.odometry_age_s = None
    with probe.running([rig.process]):
        rig.stands("nothing from the odometry")
        rig.odometry_age_s = 1.4
        rig.stands("driver.max_age_s")
        assert rig.pose.x_m == 0
        rig.odometry_age_s = 0
        for source in sorted(rig.alive):
            rig.drives()
            rig.alive.remove(source)
            rig.stands(f"nothing from the {source}")
            rig.alive.add(source)
        for qos in (qos_profile_sensor_data, 10, latched(1)):
            rig.drives()
            button = probe.connected(Bool, "emergency_stop", qos)
            for pressed in (True, False):
                message = Bool(data=pressed)
                timer = probe.every(0.1, lambda b=button, m=message: b.publish(m))
                rig.stands("emergency stop") if pressed else rig.drives()
                timer.cancel()
        rig.drives()
        rig.jump_m = 50
        rig.stands("jumped by 50 m")
        rig.jump_m = 0
        rig.drives()
        probe.connected(Empty, "goal_cancel").publish(Empty())
        rig.stands("no goal")
        rig.goal = "second"
        rig.drives()
        segments = segments_of(rig.process)
        rig.process.terminate()
        probe.until(lambda: rig.speed_m_s == 0)
        assert rig.process.wait(30) == -signal.SIGTERM
    assert segments and not any(segment.exists() for segment in segments)


def test_a_stop_outlasts_the_driver_and_only_its_own_release_ends_it(start_rig, probe):
    rig = start_rig(open_loop=True)
    rig.odometry_age_s = None
    with probe.running([rig.process]):
        rig.drives()
        button = probe.connected(Bool, "emergency_stop")
        button.publish(Bool(data=True))
        first = rig.status(lambda status: status["emergency"])["stop_id"]
        button.publish(Bool(data=True))
        second = rig.status(lambda status: status["stop_id"] != first)["stop_id"]
    probe.destroy_publisher(button)
    with probe.running([rig.start()]):
        driver = f"process {rig.process.pid} "
        assert rig.status(lambda status: driver in status["driver"])["stop_id"] == second
        releases = probe.create_publisher(String, "emergency_release", 10)
        timer = probe.every(0.1, lambda: releases.publish(String(data=first)))
        probe.until(releases.get_subscription_count)
        assert all(rig.status()["stop_id"] == second for _ in range(3)) and not rig.speed_m_s
        timer.cancel()
        releases.publish(String(data=second))
        rig.drives()
        rig.alive ^= {"watchdog", "watchdog stop 7"}
        assert rig.status(lambda status: status["emergency"])["stop_id"] == "7"


def test_a_damaged_record_of_the_stop_is_a_stop(start_rig, probe, namespace):
    lasting_state(f"{namespace}/emergency_stop", "driver").path.write_bytes(b"\0\0")
    rig = start_rig()
    with probe.running([rig.process]):
        rig.stands("emergency stop")
        assert rig.pose.x_m == 0


def test_a_second_driver_is_named(start_rig, fork_node, probe, namespace):
    rig = start_rig()
    elsewhere = replace(
        rig.spec, namespace=f"{namespace}/other", remaps=(f"cmd_vel:={namespace}/cmd_vel",)
    )
    with probe.running([rig.process]):
        rig.drives()
        with probe.running([fork_node(rig.spec)]) as (second,):
            rig.stands(f"process {second.pid}")
        rig.drives()
        with probe.running([fork_node(elsewhere)]):
            rig.stands(f"a second driver node, under {namespace}/other")
        rig.drives()


def test_beside_nav2_it_needs_the_monitor_and_a_stop_cancels_nav2s_goal(
    start_rig, probe, namespace
):
    options = {"silent_when_idle": True, "needs_collision_monitor": True}
    rig, cancels = start_rig(nav2_namespace=namespace, **options), []
    probe.create_service(
        CancelGoal,
        "navigate_to_pose/_action/cancel_goal",
        lambda request, reply: cancels.append(request) or reply,
    )
    probe.create_publisher(Twist, "cmd_vel_smoothed", 1)
    with probe.running([rig.process]):
        rig.stands("reaches no collision_monitor")
        assert rig.pose.x_m == 0
        monitor = rclpy.create_node("collision_monitor", namespace=namespace)
        monitor.create_subscription(Twist, "cmd_vel_smoothed", lambda _: None, 1)
        rig.drives()
        probe.connected(Empty, "goal_cancel").publish(Empty())
        rig.stands("no goal")
        rig.pushed_m_s = 0.5  # by Nav2
        for _ in range(5):
            rig.status()
        rig.commands.clear()
        assert rig.status() and not rig.commands and not cancels
        probe.connected(Bool, "emergency_stop").publish(Bool(data=True))
        probe.until(lambda: cancels and len(rig.commands) > 15)
        assert cancels[0] == CancelGoal.Request() and rig.speed_m_s == 0
        assert (status := rig.status())["stop_id"] and not status["emergency"]
        rig.pushed_m_s = 0
        rig.status(lambda status: status["emergency"])
    monitor.destroy_node()


def test_a_manager_switches_it_and_an_earlier_stop_holds(start_rig, probe):
    button = probe.create_publisher(Bool, "emergency_stop", latched(1))
    button.publish(Bool(data=True))
    rig = start_rig(stamped=True, autostart=False)
    client = probe.create_client(ChangeState, "driver/change_state")

    def change(**transition):
        reply = client.call_async(ChangeState.Request(transition=Transition(**transition)))
        probe.until(reply.done)
        return reply.result().success

    with probe.running([rig.process]):
        assert rig.status(lambda status: status["emergency"])["stop_id"]
        rig.pushed_m_s = 0.5  # by someone else, whom an inactive driver cannot stop
        assert rig.status(lambda status: not status["emergency"])["stop_id"]
        rig.pushed_m_s = 0
        button.publish(Bool(data=False))
        probe.diagnosis("driver", "not active")
        assert not rig.commands and client.wait_for_service(30)
        assert not change(id=Transition.TRANSITION_ACTIVATE)
        assert change(id=Transition.TRANSITION_CONFIGURE) and change(label="activate")
        rig.drives()
        assert rig.commands[-1].header.frame_id == "base_link"
        assert change(label="deactivate")
        rig.stands("not active")
