"""citynav's version, and what Python 3.10, which ROS 2 Humble and Jetson robots have, lacks."""

import sys
from datetime import datetime

VERSION = "0.1.0"

if sys.version_info >= (3, 11):
    parse_iso_time = datetime.fromisoformat
else:
    from backports.datetime_fromisoformat import datetime_fromisoformat

    parse_iso_time = datetime_fromisoformat


def python_command(module: str) -> list[str]:
    """Runs `module` without the working folder on the path, since that may be a stranger's run."""
    if sys.version_info >= (3, 11):
        return [sys.executable, "-P", "-m", module]
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import sys; del sys.path[0]; import runpy; {run}"]
