"""Counter-based random numbers: a draw depends on its key and position alone, on every device.

The generator is SplitMix64 (Steele, Lea and Flood, 2014). Its n-th state is key + n * GAMMA, so any draw can be
computed without those before it.
"""

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.compiled import compilable

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
SHIFTS = (30, 27, 31)
MANTISSA_BITS = {torch.float32: 24, torch.float64: 52}

_MULTIPLIER_1, _MULTIPLIER_2 = (np.uint64(multiplier) for multiplier in MULTIPLIERS)


def to_i64(value: int) -> int:
    """Return the int64 with the same low 64 bits as `value`."""
    return (value + 2**63) % 2**64 - 2**63


@compilable
def draw_bits(key: np.uint64, position: np.uint64) -> np.uint64:
    """Return the 64 bits at `position` of the stream `key`. Also accepts arrays, which overflow without a warning."""
    bits = key + (position + np.uint64(1)) * np.uint64(GAMMA)
    bits = (bits ^ (bits >> np.uint64(SHIFTS[0]))) * _MULTIPLIER_1
    bits = (bits ^ (bits >> np.uint64(SHIFTS[1]))) * _MULTIPLIER_2
    return bits ^ (bits >> np.uint64(SHIFTS[2]))


def make_stream_keys(seed: int, purpose: str, count: int) -> Tensor:
    """Return `count` int64 keys, independent for each `seed` and `purpose`. All 64 bits of `seed` are used."""
    entropy = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return torch.from_numpy(entropy.generate_state(count, np.uint64).view(np.int64))


def shift_right(numbers: Tensor, count: int) -> Tensor:
    """Shift int64 `numbers` right by `count` bits, logically: PyTorch's shift is arithmetic, so it is masked."""
    return (numbers >> count) & ((1 << (64 - count)) - 1)


def draw_tensor_bits(key: Tensor | int, positions: Tensor) -> Tensor:
    """Return `draw_bits` for int64 tensors."""
    mixed = key + (positions + 1) * to_i64(GAMMA)
    for count, multiplier in zip(SHIFTS, MULTIPLIERS, strict=False):
        mixed = (mixed ^ shift_right(mixed, count)) * to_i64(multiplier)
    return mixed ^ shift_right(mixed, SHIFTS[2])


def draw_uniforms(key: Tensor, paths: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return uniforms on [0, 1), [paths, width]. Entry j of path p is position p * width + j of the stream `key`."""
    positions, bit_count = paths[:, None] * width + torch.arange(width, device=paths.device), MANTISSA_BITS[dtype]
    return shift_right(draw_tensor_bits(key, positions), 64 - bit_count).to(dtype) * 2.0**-bit_count
