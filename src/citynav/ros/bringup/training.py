"""A training from start to end, through the nodes or in process."""

from collections.abc import Callable, Sequence
from pathlib import Path

from citynav.errors import CitynavError
from citynav.learning.distributed import learners_run
from citynav.learning.in_process import train_in_process
from citynav.learning.run import Run, open_run
from citynav.learning.trainer import Callback
from citynav.ros import require_ros
from citynav.ros.bringup.dds.shared_memory import check_shared_memory
from citynav.ros.bringup.displays import Display, check_display, with_display
from citynav.ros.bringup.processes import run_graph
from citynav.ros.bringup.programs import check_namespace
from citynav.ros.bringup.training_graph import training_graph
from citynav.signals import deferred_interrupts
from citynav.user_classes import search_environment, trusted


def run_training(
    out: Path,
    prepare: Callable[[], Run],
    cities: Sequence[str],
    in_process: bool,
    namespace: str | None = None,
    accept_actors: bool = False,
    display: Display = "none",
    callback: Callback | None = None,
    stopped: Callable[[], bool] = lambda: False,
) -> Run | None:
    """`prepare` writes the run into `out`, once all else is known to be in order.

    A signal, or being `stopped`, saves the run and ends the training. Returns the run as it then
    stands, or None to each of several learners but the first.
    """
    if in_process and (display != "none" or accept_actors):
        option = "--accept-actors" if accept_actors else "--display"
        raise CitynavError(f"{option} needs the nodes, so it cannot go with --in-process")
    if callback and not in_process:
        raise CitynavError("a callback needs in_process: the trainer's node is another process")
    display = check_display(display)
    namespace = check_namespace(namespace) if namespace else None
    if not in_process:
        require_ros(", or use --in-process")
        check_shared_memory()
        search_environment(trusted())
    with learners_run(prepare, tuple(cities)) as run, deferred_interrupts() as interrupted:
        is_learned = run.config.method != "mapped"
        if is_learned and in_process:
            train_in_process(run, lambda: interrupted() or stopped(), callback)
        elif is_learned:
            # Only the first learner has the folder `out`, and the namespace that was asked for.
            nodes = training_graph(run, namespace if run.folder == out else None, accept_actors)
            run_graph(with_display(nodes, display), interrupted)
    return open_run(out) if run.folder == out else None
