"""StreetLearn's and OpenStreetMap's protocol buffers, as far as they are used here."""

from collections import defaultdict
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_WITH_LENGTH, _FIXED_BYTES = 2, {1: 8, 5: 4}  # wire types
_MESSAGES = {
    "LatLng": {1: "double lat", 2: "double lng"},
    "Pano": {
        1: "string id",
        3: "bytes street_name",  # a string, read as bytes so that a bad one costs no import
        9: "LatLng coords",
        10: "double alt",
        13: "double heading_deg",
        16: "bytes compressed_image",
    },
    "PanoConnection": {1: "string id", 3: "repeated string neighbor"},
    "StreetLearnGraph": {3: "repeated PanoConnection connection", 5: "repeated Pano pano"},
    "BlobHeader": {3: "uint32 datasize"},
    "Blob": {
        1: "repeated bytes raw",
        3: "repeated bytes zlib_data",
        6: "repeated bytes lz4_data",
    },
    "StringTable": {1: "repeated bytes strings"},
    "PrimitiveBlock": {1: "StringTable table"},
}


def repeats_a_field(message: bytes, most: int) -> bool:
    """Whether a field occurs over `most` times. Parsing would first make an object of each."""
    counts: defaultdict[int, int] = defaultdict(int)
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        counts[key] += 1
        if counts[key] > most:
            return True
        if key & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[key & 7]
        else:
            value, at = _varint(message, at)
            at += value if key & 7 == _WITH_LENGTH else 0
    return False


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The number that starts at byte `at`, and where it ends."""
    value = shift = 0
    for byte in message[at : at + 10]:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    raise ValueError("a protocol buffer has a number that does not end")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="citynav.proto", package="citynav")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, text in fields.items():
            *repeated, kind, name = text.split()
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".citynav.{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])


_CLASSES = _classes()
Pano, StreetLearnGraph = _CLASSES["citynav.Pano"], _CLASSES["citynav.StreetLearnGraph"]
BlobHeader, Blob = _CLASSES["citynav.BlobHeader"], _CLASSES["citynav.Blob"]
PrimitiveBlock = _CLASSES["citynav.PrimitiveBlock"]
