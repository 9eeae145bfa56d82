import json

import numpy as np
import pytest


@pytest.fixture
def start_rig(fork_node, probe, namespace, make_city, navigator_spec):
    """The navigator's process on a street through the origin. The test is every other node."""
    from geometry_msgs.msg import PoseWithCovarianceStamped, Twist, TwistStamped
    from nav_msgs.msg import Odometry
    from std_msgs.msg import String, UInt32

    from citynav.robot.odometry import ORIGIN, Estimate, Pose, Velocity, advance
    from citynav.ros.interfaces import topics
    from citynav.ros.interfaces.messages import estimate_message, header, write_pose

    class Rig:
        """It answers each look with forward, and its base does as it is told."""

        def __init__(self, goal="first", **driver):
            self.city = make_city([(east_m, 0) for east_m in range(-400, 401, 10)])
            self.spec, self.goal = navigator_spec(self.city, **driver), goal
            kind = TwistStamped if driver.get("stamped") else Twist
            self.commands = probe.collect(kind, "cmd_vel")
            self.statuses = probe.collect(String, "driver_status")
            self.beat = probe.create_publisher(String, "heartbeat", 10)
            self.alive = {"camera", "policy", "localiser", "watchdog"}
            self.odometry = probe.create_publisher(Odometry, "odom", 10)
            self.poses = probe.create_publisher(PoseWithCovarianceStamped, "localiser/pose", 10)
            self.requests = probe.create_publisher(String, "goal_request", 10)
            self.pose, self.jump_m, self.pushed_m_s, self.odometry_age_s = ORIGIN, 0, 0.0, 0.0
            self.is_located = True
            probe.every(0.1, self.tick)
            self.act, self.step = probe.publisher_of(topics.ACTION, 9), 0
            probe.create_subscription(UInt32, "ready", self.answer, 1)
            self.start()

        def start(self):
            self.process = fork_node(self.spec)
            return self.process

        def tick(self):
            for name in self.alive:
                self.beat.publish(String(data=name))
            wheels = Velocity(self.speed_m_s + self.pushed_m_s, self.twist.angular.z)
            self.pose = advance(self.pose, wheels, 0.1)
            if self.odometry_age_s is not None:
                message = Odometry(header=header(probe.now_s() - self.odometry_age_s, "odom"))
                write_pose(message.pose.pose, self.pose)
                self.odometry.publish(message)
            if self.is_located:
                estimate = Estimate(Pose(self.jump_m, 0, 0).then(self.pose), np.eye(3) / 4)
                self.poses.publish(estimate_message(header(probe.now_s(), "map"), estimate))
            if self.goal:
                graph = self.city.graph
                request = {"id": self.goal, "lat": graph.lat_deg[-1], "lng": graph.lng_deg[-1]}
                self.requests.publish(String(data=json.dumps(request)))

        @property
        def twist(self):
            last = self.commands[-1] if self.commands else Twist()
            return getattr(last, "twist", last)

        @property
        def speed_m_s(self):
            return self.twist.linear.x

        def status(self, is_wanted=lambda _: True):
            """The next one that is wanted."""
            self.statuses.clear()
            probe.until(lambda: self.statuses and is_wanted(json.loads(self.statuses[-1].data)))
            return json.loads(self.statuses[-1].data)

        def answer(self, ready):
            if ready.data != self.step - 1:
                self.act(ready.data, np.zeros(1))
                self.step = ready.data + 1

        def drives(self):
            """At the default speed."""
            probe.until(lambda: self.speed_m_s == 0.3)

        def stands(self, cause):
            self.status(lambda status: cause in (status["hindrance"] or ""))
            probe.until(lambda: self.speed_m_s == 0)

    return Rig
