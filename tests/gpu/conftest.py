"""Without a GPU these tests run in Triton's interpreter, which must be chosen before the kernels are defined."""

import os

import pytest
import torch

from restride.arrays import torch_tensors
from restride.runtime.cache import forget_plans

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def on_gpu(monkeypatch):
    """Gives a function that puts a tensor there. In the interpreter, what it returns only passes for a GPU's."""
    if not os.environ.get("TRITON_INTERPRET"):
        yield lambda x: torch.as_tensor(x).cuda()
        return
    forget_plans()  # The entry point sees the true device, so it would take launches that were stored for the CPU.
    monkeypatch.setattr(torch_tensors, "TORCH", torch_tensors.torch_library("cpu:0"))
    yield lambda x: torch.as_tensor(x).clone()
    forget_plans()
