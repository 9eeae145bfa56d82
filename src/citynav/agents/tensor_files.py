"""Safetensors files that carry a checksum of their header and their tensors."""

import io
import json
import os
from typing import Any, BinaryIO

from xxhash import xxh3_128

from citynav.files import json_object

MAX_HEADER_MB = 16
METADATA, CHECKSUM = "__metadata__", "checksum"
_LENGTH_BYTES = 8
_CHUNK_BYTES = 2**20

Header = dict[str, Any]


def with_checksum(data: bytes) -> tuple[bytes, memoryview]:
    """The two parts of a file that is the safetensors `data`, with one more key of metadata."""
    header = read_header(file := io.BytesIO(data))
    tensors = memoryview(data)[file.tell() :]
    header[METADATA] = header.get(METADATA, {}) | {CHECKSUM: _checksum(header, file)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, tensors


def read_header(file: BinaryIO) -> Header:
    """Leaves `file` at the tensors, which are as many bytes as the header says."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > MAX_HEADER_MB * 2**20:
        raise ValueError(f"its header is larger than the {MAX_HEADER_MB} MB allowed")
    header = json_object(file.read(length))
    ends = (each["data_offsets"][1] for name, each in header.items() if name != METADATA)
    if (wanted := _LENGTH_BYTES + length + max(ends, default=0)) != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {wanted:,}")
    return header


def check_checksum(header: Header, file: BinaryIO) -> bool:
    """After `read_header`. False for a file that has none; raises if it is wrong."""
    stored = header.get(METADATA, {}).get(CHECKSUM)
    if stored is not None and stored != _checksum(header, file):
        raise ValueError("it does not match its checksum")
    return stored is not None


def _checksum(header: Header, file: BinaryIO) -> str:
    metadata = {key: text for key, text in header.get(METADATA, {}).items() if key != CHECKSUM}
    digest = xxh3_128(json.dumps(header | {METADATA: metadata}, sort_keys=True).encode())
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()
