import math

import numpy as np
import pytest
from citynav.robot.moves import Move, MoveSettings, Odometry, Velocity
from hypothesis import given
from hypothesis import strategies as st

from citynav.robot.pilot import Pilot, PilotSettings

STILL = Velocity(0, 0)
SOURCES = ("camera", "policy", "courier", "gps")


def carry_out(action, settings, yaw_rad, grip, measured):
    """Metres gone and degrees turned left by wheels that do `grip` of what they are told."""
    pose = Odometry(3.0, -4.0, yaw_rad)
    move, now_s = Move(action, settings, 0.0, pose if measured else None), 0.0
    while (velocity := move.velocity(now_s, pose)) is not None:
        assert 0 <= velocity.forward_m_s <= settings.max_speed_m_s
        assert abs(velocity.left_rad_s) <= settings.max_turn_rad_s
        length_m, turn_rad = np.multiply(velocity, grip * 0.02)
        pose = Odometry(
            pose.x_m + length_m * math.cos(pose.yaw_rad),
            pose.y_m + length_m * math.sin(pose.yaw_rad),
            math.remainder(pose.yaw_rad + turn_rad, math.tau),
        )
        now_s += 0.02
    turned_deg = math.degrees(math.remainder(pose.yaw_rad - yaw_rad, math.tau))
    return math.dist(pose[:2], (3, -4)), turned_deg, move.stalled


@given(
    action=st.integers(0, 4),
    yaw_rad=st.floats(-math.pi, math.pi),
    speed=st.floats(0.5, 3),
    turn=st.floats(0.2, 1.2),
    measured=st.booleans(),
)
def test_a_move_does_its_action_within_the_limits(action, yaw_rad, speed, turn, measured):
    settings = MoveSettings(max_speed_m_s=speed, max_turn_rad_s=turn)
    grip = 0.7 if measured else 1.0
    gone_m, turned_deg, stalled = carry_out(action, settings, yaw_rad, grip, measured)
    assert gone_m == pytest.approx(10 * (action == 0), abs=0.11) and not stalled
    assert turned_deg == pytest.approx([0, 22.5, 67.5, -22.5, -67.5][action], abs=1.6)


def test_blocked_wheels_end_the_move():
    assert carry_out(0, MoveSettings(), 0.0, 0.0, True) == (0, 0, True)


class Rig:
    """A pilot that has begun to drive forward."""

    def __init__(self):
        self.wall_s = 0.0
        self.pilot = Pilot(PilotSettings(fix_timeout_s=0.9), lambda: self.wall_s)
        self.pilot.active, self.pilot.trip = True, 1
        self.wait(0.1)
        assert self.pilot.wants_look() and not self.pilot.wants_look()
        self.pilot.take(0, self.wall_s)
        assert self.wait(2) == (1, 0)

    def wait(self, seconds, quiet=None):
        for _ in range(round(10 * seconds)):
            self.wall_s += 0.1
            for source in set(SOURCES) - {quiet}:
                self.pilot.hear(source)
            velocity = self.pilot.steer(self.wall_s)
        return velocity


@pytest.mark.parametrize("source", SOURCES)
def test_silence_stops_it_within_a_second_until_it_has_looked_again(source):
    rig = Rig()
    assert rig.wait(1, quiet=source) == STILL
    assert source in rig.pilot.hindrance and not rig.pilot.wants_look()
    assert rig.wait(1) == STILL and rig.pilot.wants_look()


@pytest.mark.parametrize(
    ("name", "value"), [("emergency", True), ("active", False), ("trip", 0), ("trip", 2)]
)
def test_a_stop_an_arrival_or_a_new_goal_ends_the_move_at_once(name, value):
    rig = Rig()
    setattr(rig.pilot, name, value)
    assert rig.pilot.steer(rig.wall_s) == STILL


def test_it_ignores_actions_without_a_goal_or_a_look():
    rig = Rig()
    rig.pilot.trip = 0
    rig.wait(0.1)
    assert rig.pilot.wants_look()
    rig.pilot.trip = 2
    rig.pilot.take(0, rig.wall_s)  # decided while there was no goal
    assert rig.wait(0.1) == STILL
    rig.pilot.take(0, rig.wall_s)
    assert rig.wait(0.1) == STILL


def test_losing_odometry_ends_a_measured_move():
    rig = Rig()
    rig.wait(10)
    rig.pilot.measure(Odometry(0, 0, 0))
    assert rig.pilot.wants_look()
    rig.pilot.take(0, rig.wall_s)
    assert rig.wait(0.5) == (1, 0)
    rig.pilot.measure(Odometry(math.nan, 0, 0))
    assert rig.wait(0.5) == STILL


def test_it_stops_off_the_streets_until_a_fix_is_back_on_them():
    rig = Rig()
    rig.pilot.hear("astray")
    assert rig.pilot.steer(rig.wall_s) == STILL and "streets" in rig.pilot.hindrance
    rig.pilot.hear("gps")
    assert rig.pilot.wants_look()


def test_three_stalls_in_a_row_end_the_trip():
    rig = Rig()
    rig.wait(10)
    for _ in range(3):
        assert rig.pilot.wants_look()
        rig.pilot.measure(Odometry(0, 0, 0))
        rig.pilot.take(1, rig.wall_s)
        while rig.wait(0.1) != STILL:
            rig.pilot.measure(Odometry(0, 0, 0))
    assert "stuck" in rig.pilot.hindrance and not rig.pilot.wants_look()
    rig.pilot.trip += 1
    assert rig.pilot.wants_look()
