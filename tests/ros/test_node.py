import time

import pytest

pytest.importorskip("rclpy")

from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from std_msgs.msg import String

from citynav.ros.node import StepExecutor, latched


def test_it_serves_messages_in_order_and_timers_and_services_between_them(probe, namespace):
    node, executor = Node("stepping", namespace=namespace), StepExecutor()
    executor.add_node(node)
    node.declare_parameter("seed", 7)
    heard, ticks = [], []
    node.create_timer(0.01, lambda: ticks.append(1))
    gone = node.create_subscription(String, "other", heard.append, 1)
    executor.spin_once(0)
    node.destroy_subscription(gone)
    node.create_subscription(String, "words", lambda each: heard.append(each.data), latched(200))
    publisher = probe.create_publisher(String, "words", latched(200))
    for number in range(200):
        publisher.publish(String(data=str(number)))
    client = probe.create_client(GetParameters, "stepping/get_parameters")
    probe.until(client.service_is_ready)
    answer = client.call_async(GetParameters.Request(names=["seed"]))

    def served():
        end_s = time.monotonic() + 0.05
        while time.monotonic() < end_s:
            executor.spin_once(0.01)
        return len(heard) >= 200 and ticks and answer.done()

    try:
        probe.until(served)
    finally:
        node.destroy_node()
        executor.shutdown()
    assert heard == [str(number) for number in range(200)]
    assert answer.result().values[0].integer_value == 7
