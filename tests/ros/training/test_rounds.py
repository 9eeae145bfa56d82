import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from citynav.errors import CitynavError
from citynav.ros.steps import StepJoin
from citynav.ros.training.trainer import MAX_BARREN_ROUNDS, Rounds

FATES = ["sent"] * 12 + ["lost", "repeated", "late", "replayed"]


def started(patience_s=120):
    rounds = Rounds(["pose", "goal"], patience_s)
    rounds.allow(50)
    return rounds


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(FATES), st.sampled_from(FATES)), max_size=40))
def test_whatever_befalls_the_messages_steps_come_whole_and_unbroken(fates):
    """A message holds its step, and the life of the node that sent it."""
    rounds, taken_by_round, delayed, step = started(), {0: []}, [], 0
    lives = {"pose": 0, "goal": 0}

    def deliver(topic, step, life):
        if got := rounds.hear(topic, step, np.array([step, life])):
            taken_by_round[rounds.steps.first_step].append([*got["pose"], *got["goal"]])

    for pair in fates:
        overdue, delayed = delayed, []
        for topic, fate in zip(("pose", "goal"), pair, strict=True):
            if fate == "replayed":
                lives[topic] += 1
                for again in range(rounds.steps.first_step, step):
                    deliver(topic, again, lives[topic])
            for _ in range({"lost": 0, "late": 0, "repeated": 2}.get(fate, 1)):
                deliver(topic, step, lives[topic])
            delayed += [(topic, step, lives[topic])] * (fate == "late")
        for message in overdue:
            deliver(*message)
        step += 1
        if rounds.fault:
            rounds.note_unroll()
            step = rounds.open_round()
            rounds.allow(50)
            taken_by_round[step] = []
    for first_step, taken in taken_by_round.items():
        rows = np.reshape(taken, (-1, 4))
        assert (
            rows[:, 0].tolist()
            == rows[:, 2].tolist()
            == [*range(first_step, first_step + len(rows))]
        )
        assert len(set(rows[:, 1])) <= 1 and len(set(rows[:, 3])) <= 1
    if {fate for pair in fates for fate in pair} <= {"sent", "repeated"}:
        assert len(taken_by_round[0]) == len(fates)
        assert rounds.dropped == sum(pair.count("repeated") for pair in fates)


def test_a_node_that_replays_the_round_ends_it():
    rounds = started()
    for step in range(3):
        for topic in ("pose", "goal"):
            rounds.hear(topic, step, np.array([step]))
    rounds.hear("goal", 0, np.array([0]))
    assert rounds.fault == "topic goal brought step 0, but step 3 was due"
    assert [rounds.hear(topic, 3, np.array([3])) for topic in ("pose", "goal")] == [None, None]
    assert rounds.dropped == 3


def test_a_new_round_lies_past_what_a_restarted_trainer_hears_but_not_past_a_stray():
    rounds = started()
    rounds.hear("pose", 4321, np.zeros(1))
    rounds.hear("pose", 2**31 - 1, np.zeros(1))
    rounds.wait(2)
    assert rounds.fault == "the actors are already at step 4321" and rounds.open_round() == 5000


def test_a_stall_names_its_topic_waits_ever_longer_and_at_last_ends_the_run():
    rounds, faults = started(patience_s=60), []
    rounds.dropped = 1
    with pytest.raises(CitynavError, match="has not come on goal for 60 s"):
        for _ in range(100):
            rounds.hear("pose", rounds.steps.step, np.zeros(1))
            rounds.wait(1)
            if rounds.fault:
                faults.append(rounds.fault.partition(" on ")[2])
                rounds.open_round()
                rounds.allow(50)
    assert faults == ["goal for 5 s", "goal for 10 s", "goal for 20 s"]


def test_actors_that_wait_for_weights_are_not_stalled():
    rounds = Rounds(["pose"], patience_s=1)
    rounds.allow(1)
    rounds.hear("pose", 0, np.zeros(1))
    rounds.wait(1000)
    assert not rounds.fault


def test_rounds_that_keep_failing_end_the_run_with_their_cause():
    rounds = started()
    with pytest.raises(CitynavError, match="gave no unroll: reward is not finite"):
        for _ in range(MAX_BARREN_ROUNDS + 1):
            rounds.report_fault("reward is not finite")
            rounds.open_round()


def test_a_rounds_first_step_may_come_before_its_order():
    join = StepJoin(["pose", "goal"], rounds=True)
    join.add("goal", 0, "old")
    join.add("pose", 2000, "early")
    join.restart(1000)
    assert join.missing == ["pose", "goal"]
    join.restart(2000)
    join.add("goal", 2000, "new")
    assert join.pop() == {"pose": "early", "goal": "new"}
