"""The operator's page in Chromium, with the test at the other end of its topics."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

pytest.importorskip("rclpy")

from citynav.city.view_synthesis import Corridors
from citynav.ros.interfaces.messages import ERROR, WARN

pytestmark = pytest.mark.system

MARKUP = "<img src=x><b>bold</b>"
MIDDLE_PX = np.array([275, 320])  # of the map
BLUE, GREEN = [22, 99, 214], [18, 128, 74]


@pytest.fixture
def watched(page, see, viewer, robot, probe, town):
    """Opens the page on a robot at a node. Gives a function from metres to the map's pixels."""
    here_m = town.graph.xy_m[town.graph.xy_m[:, 0].argmax()]  # no street lies east of it
    robot.listen()
    probe.every(0.1, lambda: robot.place(here_m))
    viewer.state_when(lambda state: len(state["controls"]) == 8)
    page.goto(viewer.address)
    see("#doubt", "±4.9 m")
    see("#follow[aria-pressed=true]")
    see("#scale", "100 m")
    px_per_m = page.locator("#scale").bounding_box()["width"] / 100

    def to_px(xy_m):
        return (MIDDLE_PX + (xy_m - here_m) * px_per_m * [1, -1]).tolist()

    to_px.here_m, to_px.per_m = here_m, px_per_m
    return to_px


def colour_at(page, xy_px):
    script = "(map, [x, y]) => [...map.getContext('2d').getImageData(x, y, 1, 1).data]"
    return page.locator("#map").evaluate(script, xy_px)[:3]


def centre_px(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_menu_acts_on_the_nearest_street(page, see, press, watched, robot, probe, town):
    frame, here_m = town.graph.frame, watched.here_m

    def chosen_m(button, text, xy_px, heard):
        count = len(heard)
        page.mouse.click(*xy_px)
        see(button, text)
        press(button)
        probe.until(lambda: len(heard) > count)
        return frame.to_xy_m(heard[-1].latitude, heard[-1].longitude)

    near_px, off_px = watched(np.add(here_m, [3, 0])), watched(np.add(here_m, [40, 0]))
    assert chosen_m("#goal", "Go here", near_px, robot.goals) == pytest.approx(here_m, abs=0.1)
    assert chosen_m("#goal", "(moved ", off_px, robot.goals) == pytest.approx(here_m, abs=0.1)
    closed_m = chosen_m("#close", "", off_px, robot.closings)
    ends, share, aside_m = Corridors(town.graph, np.arange(len(town.graph))).footing(closed_m)
    assert (share, aside_m) == pytest.approx((0.5, 0), abs=0.1)
    assert (town.graph.xy_m[ends] == here_m).all(axis=1).any()
    with page.expect_response("**/layers"):
        street = np.transpose(frame.to_lat_lng(town.graph.xy_m[ends]))
        robot.say("closed_streets", [street.tolist()])
    see("#travelled", "120 m", robot.drive)
    assert chosen_m("#open", "", off_px, robot.openings) == pytest.approx(closed_m)

    page.mouse.click(*watched(np.add(here_m, [70, 0])))
    see("#menu", "No street within 50 m")
    assert not page.locator("#menu button:visible").count()
    page.mouse.move(100, 100)
    page.mouse.down()
    page.mouse.move(160, 130)
    page.mouse.up()
    assert page.is_hidden("#menu")
    panned_px = (np.add(MIDDLE_PX, [60, 30])).tolist()
    assert chosen_m("#goal", "Go here", panned_px, robot.goals) == pytest.approx(here_m, abs=0.1)

    page.mouse.click(*panned_px)
    page.mouse.dblclick(*centre_px(page, "#goal"))
    probe.until(lambda: len(robot.goals) == 4)
    assert page.is_hidden("#menu")
    page.mouse.move(100, 100)
    page.mouse.wheel(0, -400)
    see("#scale", "20 m")


def test_a_trip_is_drawn_from_the_robot_on(page, see, watched, robot, probe, town):
    here_m = watched.here_m
    behind_m, ahead_m, goal_m = np.add(here_m, [[20, 40], [20, -40], [50, -80]])
    lat_deg, lng_deg = map(float, town.graph.frame.to_lat_lng(goal_m))
    goal = {"id": "a", "lat": lat_deg, "lng": lng_deg}
    robot.plan([np.add(behind_m, [0, 20]), behind_m, here_m, ahead_m, goal_m - [30, 0]])
    see("#distance", "340 m", lambda: robot.go("accepted", distance_m=340, **goal))
    see("#detail", "To the nearest street, 30 m from the goal", robot.drive)
    probe.until(lambda: colour_at(page, watched(behind_m)) != BLUE, 10)
    assert colour_at(page, watched(ahead_m)) == BLUE

    robot.go("arrived", **goal)
    robot.plan([])
    see("#headline", "Arrived", lambda: robot.drive("no_goal", trip=0))
    probe.until(lambda: colour_at(page, watched(ahead_m)) != BLUE, 10)
    assert colour_at(page, np.add(watched(goal_m), [0, -12]).tolist()) == GREEN


def test_places_are_named_and_gone_to(page, see, press, watched, robot, probe, town):
    def name(text):
        count = len(robot.names)
        page.fill("#new-name", "")
        page.keyboard.type(text)
        page.keyboard.press("Enter")
        probe.until(lambda: len(robot.names) > count)
        return robot.names[-1].data.strip()

    press("#name-here")
    assert name("front door") == "front door" and not robot.stops  # its space is no stop
    page.mouse.click(*watched(watched.here_m))
    press("#name")
    request = json.loads(name(MARKUP))
    place = request["lat"], request["lng"]
    assert town.graph.frame.to_xy_m(*place) == pytest.approx(watched.here_m, abs=1)
    robot.say("places", {request["name"]: place})
    see("#places button", f"Go to {MARKUP}")
    press("#places button")
    probe.until(lambda: robot.requests)
    assert json.loads(robot.requests[0].data) == {"place": MARKUP}
    assert not page.locator("img").count()


def test_the_dialog_releases_only_the_stop_that_it_was_opened_for(
    page, see, press, watched, robot, probe
):
    page.click("#stop")
    see("#headline", "Stop sent", robot.drive)
    see("#notices", "may still be moving", lambda: robot.drive("emergency_stop", stop_id="1"))
    assert page.inner_text("#headline") == "Stop not confirmed"
    see("#headline", "Emergency stop", lambda: robot.stand("1"))
    press("#release", lambda: robot.stand("1"))
    page.mouse.click(*MIDDLE_PX.tolist())
    assert page.is_visible("#confirm") and page.is_hidden("#menu")
    see("#notices", "newer stop", lambda: robot.stand("2"))
    assert page.is_hidden("#confirm")

    press("#release", lambda: robot.stand("2"))
    count = len(robot.stops)
    page.focus("#confirm-release")
    page.keyboard.press("Space")
    probe.until(lambda: len(robot.stops) > count)
    press("#release", lambda: robot.stand("3"))
    press("#confirm-release")
    probe.until(lambda: robot.releases)
    assert [release.data for release in robot.releases] == ["3"]
    assert all(stop.data for stop in robot.stops)


def test_the_controls_and_warnings_are_in_sight_on_a_phone(
    page, see, press, watched, robot, probe, namespace
):
    def trouble():
        robot.stand("1")
        robot.report(f"{namespace}/sensors", "the picture is black", ERROR)
        robot.report(f"{namespace}/driver", "stopped: emergency stop", WARN)
        robot.go("accepted", distance_m=12_340)

    def hidden_or_overflowing(selector):
        script = """(parts) => parts.filter((part) => {
            const {left, right, top, bottom} = part.getBoundingClientRect();
            const corners = [[left + 5, top + 5], [right - 5, bottom - 5]];
            const isSeen = corners.every((at) => part.contains(document.elementFromPoint(...at)));
            return !isSeen || part.scrollWidth > part.clientWidth;
        }).map((part) => part.textContent)"""
        return page.locator(selector).evaluate_all(script)

    probe.every(0.1, trouble)
    for width, height in (844, 390), (375, 553), (320, 568):
        page.set_viewport_size({"width": width, "height": height})
        see("#problems li:nth-child(2)")
        see("#distance", "12 km")
        see("#release")
        parts = "#headline, #problems li, #figures div, #cancel, #release, #stop, #tools button"
        assert not hidden_or_overflowing(parts), width
        press("#release")
        assert not hidden_or_overflowing("#confirm button, #stop"), width
        press("#keep")


def test_a_phone_shows_trouble_plainly(page, see, viewer, start_viewer, robot, probe, namespace):
    page.set_viewport_size({"width": 360, "height": 640})
    robot.listen()
    page.goto(viewer.address)
    see("#picture-note", "No picture yet")
    see("#doubt", "±", lambda: robot.place([0, 0]) or robot.drive())
    touch = page.context.new_cdp_session(page)
    for kind, xs in {"Start": (130, 170), "Move": (100, 200), "End": ()}.items():
        points = [{"x": x, "y": 200} for x in xs]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    see("#scale", "20 m")
    robot.lose()
    see("#headline", "Lost", robot.drive)
    robot.say("goal_state", {"refusal": MARKUP})
    see("#notices", MARKUP)
    see("#problems", MARKUP, lambda: robot.report(f"{namespace}/sensors", MARKUP, ERROR))
    assert not page.locator("img").count()
    robot.lose(False)
    see("#headline", "Driver silent")
    see("#notices", "The position is")

    # A viewer of GridWorld takes the port: the page finds it, and has only the picture.
    viewer.end()
    see("#offline", "No connection")
    for subscription in list(probe.subscriptions):
        probe.destroy_subscription(subscription)
    for publisher in list(probe.publishers):
        if publisher.topic_name.endswith(("localiser/lost", "localiser/pose", "driver_status")):
            probe.destroy_publisher(publisher)
    start_viewer(port=viewer.port)
    board = np.zeros((30, 40, 3), np.uint8)
    see("#stage #picture[width='40']", tell=lambda: robot.show("viz/picture", board))
    assert all(page.is_hidden(part) for part in ("#offline", "#map", "#safety"))


def test_a_page_of_another_origin_cannot_command_read_or_frame_it(page, viewer, robot, probe):
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    robot.listen()
    viewer.state_when(lambda state: "stop" in state["controls"])
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other:
        threading.Thread(target=other.serve_forever, args=[0.02], daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    # It is even given the token, which it could not have read.
    outcomes = page.evaluate(
        """async ([address, token]) => {
            const headers = {"Content-Type": "application/json", "X-Citynav-Token": token};
            const post = {method: "POST", headers, body: '{"command": "stop", "pressed_s": 0}'};
            const tries = await Promise.allSettled([
                fetch(address),
                fetch(address + "state"),
                fetch(address + "command", post),
                fetch(address + "command", {...post, mode: "no-cors"}),
            ]);
            const frame = Object.assign(document.createElement("iframe"), {src: address});
            await new Promise((loaded) => { frame.onload = loaded; document.body.append(frame); });
            return tries.map((each) => each.status);
        }""",
        [viewer.address, viewer.token],
    )
    assert outcomes == ["rejected"] * 4
    assert not page.frames[1].locator("#stop").count()
    assert viewer.post({"command": "stop"}) == 200
    probe.until(lambda: robot.stops)
    assert [stop.data for stop in robot.stops] == [True]
