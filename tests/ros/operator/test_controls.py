"""The order in which commands count, however they are delayed or repeated on their way."""

import json
from types import SimpleNamespace

import pytest

pytest.importorskip("rclpy")

from std_msgs.msg import String

from citynav.errors import CitynavError
from citynav.ros.operator import controls, state

GOAL = {"xy_m": [0, 0]}


class Desk:
    """A viewer's controls on a clock that the test moves, with a list in place of the network."""

    def __init__(self, node, frame, monkeypatch):
        self.now_s, self._sent = 100.0, []
        for module in (controls, state):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(node, "create_publisher", self._publisher)
        self._state = state.PageState("/", frame, 10)
        self.controls = controls.Controls(node, frame, self._state)

    def _publisher(self, _kind, name, _qos):
        def publish(message):
            self._sent.append(f"{name} {getattr(message, 'data', '')}".strip())

        return SimpleNamespace(publish=publish, get_subscription_count=lambda: 1)

    def obey(self, command, pressed_s, **fields):
        """Whether the page may stop repeating it."""
        return self.controls.obey(json.dumps({"command": command, "pressed_s": pressed_s} | fields))

    def wait(self, seconds, **driver):
        self.now_s += seconds
        status = {
            "trip": 0,
            "cause": None,
            "hindrance": None,
            "emergency": False,
            "trip_travelled_m": 0,
        }
        status |= {"stop_id": None, "looking": False} | driver
        self._state.hear_driver(String(data=json.dumps(status)))
        self.controls.repeat()

    def hear_trip(self, state, name):
        self._state.hear_goals(String(data=json.dumps({"trip": {"state": state, "id": name}})))

    def sent(self):
        """Since the last call."""
        sent, self._sent = self._sent, []
        return sent


@pytest.fixture
def desk(probe, town, monkeypatch):
    return Desk(probe, town.graph.frame, monkeypatch)


def cancel_of(name):
    return f'goal_request {{"id": "{name}", "cancel": true}}'


def test_a_stop_is_sent_until_the_driver_has_it_and_not_after_its_release(desk):
    desk.wait(0, stop_id="old")
    assert not desk.obey("stop", 40)
    desk.wait(0.5, stop_id="old")
    assert not desk.obey("stop", 40)
    assert desk.sent() == ["emergency_stop True"]
    desk.wait(0.6)
    assert desk.sent() == ["emergency_stop True"] and desk.controls.summary()["is_stop_sent"]
    desk.wait(0.2, stop_id="new")
    desk.wait(5)  # someone has released it
    assert desk.obey("stop", 40)
    assert not desk.sent() and not desk.controls.summary()["is_stop_sent"]


def test_a_release_counts_only_for_the_latest_stop(desk):
    desk.wait(0, stop_id="1")
    desk.obey("stop", 99.8)
    for pressed_s, cause in (99.6, "a later command"), (99.9, "no longer the latest stop"):
        with pytest.raises(CitynavError, match=cause):
            desk.obey("release", pressed_s, stop_id="1")
    desk.wait(0.2, stop_id="2")
    with pytest.raises(CitynavError, match="no longer the latest stop"):
        desk.obey("release", 100.1, stop_id="1")
    assert desk.obey("release", 100.2, stop_id="2")
    assert desk.sent() == ["emergency_stop True", "emergency_release 2"]


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        ("release", {"stop_id": "1"}),
        ("look", {}),
        ("goal", GOAL),
        ("open", GOAL),
        ("close", GOAL),
        ("visit", {"name": "home"}),
    ],
)
def test_what_may_move_the_robot_is_refused_late_or_out_of_order(desk, command, fields):
    desk.wait(0, stop_id="1")
    with pytest.raises(CitynavError, match="too long"):
        desk.obey(command, 97, **fields)
    desk.obey("cancel", 99.5, trip_id=None)
    with pytest.raises(CitynavError, match="a later command"):
        desk.obey(command, 99, **fields)
    assert not desk.sent()
    assert desk.obey(command, 100, **fields) and len(desk.sent()) == 1


def test_a_stop_from_before_a_reboot_does_not_hold_up_later_commands(desk):
    desk.obey("stop", 1e6)
    desk.wait(1, stop_id="1")
    desk.obey("release", 101, stop_id="1")
    assert desk.sent()[-1] == "emergency_release 1"


def test_a_cancel_is_repeated_by_name_and_reaches_the_driver_once(desk):
    desk.hear_trip("accepted", "a")
    assert not desk.obey("cancel", 40, trip_id="a")
    for _ in range(3):
        desk.wait(0.2)
    assert desk.sent() == [*[cancel_of("a")] * 3, "goal_cancel", cancel_of("a")]
    desk.hear_trip("cancelled", "a")
    desk.wait(0.2)
    assert desk.obey("cancel", 40, trip_id="a") and not desk.sent()


def test_a_cancel_waits_for_a_courier_that_the_viewer_has_not_heard(desk):
    assert not desk.obey("cancel", 40, trip_id="a")
    desk.wait(1)
    assert set(desk.sent()) == {cancel_of("a")}


@pytest.mark.parametrize("arrives", ["before", "after"])
def test_a_cancel_spares_a_later_goal(desk, arrives):
    desk.hear_trip("accepted", "a")
    orders = [("cancel", 99, {"trip_id": "a"}), ("goal", 100, GOAL)]
    for command, pressed_s, fields in orders if arrives == "before" else orders[::-1]:
        desk.obey(command, pressed_s, **fields)
    desk.wait(1)
    assert set(desk.sent()) == {cancel_of("a"), "goal_fix"}
    desk.hear_trip("accepted", "b")
    desk.wait(5)
    for trip_id in ("a", None):
        with pytest.raises(CitynavError, match="another trip has begun"):
            desk.obey("cancel", 105, trip_id=trip_id)
    desk.wait(1)
    assert not desk.sent()


def test_a_cancel_ends_a_goal_or_a_search_that_has_no_name(desk):
    desk.hear_trip("accepted", "a")
    desk.obey("goal", 99.8, **GOAL)
    desk.hear_trip("accepted", "b")
    desk.obey("cancel", 100, trip_id="a")
    assert desk.sent() == ["goal_fix", "goal_cancel"]
    desk.hear_trip("cancelled", "b")
    desk.wait(10, looking=True)
    desk.obey("cancel", 105, trip_id=None)
    assert desk.sent() == ["goal_cancel"]
