"""The program that a node's process runs: `python -m citynav.ros.node_main NODE --ros-args ...`."""

import pkgutil
import sys

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

from citynav.errors import EXPLAINED_STATUS, CitynavError
from citynav.machine import keep_large_blocks
from citynav.signals import deferred_interrupts

# By name, so that the world and the courier never load PyTorch.
_NODES = {
    "streetlearn": "citynav.ros.nodes.streetlearn:StreetLearnNode",
    "gridworld": "citynav.ros.nodes.gridworld:GridWorldNode",
    "courier": "citynav.ros.nodes.courier:CourierNode",
    "policy": "citynav.ros.nodes.policy:PolicyNode",
    "trainer": "citynav.ros.nodes.trainer:TrainerNode",
    "sensors": "citynav.ros.nodes.sensors:SensorsNode",
    "driver": "citynav.ros.nodes.driver:DriverNode",
    "robot_sim": "citynav.ros.nodes.robot_sim:RobotSimNode",
    "visualizer": "citynav.ros.nodes.visualizer:VisualizerNode",
    "viewer": "citynav.ros.nodes.viewer:ViewerNode",
    "recorder": "citynav.ros.nodes.recorder:RecorderNode",
}


def main(name: str) -> None:
    keep_large_blocks()
    with deferred_interrupts() as interrupted:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        try:
            node = pkgutil.resolve_name(_NODES[name])()
            executor = SingleThreadedExecutor()
            executor.add_node(node)
            node.run(executor.spin_once, interrupted)
            node.destroy_node()
        except (CitynavError, OSError) as error:
            print(f"citynav {name}: {error}", file=sys.stderr)
            sys.exit(EXPLAINED_STATUS)
        finally:
            rclpy.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
