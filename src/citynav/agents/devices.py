"""Choosing where and at what precision networks run."""

from typing import Literal

import torch

from citynav.errors import CitynavError

DeviceName = Literal["auto", "cpu", "cuda"]


def pick_device(name: str) -> torch.device:
    """`auto` means CUDA when there is a card."""
    if name not in ("auto", "cpu", "cuda"):
        raise CitynavError(f"device {name!r} is unknown: use auto, cpu or cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise CitynavError("device cuda was asked for, but PyTorch finds no CUDA card")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def fast_maths(device: torch.device) -> torch.autocast:
    """A context in which float32 weights compute in `fast_dtype`."""
    return torch.autocast(device.type, torch.bfloat16, fast_dtype(device) == torch.bfloat16)
