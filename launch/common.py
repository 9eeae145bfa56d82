"""What the launch files share. It needs ROS 2's `launch`, and none of citynav's libraries.

A launch file starts one process under citynav's own interpreter, which supervises the nodes.
"""

import json
import runpy
import signal
import sys
from difflib import get_close_matches
from pathlib import Path

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    EmitEvent,
    ExecuteProcess,
    OpaqueFunction,
    RegisterEventHandler,
    Shutdown,
)
from launch.event_handlers import OnProcessIO, OnShutdown
from launch.events import matches_action
from launch.events.process import ProcessExited, ProcessIO, SignalProcess
from launch.logging import get_logger

_INTERPRETER = runpy.run_path(str(Path(__file__).with_name("interpreter.py")))
_PREFIX = ("launch-prefix", "launch-prefix-filter")
_OF_LAUNCH = (*_PREFIX, "emulate_tty", "sigterm_timeout", "sigkill_timeout")
_GRACE_S = 75  # longer than the supervisor gives its nodes to save
_INTERRUPTED = (130, -signal.SIGINT, -signal.SIGTERM)


def describe(file: str, graph: str, **defaults: str) -> LaunchDescription:
    """For the launch file `file`, which starts `graph` with some other `defaults`."""
    try:
        command, answer = _INTERPRETER["find"]("arguments", graph)
    except RuntimeError as error:
        # Raised here, it would be buried among launch's attempts to read this file as XML.
        return LaunchDescription([OpaqueFunction(function=_fail, args=[error])])
    arguments = json.loads(answer.splitlines()[-1])
    for name, value in defaults.items():
        arguments[name]["default_value"] = value

    def start(context: LaunchContext) -> list[Action]:
        _check_spelling(context, Path(file), list(arguments))
        given = {name: context.launch_configurations.get(name) for name in (*arguments, *_PREFIX)}
        given = {name: text for name, text in given.items() if text}
        return _supervisor([*command, "launch", graph, json.dumps(given)])

    declared = [DeclareLaunchArgument(name, **each) for name, each in arguments.items()]
    return LaunchDescription([*declared, OpaqueFunction(function=start)])


def _fail(_context: LaunchContext, error: Exception) -> None:
    raise error


def _check_spelling(context: LaunchContext, file: Path, known: list[str]) -> None:
    """A file that includes ours has arguments of its own, which ours cannot tell from mistakes."""
    words = sys.argv[1:]
    is_direct = {"citynav", file.name} <= set(words) or any(
        word.endswith(".py") and Path(word).resolve() == file.resolve() for word in words
    )
    typed = {word.partition(":=")[0] for word in context.argv}
    for name in sorted(context.launch_configurations.keys() - {*known, *_OF_LAUNCH}):
        near = get_close_matches(name.lower(), known, 1, 0.75)
        advice = f"the nearest is {near[0]}" if near else "--show-args lists them"
        complaint = f"{name} is not an argument of {file.name}; {advice}"
        if is_direct and name in typed:
            raise RuntimeError(complaint)
        if near:
            get_logger("citynav").warning(complaint)


def _supervisor(command: list[str]) -> list[Action]:
    output = bytearray()

    def note(event: ProcessIO) -> None:
        output.extend(event.text[: 2**20 - len(output)])

    def on_exit(event: ProcessExited, context: LaunchContext) -> list[Action]:
        if event.returncode and not (context.is_shutdown and event.returncode in _INTERRUPTED):
            # Only an exception makes `ros2 launch` itself exit with a failure.
            raise RuntimeError(f"citynav failed with status {event.returncode}: see above")
        # Making a map starts no node, and its end should not end a file that includes ours.
        had_nodes = b"topics are under" in output
        ends_all = had_nodes and not context.is_shutdown
        return [Shutdown(reason="citynav has finished")] if ends_all else []

    process = ExecuteProcess(
        cmd=["setpriv", "--pdeathsig", "TERM", *command],
        name="citynav",
        prefix="",
        env=_INTERPRETER["environment"](),
        output="screen",
        sigterm_timeout=str(_GRACE_S),
        on_exit=on_exit,
    )
    listener = OnProcessIO(target_action=process, on_stdout=note, on_stderr=note)
    # At a terminal, launch takes it that its children got its SIGINT too, as after Ctrl-C.
    stop = SignalProcess(signal_number=signal.SIGINT, process_matcher=matches_action(process))

    def on_shutdown(_event: object, _context: LaunchContext) -> list[Action]:
        is_running = process.process_details and process.return_code is None
        return [EmitEvent(event=stop)] if is_running else []

    handlers = listener, OnShutdown(on_shutdown=on_shutdown)
    return [*map(RegisterEventHandler, handlers), process]
