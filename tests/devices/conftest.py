"""Without a GPU, Triton's interpreter runs the generated kernels on the CPU."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.

LIBDEVICE = {name: getattr(torch, name) for name in "exp expm1 log log1p tanh erf sin cos floor ceil trunc".split()}
LIBDEVICE |= {"sqrt_rn": torch.sqrt, "rcp_rn": torch.reciprocal, "rint": torch.round}


@pytest.fixture
def device(monkeypatch):
    """The device for Triton kernels. The interpreter lacks libdevice, so PyTorch's functions replace it."""
    tl = pytest.importorskip("triton.language")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import TensorHandle

    def wrap_for_interpreter(function):
        return lambda x: tl.tensor(TensorHandle(function(torch.tensor(x.handle.data)).numpy(), x.handle.dtype), x.type)

    for name, function in LIBDEVICE.items():
        monkeypatch.setattr(libdevice, name, wrap_for_interpreter(function))
    monkeypatch.setattr(libdevice, "div_rn", lambda x, y: x / y)
    return torch.device("cpu")
