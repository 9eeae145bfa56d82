import json
import math

import pytest

from citynav.errors import CitynavError
from citynav.robot.follower import REPEAT_S, Follower, Tour

PLACES = [(1.0, 0.0), (2.0, 0.0), (3.0, 0.0)]


class Rig:
    def __init__(self):
        self.sent, self.time_s = [], 0.0
        self.follower = Follower(
            lambda text: self.sent.append(json.loads(text)), 30, self.clock_s, self.clock_s
        )

    def clock_s(self):
        return self.time_s

    def wait(self, span_s=REPEAT_S):
        """Gives what was sent then."""
        self.time_s, before = self.time_s + span_s, len(self.sent)
        self.follower.tick()
        return self.sent[before:]

    def start(self, *arguments, **options):
        tour = Tour(*arguments or [PLACES], **options)
        self.follower.start(tour)
        return tour

    @property
    def order(self):
        return [request for request in self.sent if "lat" in request][-1]

    def say(self, *states, **fields):
        for state in states:
            self.follower.hear_status(json.dumps({"id": self.order["id"], "state": state} | fields))

    def feed(self, distance_m, **fields):
        report = {"id": self.order["id"], "distance_m": distance_m} | fields
        self.follower.hear_feedback(json.dumps(report))

    def cancel_of_order(self):
        return {"id": self.order["id"], "cancel": True}


@pytest.fixture
def rig():
    return Rig()


def test_a_request_is_repeated_until_it_is_answered(rig):
    tour = rig.start(PLACES[:1])
    rig.say("accepted", "arrived", id="older")
    assert rig.wait(0.1) == [] and rig.wait() == rig.sent[:1]
    assert len(rig.order["id"]) <= 64
    rig.say("accepted")
    assert rig.wait() == [] and not tour.ending
    rig.say("accepted", "arrived")
    assert tour.ending == ("done", "") and rig.follower.is_idle


def test_loops_start_from_the_first_waypoint_and_misses_are_listed(rig):
    tour = rig.start(waypoint=1, loops=1, stop_on_failure=False)
    for state in ["refused", "arrived", "arrived", "failed", "arrived"]:
        assert not tour.ending
        rig.say(state, reason="why")
        rig.wait()
    assert [request["lat"] for request in rig.sent] == [2, 3, 1, 2, 3]
    assert len({request["id"] for request in rig.sent}) == 5
    assert tour.missed == [(1, "refused: why"), (1, "failed: why")]
    assert tour.ending.outcome == "done"


def test_it_can_stop_at_a_miss(rig):
    tour = rig.start()
    rig.say("accepted", "failed", reason="lost")
    assert tour.ending == ("missed", "failed: lost") and rig.wait() == []


@pytest.mark.parametrize(
    ("state", "fields"), [("cancelled", {}), ("accepted", {"id": "x"}), ("accepted", {"id": None})]
)
def test_someone_else_ends_the_whole_tour(rig, state, fields):
    tour = rig.start(stop_on_failure=False)
    rig.say("accepted")
    rig.say("refused", id="other")
    assert not tour.ending
    rig.say(state, **fields)
    assert tour.ending.outcome == "interrupted" and rig.wait() == []


@pytest.mark.parametrize("state", ["cancelled", "arrived"])
def test_a_cancel_waits_for_the_courier(rig, state):
    tour = rig.start()
    rig.say("accepted")
    rig.follower.cancel()
    assert rig.wait(0) == rig.wait() == [rig.cancel_of_order()] and not tour.ending
    rig.say(state)
    assert tour.ending.outcome == "cancelled" and rig.wait() == []


def test_a_cancel_that_is_ignored_is_not_called_a_success(rig):
    tour = rig.start()
    rig.say("accepted")
    for _ in range(4):
        rig.follower.cancel()
        rig.feed(10)
        rig.wait(10)
    assert tour.ending.outcome == "unanswered"


def test_a_cancel_before_any_answer_needs_none(rig):
    tour = rig.start()
    rig.follower.cancel()
    assert tour.ending.outcome == "cancelled" and rig.sent[-1] == rig.cancel_of_order()


def test_a_newer_tour_cancels_the_older_even_if_it_is_refused(rig):
    older = rig.start()
    rig.say("accepted")
    cancel = rig.cancel_of_order()
    newer = rig.start(PLACES[2:])
    assert older.ending.outcome == "interrupted" and rig.sent[-2:] == [cancel, rig.order]
    rig.say("refused")
    assert newer.ending.outcome == "missed" and rig.wait() == [cancel]
    rig.say("cancelled", id=cancel["id"])
    assert rig.follower.is_idle


@pytest.mark.parametrize("bad", [([],), (PLACES, 3), ([(math.nan, 0)],), ([(0, 0), (91, 0)],)])
def test_a_bad_tour_leaves_the_present_one_alone(rig, bad):
    tour = rig.start()
    assert rig.start(*bad).ending.outcome == "invalid"
    assert not tour.ending and len(rig.sent) == 1


@pytest.mark.parametrize("answers", [[], ["accepted"]])
def test_a_silent_courier_aborts_the_tour_and_may_not_resume_it(rig, answers):
    tour = rig.start(stop_on_failure=False)
    rig.say(*answers)
    rig.wait(29)
    rig.feed(None)
    rig.wait(29)
    rig.feed(5, id="other")
    assert not tour.ending
    assert rig.wait(2) == [rig.cancel_of_order()]
    assert tour.ending == ("unanswered", "the courier did not answer for 30 s")
    assert rig.wait(31) == [] and rig.follower.is_idle
    rig.say("accepted")
    assert rig.wait() == [rig.cancel_of_order()]


def test_a_restarted_follower_cancels_only_what_it_left_running(rig):
    rig.start()
    again = Rig()
    for history, expected in [
        ([(rig.order["id"], "accepted"), (rig.order["id"], "arrived")], []),
        ([(rig.order["id"], "accepted"), ("other", "accepted")], []),
        ([(rig.order["id"], "accepted")], [rig.cancel_of_order()]),
    ]:
        for name, state in history:
            again.follower.hear_status(json.dumps({"id": name, "state": state}))
        assert again.wait() == expected


def test_the_time_left_follows_the_recent_pace(rig):
    rig.start()
    rig.say("accepted", distance_m=100)
    assert rig.follower.distance_m == 100 and rig.follower.remaining_s is None
    for distance_m, remaining_s in [(90, 180), (70, 70), (70, None), (80, None), (None, None)]:
        rig.wait(20)
        rig.feed(distance_m)
        assert rig.follower.remaining_s == remaining_s


@pytest.mark.parametrize("text", ["", "[]", '{"id": 3}', '{"distance_m": "far"}'])
def test_a_malformed_report_is_named(rig, text):
    with pytest.raises(CitynavError, match="goal_status is malformed"):
        rig.follower.hear_status(text)
