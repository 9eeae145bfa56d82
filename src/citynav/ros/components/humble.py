"""What Humble's rclpy lacks."""

import inspect
from typing import Any

from rclpy.executors import SingleThreadedExecutor, await_or_execute

from citynav.ros.bringup.dds.environment import IS_HUMBLE


class MessageInfoExecutor(SingleThreadedExecutor):
    """Gives a message's info to a callback that needs a second argument, as later ones do."""

    def _take_subscription(self, sub: Any) -> Any:
        with sub.handle:
            return sub.handle.take_message(sub.msg_type, sub.raw)

    async def _execute_subscription(self, sub: Any, taken: Any) -> None:
        if taken is None:
            return
        try:
            inspect.signature(sub.callback).bind(None)
            taken = taken[:1]
        except TypeError:
            pass
        await await_or_execute(sub.callback, *taken)


InfoExecutor: Any = MessageInfoExecutor if IS_HUMBLE else SingleThreadedExecutor
