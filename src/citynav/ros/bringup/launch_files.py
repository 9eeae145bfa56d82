"""What the launch files share. Only they import it, since it needs ROS 2's `launch`."""

import atexit
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, LogInfo, OpaqueFunction, Shutdown
from launch.events.process import ProcessExited

from citynav.errors import EXPLAINED_STATUS
from citynav.machine import tied
from citynav.ros.bringup.displays import Display
from citynav.ros.bringup.programs import GRACE_S, Program
from citynav.ros.bringup.supervisor import Supervisor
from citynav.settings import SettingsT, validate
from citynav.user_classes import trusting

_PATHS = ("run", "city", "record", "visit", "goal_photo")


def rviz_argument(default: bool) -> DeclareLaunchArgument:
    return DeclareLaunchArgument(
        "rviz",
        default_value=str(default).lower(),
        choices=["true", "false", "True", "False"],
        description="Show it in rviz2, or in the browser where there is no rviz2.",
    )


def display_of(context: LaunchContext) -> Display:
    return "auto" if context.launch_configurations["rviz"].lower() == "true" else "none"


def processes(programs: Sequence[Program]) -> list[Action]:
    supervisor = Supervisor(programs)
    atexit.register(supervisor.close)
    started = [_process(program, supervisor) for program in programs]
    return [LogInfo(msg=f"topics are under {programs[0].namespace}"), *started]


def _process(program: Program, supervisor: Supervisor) -> Action:
    def on_exit(event: ProcessExited, context: LaunchContext) -> list[Action]:
        if context.is_shutdown and event.returncode != EXPLAINED_STATUS:
            return []
        if supervisor.restarts(program, event.returncode):
            return [_process(program, supervisor)]
        if not program.essential:
            return []
        # Only an exception makes `ros2 launch` itself exit with a failure.
        supervisor.check_end(program, event.returncode)
        return [Shutdown(reason=f"{event.process_name} has finished")]

    return ExecuteProcess(
        cmd=tied(program.command),
        name=program.label.replace("/", "."),
        additional_env={**program.environment, **supervisor.environment},
        output="screen",
        sigterm_timeout=str(GRACE_S),
        on_exit=on_exit,
    )


def describe(
    kind: type[SettingsT], graph: Callable[[SettingsT, Display], list[Program]], rviz: bool
) -> LaunchDescription:
    """With a launch argument for each of `kind`'s fields."""

    def start(context: LaunchContext) -> list[Action]:
        texts = {name: context.launch_configurations[name] for name in kind.model_fields}
        given = {name: _value(name, text) for name, text in texts.items() if text}
        if "city" in given and kind.model_fields["city"].default == ():
            given["city"] = city_folders(texts["city"])
        with trusting(given.get("trust", ())):
            return processes(graph(validate(kind, given), display_of(context)))

    arguments = [
        DeclareLaunchArgument(
            name,
            default_value=None if field.is_required() else str(field.default or ""),
            description=field.description,
        )
        for name, field in kind.model_fields.items()
    ]
    return LaunchDescription([*arguments, rviz_argument(rviz), OpaqueFunction(function=start)])


def city_folders(text: str) -> tuple[str, ...]:
    """From one folder, or a YAML list of them."""
    folders = yaml.load(text, yaml.BaseLoader) if text.startswith("[") else [text]
    return tuple(str(Path(folder).expanduser()) for folder in folders)


def _value(name: str, text: str) -> Any:
    if name in ("set", "remap", "trust"):
        return shlex.split(text)
    return Path(text).expanduser() if name in _PATHS else text
