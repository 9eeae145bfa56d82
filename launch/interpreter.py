"""Finding the Python that citynav was installed with, from one that has none of its libraries.

`ros2` runs under the system's Python, so this file uses the standard library alone.
"""

import os
import subprocess
import sys
from pathlib import Path

_SCRIPT = "citynav-ros"  # whose first line names the interpreter that installed it
_CALL = "import sys; del sys.path[0]; import _citynav_start; _citynav_start.ros()"


def environment() -> dict[str, str]:
    """The ROS wheels set up each interpreter's libraries, unless this variable says they have."""
    return {k: v for k, v in os.environ.items() if k != "_ROS_WHEELS_BOOTSTRAP_COMPLETE"}


def candidates() -> list[list[str]]:
    """Commands that may be `citynav-ros`, the likeliest first."""
    if chosen := os.environ.get("CITYNAV_PYTHON"):
        return [[chosen, "-c", _CALL]]
    # Not resolved: `colcon build --symlink-install` links this file to the source.
    here = Path(__file__).absolute().parent
    is_installed = here.parent.parent.name == "share"
    folders = [here.parents[2] / "bin" if is_installed else here.parent / ".venv" / "bin"]
    folders += [folder for folder in map(Path, os.get_exec_path()) if folder.is_absolute()]
    scripts = [folder / _SCRIPT for folder in dict.fromkeys(folders)]
    return [*([str(each)] for each in scripts if each.is_file()), [sys.executable, "-c", _CALL]]


def find(*question: str) -> tuple[list[str], str]:
    """The first command that can answer, and its answer."""
    faults = []
    for command in candidates():
        try:
            answer = subprocess.run(
                [*command, *question], env=environment(), capture_output=True, text=True
            )
        except OSError as error:
            faults.append(f"{command[0]}: {error.strerror}")
            continue
        if answer.returncode == 0:
            return command, answer.stdout
        faults.append(f"{command[0]}: {''.join(answer.stderr.splitlines()[-1:])}")
    raise RuntimeError(
        "no Python with citynav's libraries was found: activate the environment into which pip"
        f" installed citynav, or set CITYNAV_PYTHON to its python (tried {'; '.join(faults)})"
    )


def run_node(name: str) -> None:
    try:
        command, _ = find("check")
    except RuntimeError as error:
        sys.exit(f"citynav {name}: {error}")
    except KeyboardInterrupt:
        print(f"citynav {name}: interrupted", file=sys.stderr)
        sys.exit(130)
    os.execvpe(command[0], [*command, "node", name, *sys.argv[1:]], environment())
