"""What a node says of itself on `/diagnostics`."""

from collections.abc import Mapping
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR


class Health(NamedTuple):
    message: str
    values: Mapping[str, object] = {}
    level: bytes = OK


def diagnostics_message(node_name: str, health: Health) -> DiagnosticArray:
    status = DiagnosticStatus(
        level=health.level,
        name=f"citynav: {node_name}",
        message=health.message,
        hardware_id="none",
        values=[KeyValue(key=key, value=str(value)) for key, value in health.values.items()],
    )
    return DiagnosticArray(status=[status])
