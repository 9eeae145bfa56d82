"""`citynav drive`, `citynav robot` and their launch files, with every node a real process."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseStamped, Twist
from nav_msgs.msg import Path
from sensor_msgs.msg import Image, NavSatFix, NavSatStatus
from std_msgs.msg import String
from visualization_msgs.msg import Marker, MarkerArray

from citynav.errors import CitynavError
from citynav.robot.odometry import Pose
from citynav.robot.routes import Router
from citynav.ros.bringup.driving import DriveOptions, RobotOptions, drive_graph, robot_graph
from citynav.ros.bringup.programs import claim_topics
from citynav.ros.interfaces import topics
from citynav.ros.interfaces.messages import image_message
from citynav.ros.node import latched
from citynav.settings import CONFIG_FOLDER

KINDS = {"MarkerArray": MarkerArray, "Path": Path, "Image": Image}


def command(*arguments, **streams):
    words = [sys.executable, "-m", "citynav.cli", *map(str, arguments)]
    return subprocess.Popen(words, text=True, **streams)


def rviz_config(name):
    return yaml.safe_load((CONFIG_FOLDER / name).read_text())["Visualization Manager"]


def as_rviz_would(probe, config):
    """Subscribes to each display's topic, by its type and durability."""
    heard = {}
    for display in config["Displays"]:
        topic, kind = display["Topic"], KINDS[display["Class"].partition("/")[2]]
        qos = latched(1) if topic["Durability Policy"] == "Transient Local" else 1
        heard[topic["Value"]] = probe.collect(kind, topic["Value"], qos)
    probe.until(lambda: all(heard.values()))
    assert heard["viz/route"][0].header.frame_id == config["Global Options"]["Fixed Frame"]
    return heard


def drawn(markers):
    return {m.ns: m.points for m in markers.markers if m.action == Marker.ADD}


def news(statuses):
    return [json.loads(status.data) for status in statuses]


def test_drive_feeds_rviz_takes_its_goals_and_records(
    fork_node, probe, namespace, town, robot_run, tmp_path
):
    bag, config = tmp_path / "drive.mcap", rviz_config("city.rviz")
    graph = drive_graph(DriveOptions(run=robot_run, namespace=namespace, record=bag), "none")
    with probe.running([*map(fork_node, graph)]):
        heard = as_rviz_would(probe, config)
        assert len(drawn(heard["viz/map"][0])["streets"]) == 2 * len(town.graph.edges)
        assert drawn(heard["viz/map"][0])["landmarks"]
        probe.until(lambda: len(drawn(heard["viz/agents"][-1])) == 5)

        (agent,) = drawn(heard["viz/agents"][-1])["agents"]
        far_m = town.graph.xy_m[town.graph.distances_m(np.array([agent.x, agent.y])).argmax()]
        click = PoseStamped()
        click.header.frame_id = "map"
        click.pose.position.x, click.pose.position.y = far_m
        probe.connected(PoseStamped, config["Tools"][-1]["Topic"]["Value"]).publish(click)

        def goal_m():
            return [[point.x, point.y] for point in drawn(heard["viz/agents"][-1])["goal"]]

        probe.until(lambda: np.allclose(goal_m(), far_m))

        # The map and the goal are drawn before the policy, the slowest to start, has acted.
        probe.diagnosis("recorder", "running")
        actions = probe.collect(topics.ACTION.kind, topics.ACTION.name)
        probe.until(lambda: len(actions) > 3)
    with AnyReader([bag]) as reader:
        last = {c.topic: reader.deserialize(data, c.msgtype) for c, _, data in reader.messages()}
    assert {f"/{name}" for name in heard} | {"/action", "/goal_status"} <= last.keys()
    assert len(last["/viz/view"].data) == 84 * 84 * 3


@pytest.mark.system
def test_gridworld_is_shown_to_rviz_and_a_browser(probe, namespace, board_run):
    options = ["--namespace", namespace, "--display", "browser"]
    with probe.running([command("drive", board_run, *options, stderr=subprocess.PIPE)]) as (cli,):
        address = next(
            found[1] for line in cli.stderr if (found := re.match("watch at (.+)", line))
        )
        heard = as_rviz_would(probe, rviz_config("gridworld.rviz"))
        probe.until(lambda: len(drawn(heard["viz/agents"][-1]).get("obstacles", ())) == 3)
        with urllib.request.urlopen(f"{address}live", timeout=60) as stream:
            assert b"image/jpeg" in (start := stream.read(200)) and b"JFIF" in start


def test_an_unwatched_visualizer_listens_to_nothing(fork_node, probe, namespace, board_run):
    graph = drive_graph(DriveOptions(run=board_run, namespace=namespace), "none")
    with probe.running([*map(fork_node, graph)]):
        probe.diagnosis("visualizer", "nobody is watching")
        subscribed = probe.subscriptions_of("visualizer")
        assert not subscribed()
        subscription = probe.create_subscription(Path, "viz/route", lambda _: None, 1)
        probe.until(subscribed)
        probe.destroy_subscription(subscription)
        probe.until(lambda: not subscribed())


@pytest.fixture
def street_keeper(town, run_once):
    """It has learned to keep to a street. One that acts at random gets lost in front of a wall."""
    settings = ["network.encoder=paper", "world.agents=32", "task.goal_radius_m=15"]
    return run_once("street_keeper", None, settings, cities=[str(town.path)], steps=40_000)


@pytest.mark.system
@pytest.mark.usefixtures("resnet_weights")
def test_a_simulated_robot_waits_for_a_goal_drives_and_stops(probe, namespace, town, street_keeper):
    graph = town.graph
    far = graph.distances_m(graph.xy_m[0]).argmax()
    options = ["--simulate", "--speedup", 20, "--namespace", namespace]
    options += ["--set", f"robot_sim.start=[{graph.lat_deg[0]},{graph.lng_deg[0]}]"]
    options += ["--set", "courier.goal_radius_m=100"]  # it is too little trained to find a goal
    options += ["--set", "driver.max_speed_m_s=1"]
    commands = probe.collect(Twist, "cmd_vel")
    statuses = probe.collect(String, "goal_status", latched(9))
    poses = []
    probe.listen(topics.POSE, 9, lambda _, rows: poses.append(rows[0, :2]))
    with probe.running([command("robot", street_keeper, *options)]) as (cli,):
        orders = probe.connected(NavSatFix, "goal_fix")
        orders.publish(NavSatFix(latitude=51.5, longitude=-0.1))
        probe.until(lambda: statuses and commands and len(poses) > 3)
        assert "outside the trained city" in news(statuses)[0]["reason"]
        assert all(each == Twist() for each in commands)
        heard = probe.subscriptions_of("policy")
        probe.until(lambda: len(heard()) >= 3)
        assert heard() == {"observation", "goal", "reward"}

        orders.publish(NavSatFix(latitude=graph.lat_deg[far], longitude=graph.lng_deg[far]))
        probe.until(lambda: np.linalg.norm(poses[-1] - graph.xy_m[0]) > 9)
        probe.until(lambda: any(each.linear.x >= 1 for each in commands))
        assert max(each.linear.x for each in commands) == 1

        orders.publish(NavSatFix(latitude=graph.lat_deg[0], longitude=graph.lng_deg[0]))
        probe.until(lambda: news(statuses)[-1]["state"] == "arrived")
        probe.diagnosis("driver", "no goal")
        probe.until(lambda: commands[-1] == Twist())

        orders.publish(NavSatFix(status=NavSatStatus(status=NavSatStatus.STATUS_NO_FIX)))
        probe.until(lambda: "had no fix" in news(statuses)[-1]["reason"])
        cli.send_signal(signal.SIGTSTP)
        assert cli.wait(60) == 0


@pytest.mark.system
def test_without_gps_it_goes_round_a_closed_street_to_a_photograph(
    probe, namespace, town, mapped_run
):
    graph, router, start, goal = town.graph, Router(town), *trip_with_a_way_round(town)
    closed = router.stretch_at(route_between(router, graph, start, goal).ahead([25])[0])
    options = ["--simulate", "--day", 2, "--speedup", 30, "--namespace", namespace]
    options += ["--set", f"robot_sim.start=[{graph.lat_deg[start]},{graph.lng_deg[start]}]"]
    options += ["--set=robot_sim.gps=false", "--set=robot_sim.camera_hz=2"]
    statuses = probe.collect(String, "goal_status", latched(9))
    closures = probe.collect(String, "closed_streets", latched(1))
    feedback = probe.collect(String, "goal_feedback")
    truths = probe.collect(PoseStamped, "robot_sim/true_pose")
    with probe.running([command("robot", mapped_run, *options, "--set=driver.max_speed_m_s=3")]):
        middle = closed[len(closed) // 2]
        at = NavSatFix(latitude=graph.lat_deg[middle], longitude=graph.lng_deg[middle])
        probe.connected(NavSatFix, "close_street").publish(at)
        probe.until(lambda: closures and news(closures)[-1])
        photographs = probe.connected(Image, "goal_image")
        probe.until(lambda: probe.count_subscribers("goal_request"))
        photograph = image_message(town.views(np.array([goal]), graph.heading_deg[[goal]])[0])
        timer = probe.every(1.0, lambda: photographs.publish(photograph))
        probe.until(lambda: len(statuses) > 1)
        timer.cancel()
    accepted, arrived, *_ = news(statuses)
    assert arrived["state"] == "arrived" and arrived["id"] == accepted["id"]
    path_m = np.array([[each.pose.position.x, each.pose.position.y] for each in truths])
    assert np.linalg.norm(path_m[-1] - graph.xy_m[goal]) < 15
    assert np.linalg.norm(path_m - graph.xy_m[middle], axis=1).min() > 10
    left_m = [each["distance_m"] for each in news(feedback) if each["distance_m"]]
    assert max(left_m) > 100 > left_m[-1]


def route_between(router, graph, start, goal):
    return router.route(Pose.at(graph.xy_m[start]), router.goal_at(graph.xy_m[goal], goal))


def trip_with_a_way_round(city):
    """The two ends of the stretch, of 50 m or more, that has the shortest way round it."""
    graph, found = city.graph, []
    for node in np.flatnonzero(graph.degree == 2)[::3]:
        router = Router(city)
        router.set_closed(stretch := router.stretch_at(graph.xy_m[node]), True)
        start, goal = stretch[0], stretch[-1]
        if len(stretch) > 5 and (route := route_between(router, graph, start, goal)):
            found += [(route.left_m, start, goal)] * bool(graph.degree[[start, goal]].min() > 2)
    return min(found)[1:]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stops": [(51.5, -0.1)]}, "outside the trained city"),
        ({"set": ["drivr.radius_m=1"]}, "no such node"),
        ({"set": ["driver.max_speed_m_s=-1"]}, "max_speed_m_s"),
        ({"set": ["courier.landmark_alpha_per_m=0.1"]}, "its own goal code"),
        ({"set": ["courier.goal_radius_m=1"]}, "cannot be sure of less than"),
        ({"set": ["driver.footprint=[[1,1],[2,1],[2,2]]"]}, "around the base"),
        ({"goal": "bakery"}, "bakery"),
        ({"set": ["driver=1"]}, "NAME=VALUE"),
        ({"remap": ["cmd_vel=wheels"]}, "FROM:=TO"),
        ({"record": "."}, "already exists"),
        ({"day": 2}, "for a simulated robot"),
        ({"simulate": True, "day": 2, "visit": "."}, "either a day or a visit"),
        ({"goal_photo": "door.jpg"}, "no such file"),
    ],
)
def test_bad_options_are_refused_before_a_node_starts(mapped_run, options, cause):
    with pytest.raises(CitynavError, match=cause):
        robot_graph(RobotOptions(run=mapped_run, **options), "none")


def test_a_second_graph_may_not_take_the_same_topics_or_clock(mapped_run, namespace):
    def graph(suffix, simulate=False):
        options = RobotOptions(run=mapped_run, namespace=namespace + suffix, simulate=simulate)
        return robot_graph(options, "none")

    with claim_topics(graph("", simulate=True)), claim_topics(graph("_b")):
        with pytest.raises(CitynavError, match=f"has namespace {namespace} in"):
            claim_topics(graph(""))
        with pytest.raises(CitynavError, match="has /clock in"):
            claim_topics(graph("_c", simulate=True))
    claim_topics(graph("_c", simulate=True)).close()


def test_the_simulated_robot_takes_the_drivers_kind_of_command(mapped_run):
    options = RobotOptions(run=mapped_run, simulate=True, set=["driver.stamped=true"])
    assert {n.label: n for n in robot_graph(options, "none")}["robot_sim"].parameters.stamped


def test_a_robot_joins_the_root_namespace_and_a_simulated_one_does_not(mapped_run):
    for simulate, namespace in ((False, "/"), (True, "/sim")):
        nodes = robot_graph(RobotOptions(run=mapped_run, simulate=simulate), "none")
        assert {node.namespace for node in nodes} == {namespace}
        assert not any("ROS_DOMAIN_ID" in node.environment for node in nodes)


def test_a_run_on_the_graphs_nodes_drives_a_robot(paper_run, resnet_weights):
    for options in ({}, {"simulate": True}, {"dry_run": True}):
        navigator, *_ = robot_graph(RobotOptions(run=paper_run, **options), "none")
        nodes = {node.name for node in navigator.members}
        assert ("driver" in nodes) == ("dry_run" not in options)


def test_the_launcher_adds_no_safety_to_the_nodes_own_defaults(mapped_run):
    changed = {
        f"{node.name}.{name}"
        for program in robot_graph(RobotOptions(run=mapped_run), "none")
        for node in program.members or [program]
        for name, field in type(node.parameters).model_fields.items()
        if not field.is_required() and getattr(node.parameters, name) != field.default
    }
    assert changed <= {"sensors.pace", "driver.guide"} | {
        f"visualizer.{name}" for name in ("city", "goal_radius_m")
    }


@pytest.mark.launch
@pytest.mark.parametrize("name", ["drive", "robot"])
def test_ros2_launch_starts_the_same_nodes(probe, nodes_of, namespace, robot_run, request, name):
    words = ["ros2", "launch", request.config.rootpath / "launch" / f"{name}.launch.py"]
    words += [f"run:={robot_run}", f"namespace:={namespace}", "rviz:=true"]
    if name == "robot":
        words.append("simulate:=true")
        graph = robot_graph(RobotOptions(run=robot_run, namespace=namespace, simulate=True), "auto")
    else:
        graph = drive_graph(DriveOptions(run=robot_run, namespace=namespace), "auto")
    with probe.running([subprocess.Popen(words, start_new_session=True)]) as (process,):
        as_rviz_would(probe, rviz_config("city.rviz"))
        nodes = nodes_of(process)
        assert sorted(n.cmdline()[1:] for n in nodes) == sorted(p.command[1:] for p in graph)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 0
    assert not any(node.is_running() for node in nodes)
