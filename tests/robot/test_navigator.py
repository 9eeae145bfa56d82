"""The navigator on a simulated base, with the test in the place of its sensors and its policy."""

import math

import numpy as np
import pytest
import shapely
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from citynav.envs.waypoints import Order, Tour
from citynav.robot.controller import USUAL_RADIUS_M
from citynav.robot.navigator import DriveSettings, Navigator, TripSettings
from citynav.robot.odometry import ORIGIN, Estimate, Pose, Velocity, advance
from citynav.robot.safety import Beat, Cause

STILL, TICK_S = Velocity(0, 0), 0.05
BEATS = {name: name for name in ("camera", "policy", "gps", "localiser", "watchdog")}
PAVEMENTS = shapely.MultiLineString(
    [[(-20, -10), (20, -10), (20, 10), (-20, 10), (-20, -10)], [(0, -10), (0, 10)]]
)


class Rig:
    """Its policy gives the `actions`, and by default goes forward for ever."""

    def __init__(self, city, actions=None, goal=400, start=ORIGIN, trip=None, **drive):
        self.wall_s = self.clock_s = 100.0
        self.settings = DriveSettings(**{"max_speed_m_s": 1, "fix_timeout_s": 0.9} | drive)
        self.news, self.frame, self.jump = [], city.graph.frame, ORIGIN
        self.navigator = Navigator(
            city, TripSettings(**trip or {}), self.settings, self.news.append, (), self.wall
        )
        self.navigator.safety.active = True
        self.actions, self.beats, self.commands, self.trail = actions, dict(BEATS), [], []
        self.pose, self.top_m_s, self.odometry, self.clock_runs = start, 10, "true", True
        self.error_m, self.is_located, self.obstacles = 0.05 if city.paths() else 2, True, None
        if goal is not None:
            self.order(goal)

    def wall(self):
        return self.wall_s

    def order(self, place=400, **fields):
        place = map(float, self.frame.to_lat_lng(np.array([place.real, place.imag])))
        self.navigator.goals.follow(Tour([Order(tuple(place), **fields)]))

    def wait(self, seconds):
        navigator = self.navigator
        for _ in range(round(seconds / TICK_S)):
            self.wall_s += TICK_S
            self.clock_s += TICK_S * self.clock_runs
            wheels = Velocity(*np.clip(navigator.velocity, -self.top_m_s, self.top_m_s))
            if self.odometry != "frozen":
                self.pose, self.reported = advance(self.pose, wheels, TICK_S), wheels
            if self.odometry:
                navigator.measure(self.wall_s, self.pose, self.reported)
            if self.is_located and len(self.commands) % 4 == 0:
                covariance = np.diag([self.error_m, self.error_m, 0.04]) ** 2
                navigator.locate(self.wall_s, Estimate(self.jump.then(self.pose), covariance))
            if self.obstacles is not None:
                seen = (np.array(self.obstacles) - self.place) * np.exp(-1j * self.pose.yaw_rad)
                navigator.sense(self.wall_s, np.column_stack([seen.real, seen.imag]))
                navigator.hear(Beat.LIDAR)
            for beat in filter(None, self.beats.values()):
                navigator.hear(Beat(beat))
            self.commands.append(navigator.steer(self.clock_s))
            self.trail.append(self.place)
            navigator.wants_look()
            if navigator.is_looking and self.actions != []:
                navigator.take(self.actions.pop(0) if self.actions else 0)
        return self.commands[-1]

    def ending(self, most_s=200):
        for _ in range(most_s):
            if self.navigator.goals.trip:
                self.wait(1)
        return self.news[-1].state

    @property
    def place(self):
        return complex(*self.pose[:2])

    @property
    def fault(self):
        return self.navigator.fault.text

    @property
    def failure(self):
        return self.news[-1].reason if self.news[-1].state == "failed" else ""

    def asides_m(self, lines=PAVEMENTS):
        return shapely.distance(shapely.points(np.real(self.trail), np.imag(self.trail)), lines)

    def keeps_to_its_limits(self):
        limits = self.settings
        changes = abs(np.diff([STILL, *self.commands], axis=0)).max(axis=0) / TICK_S - 1e-6
        fastest = np.abs(self.commands).max(axis=0)
        return (changes <= (limits.max_accel_m_s2, limits.max_turn_accel_rad_s2)).all() and (
            fastest <= (limits.max_speed_m_s, limits.max_turn_rad_s)
        ).all()


def is_driving(velocity, speed_m_s=1):
    return velocity == pytest.approx((speed_m_s, 0), abs=1e-3)


@pytest.fixture
def street(make_city):
    """It runs east through the origin."""
    return make_city([(x, 0) for x in range(-400, 401, 10)])


@pytest.fixture
def rig(street):
    rig = Rig(street)
    assert is_driving(rig.wait(3))
    return rig


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    turns=st.lists(st.integers(1, 4), max_size=3),
    speed=st.floats(1, 3),
    turn=st.floats(0.4, 1.2),
    odometry=st.sampled_from(["true", None]),
)
def test_actions_are_carried_out_within_the_limits(street, turns, speed, turn, odometry):
    limits = {"max_speed_m_s": speed, "max_turn_rad_s": turn, "open_loop": not odometry}
    rig = Rig(street, [0, 0, *turns], **limits)
    rig.odometry = odometry
    assert rig.wait(36) == STILL and rig.keeps_to_its_limits()
    turned_rad = math.radians(sum([0, 22.5, 67.5, -22.5, -67.5][action] for action in turns))
    assert abs(math.remainder(rig.pose.yaw_rad - turned_rad, math.tau)) <= 0.054 * len(turns) + 1e-3
    assert abs(rig.place - 20) < 1


def test_it_does_not_stop_between_steps(street):
    rig = Rig(street)
    rig.wait(40)
    assert min(each.forward_m_s for each in rig.commands[40:]) > 0.9


@pytest.mark.parametrize("start", [Pose(-30, -30, 0), Pose(-30, -26, 3.0)])
def test_links_are_followed_smoothly_and_fast(make_city, start):
    corners_m = [(-30, -30), (30, -30), (30, 30), (-30, 30)]
    trip = {"goal_radius_m": 6}
    rig = Rig(make_city(corners_m), goal=-30 + 30j, start=start, trip=trip, guide="route")
    rig.wait(20)
    way_ahead = [complex(*each[:2]) for each in rig.navigator.way_ahead]
    assert way_ahead[0] == rig.place and abs(way_ahead[-1] - (rig.place.real + 20 - 30j)) < 0.1
    assert rig.ending(180) == "arrived" and rig.keeps_to_its_limits()
    assert rig.asides_m(shapely.LineString(corners_m))[300:].max() < 2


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
def test_a_fault_stops_it_within_a_second_until_it_is_over(rig, source, beat, cause):
    rig.beats[source] = beat
    assert rig.wait(1) == STILL and cause in rig.fault and not rig.navigator.way_ahead
    assert rig.wait(20) == STILL and not rig.failure
    rig.beats = BEATS
    assert is_driving(rig.wait(2))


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
    rig, name, value, cause
):
    setattr(rig, name, value)
    assert rig.wait(1.5) == STILL and cause in rig.fault
    assert rig.wait(100) == STILL and cause in rig.failure
    rig.odometry, rig.clock_runs, rig.top_m_s = "true", True, 1
    assert rig.wait(2) == STILL
    rig.order()
    assert is_driving(rig.wait(2))


def test_a_slow_base_and_one_that_was_held_go_on(rig):
    rig.top_m_s = 0.3
    rig.wait(200)
    assert STILL not in rig.commands[10:]
    rig.top_m_s = 0
    rig.wait(8)
    rig.top_m_s = 1
    assert is_driving(rig.wait(12))


def test_a_lost_robot_looks_around_on_the_spot_and_then_gives_up(rig):
    rig.beats["localiser"], place = "localiser lost", rig.pose
    assert rig.wait(TICK_S) == STILL and rig.wait(3) == (0, 0.5)
    assert rig.wait(30) == STILL and rig.failure.startswith("lost")
    assert math.dist(rig.pose[:2], place[:2]) < 0.1


@pytest.mark.parametrize(("name", "value"), [("emergency", True), ("active", False)])
def test_a_stop_is_at_once_and_fails_no_goal(rig, name, value):
    setattr(rig.navigator.safety, name, value)
    assert rig.navigator.steer(rig.clock_s) == STILL == rig.wait(100) and not rig.failure


def test_it_ignores_actions_without_a_goal_or_a_look(street):
    rig = Rig(street, [], goal=None)
    rig.wait(0.1)
    assert rig.navigator.is_looking
    rig.order()
    rig.navigator.take(0)  # decided while there was no goal
    rig.navigator.take(0)
    assert rig.wait(1) == STILL


def test_jitter_is_neither_progress_nor_travel_and_a_long_hold_is_outlasted(rig):
    rng = np.random.default_rng(0)
    rig.top_m_s, held, travelled_m = 0, rig.pose, rig.navigator.status().travelled_m
    for _ in range(round(40 / TICK_S)):
        rig.pose = held.then(Pose(*rng.normal(0, 1e-3, 3)))
        rig.wait(TICK_S)
    assert "no progress" in rig.fault and rig.navigator.status().travelled_m < travelled_m + 0.5
    rig.top_m_s = 1
    assert rig.wait(22).forward_m_s == 1


def test_a_policy_that_lives_and_says_nothing_fails_the_goal(street):
    rig = Rig(street, [])
    assert rig.wait(6) == STILL and "no action" in rig.fault
    assert rig.wait(61) == STILL and "no action" in rig.failure


def test_a_new_goal_frees_a_robot_whose_wheels_spun(rig):
    rig.beats["camera"] = "camera still"
    assert rig.wait(2) == STILL
    rig.order()
    assert any(rig.wait(0.3)) and rig.wait(1) == STILL


@pytest.mark.parametrize(("free_s", "goes_on"), [(0.1, False), (6, True)])
def test_a_pinned_robot_whose_picture_flickers_does_not_keep_trying(rig, free_s, goes_on):
    for _ in range(3):
        rig.beats["camera"] = "camera still"
        assert rig.wait(2) == STILL
        rig.beats["camera"] = "camera"
        rig.wait(free_s)
    assert any(rig.wait(61)) == goes_on and bool(rig.failure) != goes_on


def test_it_never_sets_off_without_odometry(street):
    rig = Rig(street)
    rig.odometry = None
    rig.wait(5)
    assert set(rig.commands) == {STILL} and "odometry" in rig.fault


def test_at_its_default_speed_spinning_wheels_stop_it_within_two_seconds(street):
    rig = Rig(street, max_speed_m_s=None)
    assert is_driving(rig.wait(3), 0.3)
    rig.beats["camera"] = "camera still"
    assert rig.wait(1.6) == STILL


@pytest.mark.parametrize("guide", ["policy", "route"])
def test_a_jump_of_the_pose_stops_it_until_a_full_turn_bears_it_out(street, guide):
    rig = Rig(street, guide=guide)
    assert is_driving(rig.wait(3))
    rig.jump, place = Pose(50, 0, 0), rig.pose
    assert rig.wait(0.2) == STILL and "jumped by 50 m" in rig.fault
    assert rig.wait(12) == (0, 0.5) and math.dist(rig.pose[:2], place[:2]) < 0.25
    assert rig.wait(12).forward_m_s == 1


def test_a_carried_robot_that_is_slow_to_find_its_place_still_has_a_turn_to_prove_it(street):
    rig = Rig(street, guide="route")
    rig.wait(3)
    rig.beats["localiser"] = "localiser lost"
    rig.wait(23)
    rig.beats, rig.jump = BEATS, Pose(50, 0, 0)
    assert rig.wait(20).forward_m_s == 1


def test_a_cancel_holds_for_the_rest_of_its_trip(rig):
    rig.navigator.cancel()
    assert rig.wait(1.1) == STILL == rig.wait(20) and rig.navigator.status().trip_travelled_m > 2
    rig.order()
    assert rig.navigator.status().trip_travelled_m == 0 and is_driving(rig.wait(2))


@pytest.mark.parametrize("end", ["found", "cancel", "stop", "never"])
def test_asked_to_find_its_place_it_turns_and_does_not_drive_off(street, end):
    rig = Rig(street, goal=None)
    rig.beats["localiser"] = "localiser lost"
    assert rig.wait(5) == STILL and rig.fault == "no goal"
    rig.navigator.search()
    assert rig.wait(3) == (0, 0.5) and rig.navigator.status().looking
    if end == "found":
        rig.beats = BEATS
    elif end == "cancel":
        rig.navigator.cancel()
    rig.navigator.safety.emergency = end == "stop"
    rig.wait(30 if end == "never" else 1)
    rig.navigator.safety.emergency = False
    assert rig.wait(3) == STILL and not rig.navigator.status().looking and rig.pose.length_m == 0
    assert ("even after looking" if end == "never" else "no goal") in rig.fault


def test_lost_and_off_the_streets_by_gps_it_does_not_look_around(rig):
    rig.beats |= {"localiser": "localiser lost", "gps": "astray"}
    assert rig.wait(4) == STILL and "streets" in rig.fault


def test_arrival_takes_several_sure_estimates(street):
    rig = Rig(street, goal=20 + 0j, guide="route")
    rig.error_m = 8
    assert rig.wait(24).forward_m_s == 0 and "not sure" in rig.fault
    rig.error_m = 2
    rig.wait(0.6)
    rig.is_located = False  # and those from before a gap do not count
    rig.wait(3)
    rig.is_located = True
    rig.wait(0.8)
    assert rig.news[-1].state == "accepted" and rig.ending(1) == "arrived"


def test_at_a_goal_of_which_it_is_never_sure_it_fails(street):
    rig = Rig(street, goal=20 + 0j, guide="route")
    rig.error_m = 8
    assert rig.ending() == "failed" and "not sure" in rig.failure


def test_a_pose_that_is_not_proven_does_not_arrive(street):
    rig = Rig(street, goal=0j, guide="route")
    rig.navigator.safety.emergency = True
    assert rig.ending(20) == "accepted"
    rig.navigator.safety.emergency = False
    assert rig.ending(30) == "arrived" and abs(rig.place) < 0.1


def test_progress_is_judged_by_metres_and_not_by_time(street):
    towards, away = (Rig(street, goal=east_m, trip={"max_detour_m": 20}) for east_m in (400, -400))
    towards.top_m_s = 0.1
    assert towards.ending(100) == "accepted"
    assert away.ending(25) == "failed" and "no progress" in away.failure


@pytest.mark.parametrize("guide", ["policy", "route"])
def test_it_does_not_enter_a_closed_street(taught_block, guide):
    rig = Rig(taught_block, goal=-20 + 0j, start=Pose(20, 0, -math.pi / 2), guide=guide)
    router = rig.navigator.router
    router.set_closed(router.stretch_at(np.array([0.0, 0.0])), True)
    router.set_closed(router.stretch_at(np.array([-20.0, 0.0])), True)
    assert rig.ending() == "failed" and "closed" in rig.failure and abs(rig.place - 20) < 0.1


@pytest.mark.parametrize(
    ("start", "door"),
    [
        (Pose(-10, -10.4, 0.3), 0 + 4j),  # a turn that no pass drove
        (Pose(12, 10.3, 0), -7 + 10j),  # it faces away
        (Pose(0.3, 3, 2), 20 + 2j),
    ],
)
def test_it_keeps_to_the_taught_paths_and_stops_at_the_door(taught_block, start, door):
    rig = Rig(taught_block, goal=door, start=start, guide="route")
    rig.wait(TICK_S)
    assert abs(rig.navigator.status().lateral_error_m) == pytest.approx(rig.asides_m()[0], abs=0.01)
    assert rig.ending() == "arrived" and abs(rig.place - door) < 0.2 and rig.keeps_to_its_limits()
    assert rig.asides_m()[200:].max() < 0.3


def test_a_path_that_was_taught_one_way_is_driven_back(make_block):
    city = make_block([-20 - 10j, 20 - 10j])
    rig = Rig(city, goal=-10 - 10j, start=Pose(5, -10, 0), guide="route")
    assert rig.ending() == "arrived" and abs(rig.place - (-10 - 10j)) < 0.2


def test_a_named_place_is_reached_facing_as_it_was_taught(taught_block):
    rig = Rig(taught_block, goal=None, start=Pose(-15, -10, 0), guide="route")
    rig.order(-5 - 10j, bearing_deg=270)
    assert rig.ending() == "arrived" and abs(rig.place - (-5 - 10j)) < 0.2
    assert math.cos(rig.pose.yaw_rad) < -0.99


def test_a_policy_chooses_the_way_and_the_path_is_kept(taught_block):
    """It goes the long way round, which no route would."""
    actions, trip = [0, 0, 0, *[2, 1, 0, 0] * 2], {"policy_radius_m": 5}
    rig = Rig(taught_block, actions, goal=1 + 10j, start=Pose(-10, -10, 0), trip=trip)
    assert rig.ending() == "arrived" and abs(rig.place - (1 + 10j)) < 0.2
    assert np.real(rig.trail).max() > 19 and rig.asides_m().max() < 0.3


def test_outside_the_corridor_it_stands_and_says_so(taught_block):
    rig = Rig(taught_block, goal=15 - 10j, start=Pose(-15, -10, 0), guide="route")
    rig.wait(5)
    rig.jump = Pose(0, 0.9, 0)
    assert rig.wait(0.2) == STILL == rig.wait(5) and rig.navigator.fault.cause == Cause.CORRIDOR
    assert rig.navigator.status().lateral_error_m == pytest.approx(0.9, abs=0.01)
    rig.jump = ORIGIN
    assert is_driving(rig.wait(2))


def test_unsure_of_the_path_it_only_looks_around(taught_block):
    rig = Rig(taught_block, goal=15 - 10j, start=Pose(-15, -10, 0), guide="route")
    rig.error_m = 0.5
    assert rig.ending() == "failed" and "not sure" in rig.failure and rig.place == -15 - 10j


@pytest.mark.parametrize(("radius_m", "state"), [(1, "refused"), (6, "accepted")])
def test_a_radius_that_cannot_be_met_is_refused(street, radius_m, state):
    [news] = Rig(street, trip={"goal_radius_m": radius_m}).news
    assert news.state == state and ("goal_radius_m" in news.reason) == (state == "refused")


def box(place):
    return list(place + np.linspace(-0.4, 0.4, 17) * 1j)


@pytest.mark.parametrize("guide", ["policy", "route"])
def test_it_waits_before_a_box_and_arrives_once_that_is_gone(taught_block, guide):
    rig = Rig(taught_block, goal=15 - 10j, start=Pose(-18, -10, 0), guide=guide)
    rig.obstacles = box(-10 - 10j)
    assert rig.wait(15) == STILL and rig.navigator.fault.cause == Cause.OBSTACLE
    assert 0.9 < -10 - rig.place.real - USUAL_RADIUS_M < 1.5
    rig.obstacles = []
    assert rig.ending() == "arrived"


@pytest.mark.parametrize("guide", ["policy", "route"])
def test_a_box_that_stays_is_gone_round_by_another_path(taught_block, guide):
    trip = {"policy_radius_m": 2}
    rig = Rig(taught_block, goal=15 - 10j, start=Pose(-5, -10, 0), trip=trip, guide=guide)
    rig.obstacles = box(8 - 10j)
    assert rig.ending() == "arrived" and abs(rig.place - (15 - 10j)) < 0.2
    assert np.imag(rig.trail).max() > 9 and rig.asides_m().max() < 0.3
    assert abs(np.subtract.outer(rig.trail, rig.obstacles)).min() > USUAL_RADIUS_M


def test_with_both_ways_blocked_it_waits_and_in_the_end_fails(taught_block):
    rig = Rig(taught_block, goal=-10j, start=Pose(-13, -10, 0), guide="route")
    rig.obstacles = box(-10 - 10j) + box(-18 - 10j)
    assert rig.ending(60) == "accepted" and rig.ending() == "failed" and "obstacle" in rig.failure


@pytest.mark.parametrize(("half_width_m", "passes"), [(0.3, True), (0.7, False)])
def test_its_footprint_decides_what_is_in_the_way(taught_block, half_width_m, passes):
    corners = [(x, y * half_width_m) for x, y in [(0.4, 1), (-0.4, 1), (-0.4, -1), (0.4, -1)]]
    rig = Rig(taught_block, goal=-10j, start=Pose(-18, -10, 0), guide="route", footprint=corners)
    rig.obstacles = [-12 - 9.45j]
    assert any(rig.wait(12)) == passes


def test_what_steps_into_its_way_stops_it_at_once_and_a_silent_lidar_too(street):
    rig = Rig(street, max_speed_m_s=None)
    rig.obstacles = []
    assert is_driving(rig.wait(3), 0.5)
    rig.obstacles = [rig.place + 0.6]
    assert rig.wait(TICK_S) == STILL
    rig.obstacles = []
    assert is_driving(rig.wait(3), 0.5)
    rig.obstacles = None
    assert rig.wait(1) == STILL and "lidar" in rig.fault


@pytest.mark.parametrize(("radius_m", "moves"), [(None, False), (0.35, True)])
def test_a_point_just_ahead_is_its_own_only_if_it_has_told_its_size(street, radius_m, moves):
    rig = Rig(street, guide="route", radius_m=radius_m)
    rig.obstacles = [0.3, 0.1 + 0.1j]
    assert any(rig.wait(0.3)) == moves


@pytest.mark.parametrize("speed_m_s", [1, 1.5])
def test_a_goal_behind_it_is_taken_at_speed(taught_block, speed_m_s):
    limits = {"guide": "route", "max_speed_m_s": speed_m_s}
    rig = Rig(taught_block, goal=15 - 10j, start=Pose(-15, -10, 0), **limits)
    rig.wait(6.1)
    rig.order(-14 - 10j)
    assert rig.ending(30) == "arrived"


def test_a_policy_that_keeps_stepping_against_a_wall_fails_the_goal(street):
    rig = Rig(street, start=Pose(0, 0, math.pi / 2))
    assert rig.ending(30) == "failed" and "no progress" in rig.failure


def test_a_wall_on_a_doubtful_route_does_not_keep_it_from_looking_around(taught_block):
    rig = Rig(taught_block, goal=15 - 10j, start=Pose(-15, -10, 0), guide="route")
    rig.error_m, rig.obstacles = 2, box(-14 - 10j)
    assert rig.wait(3) == (0, 0.5)
