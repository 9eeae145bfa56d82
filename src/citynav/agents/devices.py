"""Where networks run, at what precision, and in how many threads."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from citynav.errors import CitynavError
from citynav.machine import cores, cpu_flags

DeviceName = Literal["auto", "cpu", "cuda"]
_MOST_THREADS = 8  # more would only wait for the GIL
_FEWEST_ROWS = 32  # in a shard; with fewer, adding up the gradients costs more than it saves


def pick_device(name: str) -> torch.device:
    """Resolve a device. `auto` is CUDA if there is a GPU; torchrun's learners get one each."""
    if name not in ("auto", "cpu", "cuda"):
        raise CitynavError(f"device {name!r} is unknown: use auto, cpu or cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise CitynavError("device cuda was asked for, but PyTorch finds no CUDA card")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda")
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    return gpu


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Move values to a GPU through pinned memory, without waiting for the copy."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it natively, unless `CITYNAV_PRECISION` is float32."""
    asked = os.environ.get("CITYNAV_PRECISION") or "auto"
    if asked not in ("auto", "float32"):
        raise CitynavError(f"CITYNAV_PRECISION is {asked!r}: use auto or float32")
    if asked == "float32":
        return torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = "avx512_bf16" in cpu_flags()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    """A context in which float32 weights compute in `fast_dtype`."""
    # Threads that learn side by side would race on autocast's cache of rounded weights.
    enabled = fast_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def _threads() -> int:
    return min(max(cores(), 2), _MOST_THREADS)


def thread_pool() -> Executor:
    """Threads that together use every core.

    The layers are too small to keep several cores busy, so each thread takes whole batches.
    """
    each = max(1, cores() // _threads())
    return ThreadPoolExecutor(_threads(), initializer=_set_up, initargs=(each,))


def shards(rows: int, device: torch.device) -> int:
    """Into how many parts to cut a batch of so many views or agents."""
    return max(1, min(_threads(), rows // _FEWEST_ROWS)) if device.type == "cpu" else 1


def _set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # saturated gates give many, and Intel's cores crawl on them
