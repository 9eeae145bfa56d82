import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from citynav.robot.navigator import Pilot, PilotSettings
from citynav.robot.odometry import ORIGIN, Pose, Velocity, advance
from citynav.robot.particles import Estimate
from citynav.robot.routes import Route

STILL, TICK_S = Velocity(0, 0), 0.05
COVARIANCE = np.diag([2, 2, 0.04]) ** 2
BEATS = {name: name for name in ("camera", "policy", "courier", "gps", "localiser", "watchdog")}


class Rig:
    """A pilot on a base. Its policy gives the `actions`, and by default goes forward for ever."""

    def __init__(self, actions=None, **settings):
        self.wall_s = self.clock_s = 100.0
        self.settings = PilotSettings(**{"max_speed_m_s": 1, "fix_timeout_s": 0.9} | settings)
        self.pilot, self.jump = Pilot(self.settings, lambda: self.wall_s), ORIGIN
        self.pilot.interlock.active = True
        self.pilot.begin(1)
        self.actions, self.beats, self.commands = actions, dict(BEATS), []
        self.pose, self.top_m_s, self.odometry, self.clock_runs = ORIGIN, 10, "true", True

    def wait(self, seconds):
        pilot = self.pilot
        for _ in range(round(seconds / TICK_S)):
            self.wall_s += TICK_S
            self.clock_s += TICK_S * self.clock_runs
            wheels = Velocity(*np.clip(pilot.velocity, -self.top_m_s, self.top_m_s))
            if self.odometry != "frozen":
                self.pose, self.reported = advance(self.pose, wheels, TICK_S), wheels
            if self.odometry:
                pilot.measure(self.wall_s, self.pose, self.reported)
                pilot.locate(self.wall_s, Estimate(self.jump.then(self.pose), COVARIANCE))
            for beat in self.beats.values():
                pilot.hear(beat)
            self.commands.append(pilot.steer(self.clock_s))
            pilot.wants_look()
            if pilot.looking and self.actions != []:
                pilot.take(self.actions.pop(0) if self.actions else 0)
        return self.commands[-1]

    def keeps_to_its_limits(self):
        limits = self.settings
        changes = abs(np.diff([STILL, *self.commands], axis=0)).max(axis=0) / TICK_S - 1e-6
        fastest = np.abs(self.commands).max(axis=0)
        return (changes <= (limits.max_accel_m_s2, limits.max_turn_accel_rad_s2)).all() and (
            fastest <= (limits.max_speed_m_s, limits.max_turn_rad_s)
        ).all()


def driving(**settings):
    rig = Rig(**settings)
    assert rig.wait(3) == (1, 0)
    return rig


@given(
    actions=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    speed=st.floats(1, 3),
    turn=st.floats(0.4, 1.2),
    odometry=st.sampled_from(["true", None]),
)
def test_actions_are_carried_out_within_the_limits(actions, speed, turn, odometry):
    rig = Rig(list(actions), max_speed_m_s=speed, max_turn_rad_s=turn, open_loop=not odometry)
    rig.odometry = odometry
    assert rig.wait(36) == STILL and rig.keeps_to_its_limits()
    turned_rad = math.radians(sum([0, 22.5, 67.5, -22.5, -67.5][action] for action in actions))
    assert abs(math.remainder(rig.pose.yaw_rad - turned_rad, math.tau)) < math.radians(3.1)
    driven_m, steps = sum(each.forward_m_s for each in rig.commands) * TICK_S, actions.count(0)
    assert 8.4 * steps <= driven_m <= 12.2 * steps


def test_it_does_not_stop_between_steps_or_for_a_small_turn():
    rig = Rig([0, 0, 1, 0, 3, 0, 0])
    rig.wait(40)
    assert min(each.forward_m_s for each in rig.commands[40:]) > 0.9


@pytest.mark.parametrize("start", [ORIGIN, Pose(0, 4, 3.0)])
def test_a_route_is_followed_smoothly_and_fast(start):
    rig, corners_m = Rig(guide="route"), np.array([(0, 0), (60, 0), (60, 60), (0, 70)], float)
    rig.pose, line, asides_m = start, Route(corners_m), []
    rig.pilot.follow(1, Route(corners_m))
    while line.left_m > 1:
        rig.wait(1)
        asides_m.append(line.track(np.array(rig.pose[:2])))
        assert line.left_m < 3 or math.dist(rig.pilot.way_ahead[1][:2], line.ahead([2])[0]) < 0.1
    assert max(asides_m[15:]) < 2 and len(asides_m) < 181 / 0.9 and rig.keeps_to_its_limits()
    assert rig.wait(40) == STILL and "not sure" in rig.pilot.failure


def test_another_trips_route_is_not_followed():
    rig = Rig(guide="route")
    rig.pilot.follow(2, Route(np.array([(0.0, 0.0), (60, 0)])))
    assert rig.wait(1) == STILL
    rig.pilot.begin(2)
    assert rig.wait(2) == (1, 0)


@pytest.mark.parametrize(
    ("source", "beat", "cause"),
    [
        *[(source, "", f"nothing from the {source}") for source in BEATS],
        ("camera", "camera black", "black"),
        ("camera", "camera noise", "noise"),
        ("camera", "camera still", "picture is frozen"),
        ("localiser", "localiser no fix", "no position"),
        ("localiser", "localiser astray", "off the city's streets"),
        ("camera", "camera late", "sensors.max_lag_s"),
        ("camera", "camera uncalibrated", "sensors.field_of_view_deg"),
    ],
)
def test_a_fault_stops_it_within_a_second_until_it_is_over(source, beat, cause):
    rig = driving()
    rig.beats[source] = beat
    assert rig.wait(1) == STILL and cause in rig.pilot.hindrance and not rig.pilot.way_ahead
    assert rig.wait(20) == STILL and not rig.pilot.failure
    rig.beats = BEATS
    assert rig.wait(2) == (1, 0)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("odometry", None, "nothing from the odometry"),
        ("odometry", "frozen", "odometry is frozen"),
        ("clock_runs", False, "clock is frozen"),
        ("top_m_s", 0, "no progress"),
    ],
)
def test_a_faulty_base_stops_it_within_two_seconds_and_in_the_end_the_goal_fails(
    name, value, cause
):
    rig = driving()
    setattr(rig, name, value)
    assert rig.wait(1.5) == STILL and cause in rig.pilot.hindrance
    assert rig.wait(100) == STILL and cause in rig.pilot.failure
    rig.odometry, rig.clock_runs, rig.top_m_s = "true", True, 1
    assert rig.wait(2) == STILL
    rig.pilot.begin(2)
    assert rig.wait(2) == (1, 0)


def test_a_slow_base_and_one_that_was_held_go_on():
    rig = driving()
    rig.top_m_s = 0.3
    rig.wait(200)
    assert STILL not in rig.commands[10:]
    rig.top_m_s = 0
    rig.wait(8)
    rig.top_m_s = 1
    assert rig.wait(12) == (1, 0)


def test_a_lost_robot_looks_around_on_the_spot_and_then_gives_up():
    rig = driving()
    rig.beats["localiser"], place = "localiser lost", rig.pose
    assert rig.wait(TICK_S) == STILL and rig.wait(3) == (0, 0.5)
    assert rig.wait(30) == STILL and rig.pilot.failure.startswith("lost")
    assert math.dist(rig.pose[:2], place[:2]) < 0.1


def test_a_stop_is_at_once_and_fails_no_goal():
    for name, value in (("emergency", True), ("active", False)):
        rig = driving()
        setattr(rig.pilot.interlock, name, value)
        assert rig.pilot.steer(rig.clock_s) == STILL == rig.wait(100) and not rig.pilot.failure


def test_it_ignores_actions_without_a_goal_or_a_look():
    rig = Rig([])
    rig.pilot.begin(0)
    rig.wait(0.1)
    assert rig.pilot.looking
    rig.pilot.begin(2)
    rig.pilot.take(0)  # decided while there was no goal
    rig.pilot.take(0)
    assert rig.wait(1) == STILL


def test_jitter_is_neither_progress_nor_travel_and_a_long_hold_is_outlasted():
    rig, rng = driving(), np.random.default_rng(0)
    rig.top_m_s, held, travelled_m = 0, rig.pose, rig.pilot.check.travelled_m
    for _ in range(round(40 / TICK_S)):
        rig.pose = held.then(Pose(*rng.normal(0, 1e-3, 3)))
        rig.wait(TICK_S)
    assert "no progress" in rig.pilot.hindrance and rig.pilot.check.travelled_m < travelled_m + 0.5
    rig.top_m_s = 1
    assert rig.wait(22).forward_m_s == 1


@pytest.mark.parametrize(("guide", "cause"), [("policy", "no action"), ("route", "no route")])
def test_a_guide_that_lives_and_says_nothing_fails_the_goal(guide, cause):
    rig = Rig([], guide=guide)
    assert rig.wait(6) == STILL and cause in rig.pilot.hindrance
    assert rig.wait(61) == STILL and cause in rig.pilot.failure


def test_a_new_goal_frees_a_robot_whose_wheels_spun():
    rig = driving()
    rig.beats["camera"] = "camera still"
    assert rig.wait(2) == STILL
    rig.pilot.begin(2)
    assert any(rig.wait(0.3)) and rig.wait(1) == STILL


@pytest.mark.parametrize(("free_s", "goes_on"), [(0.1, False), (6, True)])
def test_a_pinned_robot_whose_picture_flickers_does_not_keep_trying(free_s, goes_on):
    rig = driving()
    for _ in range(3):
        rig.beats["camera"] = "camera still"
        assert rig.wait(2) == STILL
        rig.beats["camera"] = "camera"
        rig.wait(free_s)
    assert any(rig.wait(61)) == goes_on and bool(rig.pilot.failure) != goes_on


def test_it_never_sets_off_without_odometry():
    rig = Rig()
    rig.odometry = None
    rig.wait(5)
    assert set(rig.commands) == {STILL} and "odometry" in rig.pilot.hindrance


def test_at_its_default_speed_spinning_wheels_stop_it_within_two_seconds():
    rig = Rig(max_speed_m_s=PilotSettings().max_speed_m_s)
    assert rig.wait(3) == (0.3, 0)
    rig.beats["camera"] = "camera still"
    assert rig.wait(1.6) == STILL


@pytest.mark.parametrize("guide", ["policy", "route"])
def test_a_jump_of_the_pose_stops_it_until_a_full_turn_bears_it_out(guide):
    rig = Rig(guide=guide)
    rig.pilot.follow(1, Route(np.array([(0.0, 0.0), (200, 0)])))
    assert rig.wait(3) == (1, 0)
    rig.jump, place = Pose(50, 0, 0), rig.pose
    assert rig.wait(TICK_S) == STILL and "jumped by 50 m" in rig.pilot.hindrance
    assert rig.wait(12) == (0, 0.5) and math.dist(rig.pose[:2], place[:2]) < 0.1
    assert rig.wait(8).forward_m_s == 1


def test_a_carried_robot_that_is_slow_to_find_its_place_still_has_a_turn_to_prove_it():
    rig = driving()
    rig.beats["localiser"] = "localiser lost"
    rig.wait(23)
    rig.beats, rig.jump = BEATS, Pose(50, 0, 0)
    assert rig.wait(20).forward_m_s == 1


def test_a_cancel_holds_for_the_rest_of_its_trip():
    rig = driving()
    rig.pilot.cancel()
    assert rig.wait(1.1) == STILL == rig.wait(20) and rig.pilot.trip_travelled_m > 2
    rig.pilot.begin(2)
    assert rig.pilot.trip_travelled_m == 0 and rig.wait(2) == (1, 0)


@pytest.mark.parametrize("end", ["found", "cancel", "stop", "never"])
def test_asked_to_find_its_place_it_turns_and_does_not_drive_off(end):
    rig = Rig()
    rig.pilot.begin(0)
    rig.beats["localiser"] = "localiser lost"
    assert rig.wait(5) == STILL and rig.pilot.hindrance == "no goal"
    rig.pilot.search()
    assert rig.wait(3) == (0, 0.5) and rig.pilot.is_searching
    if end == "found":
        rig.beats = BEATS
    elif end == "cancel":
        rig.pilot.cancel()
    rig.pilot.interlock.emergency = end == "stop"
    rig.wait(30 if end == "never" else 1)
    rig.pilot.interlock.emergency = False
    assert rig.wait(3) == STILL and not rig.pilot.is_searching and rig.pose.length_m == 0
    assert ("even after looking" if end == "never" else "no goal") in rig.pilot.hindrance


def test_lost_and_off_the_streets_by_gps_it_does_not_look_around():
    rig = driving()
    rig.beats |= {"localiser": "localiser lost", "gps": "astray"}
    assert rig.wait(4) == STILL and "streets" in rig.pilot.hindrance
