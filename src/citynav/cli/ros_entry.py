"""`citynav-ros`, through which the launch files and `ros2 run` reach citynav's interpreter.

It is internal: those files and this one are installed together.
"""

import json
import sys
from importlib.util import find_spec

from citynav.cli.failures import one_line_failures
from citynav.errors import CitynavError
from citynav.ros import require_ros


def main() -> None:
    with one_line_failures():
        # A system's Python may have enough to get this far.
        if missing := [name for name in ("torch", "numba", "pydantic") if not find_spec(name)]:
            raise CitynavError(f"{sys.executable} lacks {', '.join(missing)}")
        require_ros()
        match sys.argv[1:]:
            case ["check"]:
                pass
            case ["arguments", graph]:
                from citynav.ros.bringup.launching import declarations

                print(json.dumps(declarations(graph)))
            case ["launch", graph, given]:
                from citynav.ros.bringup.launching import launch

                launch(graph, json.loads(given))
            case ["node", name, *_]:
                from citynav.ros.node_main import main as run_node

                run_node(name)
            case _:
                raise CitynavError("citynav-ros serves the launch files: use `citynav`")
