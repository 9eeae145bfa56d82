import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from citynav.robot.odometry import ORIGIN, Estimate, Pose, Velocity, advance
from citynav.robot.safety import PoseCheck, StopLatch


class Rig:
    def __init__(self):
        self.check, self.odometry, self.pose = PoseCheck(), ORIGIN, Pose(100, 50, 1)
        self.drive(0, 0, 0.2)

    def drive(self, speed_m_s, turn_rad_s, seconds, grip=1.0, noise=(0, 0, 0)):
        wheels, rng = Velocity(speed_m_s, turn_rad_s), np.random.default_rng(0)
        for _ in range(round(seconds / 0.2)):
            self.odometry = advance(self.odometry, wheels, 0.2)
            self.pose = advance(self.pose, wheels, 0.2 * grip)
            seen = self.pose.then(Pose(*rng.normal(0, noise)))
            self.check.locate(Estimate(seen, np.diag([2.5, 2.5, 0.05]) ** 2), self.odometry)
        return self.check

    def jump(self, *motion):
        self.pose = self.pose.then(Pose(*motion))
        return self.drive(0, 0, 0.2)


def test_a_pose_is_proven_by_metres_and_not_by_time():
    rig = Rig()
    assert not rig.drive(0, 0, 100).is_proven and not rig.drive(1, 0, 3).is_proven
    assert rig.drive(1, 0, 2).is_proven


def test_wheels_that_spin_prove_nothing():
    assert not Rig().drive(1, 0, 30, grip=0).is_proven


@given(st.floats(0.2, 3), st.floats(-0.8, 0.8), st.floats(0.88, 1.12))
def test_slip_and_noise_are_no_jump(speed_m_s, turn_rad_s, grip):
    rig = Rig()
    for _ in range(10):
        assert rig.drive(speed_m_s, turn_rad_s, 2, grip, (1, 1, 0.03)).jump_m is None


@pytest.mark.parametrize("motion", [(50, 0, 0), (0, 12, 0), (0, 0, 3)])
def test_after_a_jump_a_turn_lets_it_drive_and_only_metres_let_it_arrive(motion):
    rig = Rig()
    rig.drive(1, 0, 10)
    assert rig.jump(*motion).jump_m == pytest.approx(np.hypot(*motion[:2]))
    assert rig.drive(0, 0, 100).jump_m is not None and not rig.check.is_proven
    assert rig.drive(0, 0.5, 14).jump_m is None and not rig.check.is_proven
    assert rig.drive(1, 0, 5).is_proven


def test_a_slide_is_a_jump_and_a_jump_back_ends_the_doubt():
    rig = Rig()
    rig.drive(1, 0, 10)
    assert [rig.jump(3, 0, 0).jump_m is None for _ in range(4)] == [True, True, False, False]
    assert rig.jump(-12, 0, 0).is_proven


def test_a_robot_that_starts_at_its_goal_proves_that_by_turning_round():
    assert Rig().drive(0, 0.5, 14).is_proven


def test_the_proof_lapses_over_a_stretch_with_no_pose():
    rig = Rig()
    rig.drive(1, 0, 10)
    rig.odometry = rig.odometry.then(Pose(40, 0, 0))
    assert rig.jump(40, 0, 0).jump_m is None and not rig.check.is_proven


def hear(latch, sent_ns, is_stop):
    (latch.stop if is_stop else latch.release)(sent_ns)
    return StopLatch.model_validate_json(latch.model_dump_json())  # as across a restart


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.data())
def test_a_last_stop_holds_in_any_order_and_a_repeat_changes_nothing(presses, data):
    sent, latch = list(enumerate(presses, 1)), StopLatch()
    arrived = data.draw(st.permutations(sent))
    for message in arrived:
        latch = hear(latch, *message)
    if presses[-1] or arrived == sent:
        assert (latch.stop_id is not None) == presses[-1]
    before = latch.model_copy()
    for message in data.draw(st.permutations(sent)):
        assert hear(latch, *message) == before


def test_a_stop_from_a_slow_clock_holds_against_an_old_release():
    latch = StopLatch()
    for message in [(9, False), (2, True), (9, False)]:
        latch = hear(latch, *message)
    assert latch.stop_id == 2


def test_a_release_that_names_an_earlier_stop_is_void():
    latch = hear(hear(StopLatch(), 1, True), 2, True)
    latch.release_stop("1")
    assert latch.stop_id == 2
    latch.release_stop("2")
    assert latch.stop_id is None


def test_a_turn_one_way_does_not_count_against_a_full_turn_the_other_way():
    rig = Rig()
    assert not rig.drive(0, -0.5, 8).is_proven and rig.drive(0, 0.5, 15).is_proven
