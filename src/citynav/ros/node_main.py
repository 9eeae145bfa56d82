"""The program that a node's process runs: `python -m citynav.ros.node_main NODE --ros-args ...`."""

import faulthandler
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

from citynav.errors import EXPLAINED_STATUS, CitynavError
from citynav.machine import exit_after, keep_large_blocks, on_stop_signals
from citynav.ros.bringup.programs import GRACE_S, TERMINATED_STATUS
from citynav.ros.dds import (
    LostPortError,
    avoiding_dead_ports,
    close_unless_accepted,
    own_ports_check,
)
from citynav.ros.node import InfoExecutor, StepExecutor

# By name, so that the world and the courier never load PyTorch.
_NODES = {
    "streetlearn": "citynav.ros.training.simulators:StreetLearnNode",
    "gridworld": "citynav.ros.training.simulators:GridWorldNode",
    "courier": "citynav.ros.training.simulators:CourierNode",
    "policy": "citynav.ros.training.policy:PolicyNode",
    "trainer": "citynav.ros.training.trainer:TrainerNode",
    "sensors": "citynav.ros.robot.sensors:SensorsNode",
    "navigator": "citynav.ros.robot.courier:RobotCourierNode",
    "localiser": "citynav.ros.robot.localiser:LocaliserNode",
    "watchdog": "citynav.ros.robot.watchdog:WatchdogNode",
    "robot_sim": "citynav.ros.robot.simulator:RobotSimNode",
    "visualizer": "citynav.ros.operator.visualizer:VisualizerNode",
    "viewer": "citynav.ros.operator.viewer:ViewerNode",
    "recorder": "citynav.ros.operator.recorder:RecorderNode",
}
_STEPPING = {"streetlearn", "gridworld", "courier", "policy", "trainer"}
_HUNG_S = 600
# Short enough for a restart within the trainer's patience, or the driver's.
_HUNG_SOONER_S = dict.fromkeys(("streetlearn", "gridworld", "courier", "policy"), 60)
_HUNG_SOONER_S |= dict.fromkeys(("sensors", "localiser", "navigator", "watchdog"), 20)
_SHUTDOWN_S = 10
_PORT_CHECK_S = 3.0


def _die_after(seconds: float) -> None:
    """Exits with a traceback unless called again by then, even while C code hangs."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def main(name: str) -> NoReturn:
    """Runs the node. SIGINT gives status 0; other signals end the process after it tidies up."""
    if name in _STEPPING:
        keep_large_blocks()
    try:
        close_unless_accepted(name)
    except CitynavError as error:
        print(f"citynav {name}: {error}", file=sys.stderr)
        sys.exit(EXPLAINED_STATUS)
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if not received:
            _die_after(GRACE_S - 5)  # so that a hang is told before the launcher's kill
        received.append(number)

    with on_stop_signals(note):
        _die_after(_HUNG_S)
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        executor = StepExecutor() if name in _STEPPING else InfoExecutor()
        status = _run(name, executor, lambda: bool(received))
        if not status and received and received[0] != signal.SIGINT:
            status = TERMINATED_STATUS
        _shut_down(executor, status)
        if status == TERMINATED_STATUS:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        os._exit(status)  # unloading PyTorch would take a second


def _run(name: str, executor: SingleThreadedExecutor, interrupted: Callable[[], bool]) -> int:
    def show_life() -> None:
        if not interrupted():
            _die_after(_HUNG_SOONER_S.get(name, _HUNG_S))

    try:
        kind = pkgutil.resolve_name(_NODES[name])
        with avoiding_dead_ports():  # after the slow imports, during which another node may die
            node = kind()
        for each in (node, *node.companions):
            executor.add_node(each)
        node.every(1.0, show_life)
        node.every(_PORT_CHECK_S, own_ports_check())
        if not interrupted():
            node.run(executor.spin_once, interrupted)
    except (CitynavError, OSError) as error:
        print(f"citynav {name}: {error}", file=sys.stderr)
        return EXPLAINED_STATUS
    except LostPortError as error:
        print(f"citynav {name}: {error}", file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _shut_down(executor: SingleThreadedExecutor, status: int) -> None:
    """Shuts ROS down. If DDS hangs meanwhile, says where, and exits with `status` all the same."""
    with suppress(OSError):
        sys.stdout.flush()
    faulthandler.dump_traceback_later(_SHUTDOWN_S / 2)
    exit_after(_SHUTDOWN_S, status)
    for node in executor.get_nodes():
        node.destroy_node()
    executor.shutdown()
    rclpy.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
