"""The default training device, and device capabilities."""

from typing import Any

import torch


def get_default_target() -> str | dict[str, Any]:
    """Return a study's default `target`. It is never Metal, which has no fused kernels."""
    return {"cuda": {"index": 0}} if torch.cuda.is_available() else "cpu"


def has_float64(device: torch.device) -> bool:
    """Return whether `device` supports float64, which Metal does not."""
    return device.type != "mps"
