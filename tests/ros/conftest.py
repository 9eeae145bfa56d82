import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("launch") and not shutil.which("ros2"):
        pytest.skip("ros2 launch is not installed")


@pytest.fixture
def namespace(request):
    return f"/test_{os.getpid()}_{abs(hash(request.node.name))}"


@pytest.fixture
def nodes_of():
    """Lists the node processes of a command, or of a launch file's supervisor."""

    def nodes(process):
        children = psutil.Process(process.pid).children()
        supervisor = {"launch", "citynav.ros.bringup.processes"}
        is_launch = len(children) == 1 and supervisor & set(children[0].cmdline())
        return children[0].children() if is_launch else children

    return nodes


@pytest.fixture
def navigator_spec(namespace):
    from citynav.ros.bringup.programs import NodeSpec
    from citynav.ros.interfaces.parameters import DriverParameters, RobotCourierParameters

    def spec(city, **driver):
        courier = NodeSpec("courier", namespace, RobotCourierParameters(city=str(city.path)))
        members = courier, courier.beside("driver", DriverParameters(**driver))
        return replace(courier, name="navigator", members=members)

    return spec


@pytest.fixture(scope="session")
def tf2_msgs(made_once):
    """The variables with which a process finds tf2_msgs. It is built unless it is installed."""
    if find_spec("tf2_msgs"):
        return {}
    if not shutil.which("cmake"):
        pytest.skip("tf2_msgs is not installed, and there is no cmake to build it")

    def build(out):
        options = {"CMAKE_PREFIX_PATH": sys.prefix, "Python3_EXECUTABLE": sys.executable}
        options |= {"CMAKE_INSTALL_PREFIX": out, "CMAKE_INSTALL_RPATH": "$ORIGIN"}
        options |= {"BUILD_TESTING": "OFF"}
        source, work = Path(__file__).with_name("tf2_msgs_source"), out.with_suffix(".build")
        for words in (
            ["-S", source, "-B", work, *(f"-D{name}={value}" for name, value in options.items())],
            ["--build", work, "--target", "install"],
        ):
            environment = os.environ | {"AMENT_PREFIX_PATH": sys.prefix}
            subprocess.run(["cmake", *words], env=environment, check=True)

    [packages] = (out := made_once("tf2_msgs", build)).glob("**/*-packages")
    return {
        name: ":".join(filter(None, [str(folder), os.environ.get(name)]))
        for name, folder in {"PYTHONPATH": packages, "LD_LIBRARY_PATH": out / "lib"}.items()
    }


@pytest.fixture
def paced():
    """Slows a graph's worlds, so that they leave the cores to processes that are starting."""

    def pace(node):
        if "step_s" not in type(node.parameters).model_fields:
            return node
        return replace(node, parameters=node.parameters.model_copy(update={"step_s": 0.05}))

    return lambda nodes: [*map(pace, nodes)]


@pytest.fixture
def segments_of():
    """Lists the files in /dev/shm that hold what a process sends."""

    def segments(process):
        paths = [file.path for file in psutil.Process(process.pid).open_files()]
        locks = [path for path in paths if path.startswith("/dev/shm/fast")]
        return [Path(lock.removesuffix("_el")) for lock in locks if "port" not in lock]

    return segments


@pytest.fixture
def probe(namespace):
    """A node in the test's own process."""
    import rclpy
    from diagnostic_msgs.msg import DiagnosticArray
    from rclpy.executors import SingleThreadedExecutor

    from citynav.ros.steps import StepNode

    class Probe(StepNode):
        def until(self, done, timeout_s=120):
            deadline_s = time.monotonic() + timeout_s
            while not done():
                assert time.monotonic() < deadline_s, "timed out"
                executor.spin_once(0.05)

        def collect(self, kind, name, qos=100):
            messages = []
            self.create_subscription(kind, name, messages.append, qos)
            return messages

        def connected(self, kind, name, qos=10):
            publisher = self.create_publisher(kind, name, qos)
            self.until(publisher.get_subscription_count)
            return publisher

        def subscriptions_of(self, name):
            """Waits for a node to be built and discovered. The function returned lists them."""
            self.diagnosis(name, "")
            self.until(lambda: (name, namespace) in self.get_node_names_and_namespaces())
            found = partial(self.get_subscriber_names_and_types_by_node, name, namespace)
            return lambda: {topic.split("/")[-1] for topic, _ in found()}

        def diagnosis(self, name, text):
            """Waits for a node to say `text` on /diagnostics, and returns its metadata."""
            found = []

            def hear(message):
                (status,) = message.status
                if status.name.endswith(f"{namespace}/{name}") and text in status.message:
                    found.append({pair.key: pair.value for pair in status.values})

            subscription = self.create_subscription(DiagnosticArray, "/diagnostics", hear, 100)
            self.until(lambda: found)
            self.destroy_subscription(subscription)
            return found[0]

        @contextmanager
        def running(self, processes):
            try:
                yield processes
            finally:
                for process in processes:
                    process.terminate()
                for process in processes:
                    process.wait(60)

    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    node, executor = Probe("probe", namespace=namespace), SingleThreadedExecutor()
    executor.add_node(node)
    yield node
    executor.shutdown()
    node.destroy_node()
    rclpy.shutdown()
