import pytest
import torch

from citynav.agents.devices import autocast, fast_dtype, pick_device
from citynav.errors import CitynavError

CPU = torch.device("cpu")


def test_float32_can_be_asked_for_on_any_processor(monkeypatch):
    monkeypatch.setattr("citynav.agents.devices.cpu_flags", lambda: {"avx512_bf16"})
    monkeypatch.delenv("CITYNAV_PRECISION", raising=False)
    assert fast_dtype(CPU) == torch.bfloat16
    monkeypatch.setenv("CITYNAV_PRECISION", "float32")
    with autocast(CPU):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    monkeypatch.setenv("CITYNAV_PRECISION", "half")
    with pytest.raises(CitynavError, match="use auto or float32"):
        fast_dtype(CPU)


def test_auto_means_cuda_when_there_is_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [pick_device(name).type for name in ("auto", "cpu", "cuda")] == ["cuda", "cpu", "cuda"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("auto").type == "cpu"
    with pytest.raises(CitynavError, match="no CUDA card"):
        pick_device("cuda")
