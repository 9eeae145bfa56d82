"""The operator's page in Chromium, with real topics behind it."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

pytest.importorskip("rclpy")
playwright = pytest.importorskip("playwright.sync_api")

from citynav.ros.interfaces.diagnostics import ERROR

MARKUP = "<img src=x><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        # Without its sandbox only as root, where it would not start with it.
        yield driver.chromium.launch(
            executable_path=path, args=offline, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 900, "height": 640}, has_touch=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


@pytest.fixture
def see(page, probe):
    def wait(selector, text="", tell=lambda: None):
        found = page.locator(selector, has_text=text)
        probe.until(lambda: tell() or found.first.is_visible(), 30)

    return wait


def test_an_operator_sends_stops_and_releases_a_robot(page, see, viewer, robot, probe, town):
    frame = town.graph.frame

    def press(selector):
        see(selector)
        page.dispatch_event(selector, "click")

    def chosen_m(command, heard):
        count = len(heard)
        page.mouse.click(275, 320)  # the middle of the map
        press(command)
        probe.until(lambda: len(heard) > count)
        return frame.to_xy_m(heard[-1].latitude, heard[-1].longitude)

    def drive():
        robot.place([20, 30])
        robot.drive()

    robot.listen()
    page.goto(viewer.address)
    see("#doubt", "±4.9 m", drive)
    see("#follow[aria-pressed=true]")
    viewer.state_when(lambda state: len(state["controls"]) == 5)
    see("#hint", "set a goal or close a street")
    assert chosen_m("#goal", robot.goals) == pytest.approx([20, 30], abs=1)

    px_per_m = page.locator("#scale").bounding_box()["width"] / 100
    assert page.inner_text("#scale") == "100 m"
    page.mouse.move(100, 100)
    page.mouse.down()
    page.mouse.move(160, 130)
    page.mouse.up()
    assert page.is_hidden("#menu")
    panned_m = np.array([20 - 60 / px_per_m, 30 + 30 / px_per_m])
    assert chosen_m("#close", robot.closings) == pytest.approx(panned_m, abs=1)
    street_m = panned_m + np.array([[-5, 2], [5, 2]])
    with page.expect_response("**/layers"):
        robot.say("closed_streets", [np.transpose(frame.to_lat_lng(street_m)).tolist()])
    robot.say("goal_status", {"state": "accepted", "id": "a"})
    see("#distance", "340 m", lambda: robot.say("goal_feedback", {"id": "a", "distance_m": 340}))
    assert chosen_m("#open", robot.openings) == pytest.approx(street_m.mean(axis=0), abs=1)
    page.mouse.move(100, 100)
    page.mouse.wheel(0, -400)
    see("#scale", "20 m")
    press("#cancel")
    probe.until(lambda: robot.cancels)

    page.click("#stop")
    see("#headline", "Stop sent", drive)
    see("#headline", "Emergency stop", lambda: robot.drive("emergency stop", True))
    press("#release")
    page.focus("#confirm-release")
    page.keyboard.press("Space")
    probe.until(lambda: len(robot.stops) == 2)
    press("#release")
    press("#confirm-release")
    probe.until(lambda: len(robot.stops) == 3)
    assert [stop.data for stop in robot.stops] == [True, True, False]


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
    robot.say("goal_status", {"state": "refused", "reason": MARKUP})
    see("#notices", MARKUP)
    see("#problems", MARKUP, lambda: robot.report(f"{namespace}/sensors", MARKUP, ERROR))
    assert not page.locator("img").count()
    see("#stop")
    stop = page.locator("#stop").bounding_box()
    assert stop["y"] + stop["height"] <= 640 and stop["x"] + stop["width"] <= 360
    robot.lose(False)
    see("#headline", "Driver silent")
    see("#notices", "The position is")

    viewer.end()
    see("#offline", "No connection")
    page.tap("#stop")
    see("#notices", "“STOP” may not have been sent")

    # A viewer of GridWorld takes the port: the page finds it, and has only the picture.
    for subscription in list(probe.subscriptions):
        probe.destroy_subscription(subscription)
    start_viewer(port=int(viewer.host.partition(":")[2]))
    board = np.zeros((30, 40, 3), np.uint8)
    see("#stage #picture[width='40']", tell=lambda: robot.show("viz/picture", board))
    assert all(page.is_hidden(part) for part in ("#offline", "#map", "#stop", "#cancel"))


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
            const post = {method: "POST", headers, body: '{"command": "release"}'};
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
