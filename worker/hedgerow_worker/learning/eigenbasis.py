"""SOAP (Vyas and others, 2024): Adam run in the eigenbasis of each layer's recent gradients.

Features such as a spot, a mark and a delta are strongly correlated, which slows plain Adam. The basis lasts for one
training run; the moments that a run commits are rotated back to the basis of the weights.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.compiled import compilable
from hedgerow_worker.learning.optimizer import TrainState
from hedgerow_worker.learning.policies.base import Policy

Reals = NDArray[np.floating]

REFRESH_UPDATES = 25
_DECAY, _MAX_LAYER_WIDTH = 0.99, 300
_STATISTICS, _VECTORS, _TRANSPOSED = range(3)


class Bases(NamedTuple):
    """Each rotated layer's gradient statistics and eigenvectors.

    `layers` has rows of (start index, rows, columns). `sides` is [layer, row or column side, kind, flat square matrix].
    `scratch` is scratch memory for one matrix.
    """

    layers: NDArray[np.int64]
    sides: Reals
    scratch: Reals


def create_bases(policy: Policy, rotated: bool) -> Bases:
    """Return identity bases, or none unless `rotated`. A layer's bias follows its matrix and counts as one more row."""
    layers = [
        (policy.spans[f"{name}.weight"].start, rows + 1, columns)
        for name in (policy.rotated_layers if rotated else ())
        for rows, columns in [policy.parameters[f"{name}.weight"].shape]
        if max(rows, columns) <= _MAX_LAYER_WIDTH
    ]
    max_width, dtype = max((max(layer[1:]) for layer in layers), default=0), f"f{policy.config.dtype.itemsize}"
    matrices = np.zeros((len(layers), 2, 3, max_width**2), dtype)
    bases = Bases(np.array(layers, np.int64).reshape(-1, 3), matrices, np.empty(max_width**2, dtype))
    for sides, (_, *sizes) in zip(bases.sides, layers, strict=True):
        for side, size in zip(sides, sizes, strict=True):
            side[_VECTORS:, : size * size] = np.eye(size).ravel()
    return bases


def refresh_bases(bases: Bases, state: TrainState, is_first: bool) -> None:
    """Change to the eigenvectors of the accumulated gradient statistics, and rotate the first moments in place.

    The second moments are rotated only if `is_first`; afterwards they stay with their eigenvalue's rank. Mixing them
    each time would leak large moments into small ones, which the basis exists to separate.
    """
    for layer, sides in zip(bases.layers, bases.sides, strict=True):
        rotations = []
        for side, size in zip(sides, layer[1:], strict=True):
            statistics, vectors, transposed = side[:, : size * size].reshape(3, size, size)
            eigenvectors = np.linalg.eigh(statistics.astype(np.float64))[1]
            rotations.append(transposed @ eigenvectors)
            vectors[:], transposed[:] = eigenvectors, eigenvectors.T
        _rotate_moments(state, layer, rotations, is_first)


def unrotate_state(bases: Bases, state: TrainState) -> TrainState:
    """Return a copy of `state` with its moments rotated back to the basis of the weights."""
    copy = state.copy()
    for layer, sides in zip(bases.layers, bases.sides, strict=True):
        rotations = [side[_TRANSPOSED, : n * n].reshape(n, n) for side, n in zip(sides, layer[1:], strict=True)]
        _rotate_moments(copy, layer, rotations, True)
    return copy


def _rotate_moments(state: TrainState, layer: NDArray[np.int64], rotations: list[Reals], includes_second: bool) -> None:
    (start, rows, columns), (left, right) = layer.tolist(), rotations
    # Second moments are variances, so they mix by squared cosines.
    for moments, power in ((state.first_moments, 1), (state.second_moments, 2))[: 1 + includes_second]:
        block = moments[start : start + rows * columns].view(rows, columns)
        rotated = left.T**power @ block.numpy(force=True) @ right**power
        block.copy_(torch.from_numpy(rotated.astype(f"f{block.itemsize}")))


class TensorBases:
    """A device copy of the bases for a run of updates. `refresh_bases` works on the host copy, between runs."""

    def __init__(self, bases: Bases, device: torch.device) -> None:
        self._host = torch.from_numpy(bases.sides)
        self._sides = self._host.to(device)
        self._layers = []
        for (start, *sizes), sides in zip(bases.layers.tolist(), self._sides, strict=True):
            left, right = (side[:, : n * n].view(3, n, n) for side, n in zip(sides, sizes, strict=True))
            self._layers.append((slice(start, start + sizes[0] * sizes[1]), left, right))

    def upload(self) -> None:
        self._sides.copy_(self._host)

    def download(self) -> None:
        self._host.copy_(self._sides)

    def rotate_gradient(self, clipped: Tensor) -> None:
        """Add the `clipped` gradient to the statistics, and rotate it into the eigenbases in place."""
        for span, left, right in self._layers:
            block = clipped[span].view(left.shape[1], -1)
            left[_STATISTICS].addmm_(block, block.T, beta=_DECAY)
            right[_STATISTICS].addmm_(block.T, block, beta=_DECAY)
            torch.mm(left[_TRANSPOSED] @ block, right[_VECTORS], out=block)

    def rotate_back(self, changes: Tensor) -> None:
        """Rotate the weight `changes` back from the eigenbases in place."""
        for span, left, right in self._layers:
            block = changes[span].view(left.shape[1], -1)
            torch.mm(left[_VECTORS] @ block, right[_TRANSPOSED], out=block)


@compilable
def rotate_gradient(bases: Bases, gradient: Reals, clip: float) -> None:
    """Add `gradient` times `clip` to the statistics, and rotate `gradient` into the eigenbases in place."""
    for index in range(len(bases.layers)):
        start, rows, columns = bases.layers[index, 0], bases.layers[index, 1], bases.layers[index, 2]
        block, left, right = gradient[start:], bases.sides[index, 0], bases.sides[index, 1]
        for row in range(rows):
            for column in range(columns):
                bases.scratch[column * rows + row] = block[row * columns + column] * clip * clip
        _multiply(block, bases.scratch, left[_STATISTICS], rows, columns, rows, _DECAY)
        _multiply(bases.scratch, block, right[_STATISTICS], columns, rows, columns, _DECAY)
        _multiply(left[_TRANSPOSED], block, bases.scratch, rows, rows, columns, np.float64(0))
        _multiply(bases.scratch, right[_VECTORS], block, rows, columns, columns, np.float64(0))


@compilable
def rotate_back(bases: Bases, changes: Reals) -> None:
    """Rotate the weight `changes` back from the eigenbases in place."""
    for index in range(len(bases.layers)):
        block, rows, columns = changes[bases.layers[index, 0] :], bases.layers[index, 1], bases.layers[index, 2]
        _multiply(bases.sides[index, 0, _VECTORS], block, bases.scratch, rows, rows, columns, np.float64(0))
        _multiply(bases.scratch, bases.sides[index, 1, _TRANSPOSED], block, rows, columns, columns, np.float64(0))


@compilable
def _multiply(left: Reals, right: Reals, result: Reals, rows: int, inner: int, columns: int, decay: float) -> None:
    """Set result = decay * result + left @ right, on flat row-major matrices."""
    for row in range(rows):
        result_row = result[row * columns : (row + 1) * columns]
        for column in range(len(result_row)):
            result_row[column] = result_row[column] * decay if decay else 0
        for term in range(inner):
            factor, right_row = left[row * inner + term], right[term * columns : (term + 1) * columns]
            for column in range(len(result_row)):
                result_row[column] += factor * right_row[column]
