"""Goals that come as a photograph of the place."""

import json
from typing import Any

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import String

from citynav.city.sources.bags.frames import frame_rgb
from citynav.robot.photo_goals import ENOUGH_WIDTH_PX, node_shown
from citynav.robot.recognition import Recogniser


class PhotoOrders:
    """Passes each on to the courier as a place, or as the reason why it shows none."""

    def __init__(self, node: Node, recogniser: Recogniser) -> None:
        self._recogniser = recogniser
        self._requests = node.create_publisher(String, "goal_request", 10)
        order: Any = self._order  # rclpy's types know no callback that takes the message's info
        node.create_subscription(Image, "goal_image", order, 1)
        node.create_subscription(CompressedImage, "goal_image/compressed", order, 1)

    def _order(self, photograph: Image | CompressedImage, info: dict[str, Any]) -> None:
        request: dict[str, object]
        try:
            node = node_shown(frame_rgb(photograph, ENOUGH_WIDTH_PX), self._recogniser)
            graph = self._recogniser.city.graph
            request = {"lat": graph.lat_deg[node], "lng": graph.lng_deg[node]}
            request["received_ns"] = info["received_timestamp"]  # a cancel may have come since
        except ValueError as error:
            request = {"refused": str(error)}
        self._requests.publish(String(data=json.dumps(request)))
