"""StreetLearn's protocol buffers, as far as citynav uses them, by their published numbers."""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"double": _Field.TYPE_DOUBLE, "string": _Field.TYPE_STRING, "bytes": _Field.TYPE_BYTES}
_MESSAGES = {
    "LatLng": {1: "double lat", 2: "double lng"},
    "Pano": {
        1: "string id",
        9: "LatLng coords",
        10: "double alt",
        13: "double heading_deg",
        16: "bytes compressed_image",
    },
    "PanoConnection": {1: "string id", 3: "repeated string neighbor"},
    "StreetLearnGraph": {3: "repeated PanoConnection connection", 5: "repeated Pano pano"},
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="citynav.proto", package="citynav")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, text in fields.items():
            *repeated, kind, name = text.split()
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".citynav.{kind}"
    return message_factory.GetMessages([file])


_CLASSES = _classes()
Pano, StreetLearnGraph = _CLASSES["citynav.Pano"], _CLASSES["citynav.StreetLearnGraph"]
