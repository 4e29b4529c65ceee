"""European prices from a moment generating function, E[exp(s X)] = exp(A(s) + B(s) v), where X is the log return.

The inversion integral runs along Re s = 1/2 with sinh-spaced nodes (Boyarchenko and Levendorskii, 2019), so it needs no
maturity-dependent cutoff. It is evaluated on a straight contour and on one bent in the direction in which exp(s x)
decays, x being the log moneyness. Each point uses the contour whose coarse and fine sums differ less.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.compiled import compilable, compiled
from hedgerow_worker.errors import RequestError
from hedgerow_worker.numerics.estimation import Floats

Exponents = Callable[[Tensor], tuple[Tensor, Tensor]]
Payoff = Literal["call", "digital"]
Channel = Literal["value", "by_log_forward", "by_variance"]
Table = NDArray[np.float32]

_STEP, _NODE_COUNT, _CONTOUR_SLOPE = 0.05, 480, math.tan(math.pi / 8)
_NEGLIGIBLE_EXPONENT, _MAX_EXPONENT = -38.0, 300.0
_TOLERANCE = 1e-4  # On the difference of the coarse and fine sums. The fine sum's error is about its square.

# Tables are uniform in asinh(x / unit), because the return's density is sharply peaked at a variance near zero.
_MONEYNESS_UNIT, _MONEYNESS_END, _MONEYNESS_POINTS = 2e-5, math.asinh(6 / 2e-5), 384
_VARIANCE_UNIT, _VARIANCE_END, _VARIANCE_POINTS = 1e-6, math.asinh(25 / 1e-6), 80


@functools.cache
def _build_contour(side: int) -> tuple[Tensor, Tensor]:
    """Return the nodes and quadrature weights of the upper half contour; `side` bends it left (-1) or right (1)."""
    y = _STEP * torch.arange(_NODE_COUNT, dtype=torch.float64)
    nodes = torch.complex(0.5 + 0.5 * side * _CONTOUR_SLOPE * (y.cosh() - 1), 0.5 * y.sinh())
    weights = torch.complex(0.5 * y.cosh(), -0.5 * side * _CONTOUR_SLOPE * y.sinh()) * (_STEP / math.pi)
    weights[0] /= 2
    return nodes, weights


def invert_transform(
    exponents: Exponents,
    payoff: Payoff,
    moneyness: Tensor,
    variances: Tensor,
    channels: Sequence[Channel] = ("value",),
    rows: Tensor | None = None,
) -> Tensor:
    """Return [channels, variances, moneyness] of an undiscounted call over its strike, or of a digital call.

    `moneyness` is log(forward / strike), and autograd gives two derivatives in it. `channels` selects the value and its
    derivatives. If `rows` is given, it has the index into `variances` of each moneyness, and the result's `variances`
    axis has length 1.
    """
    constant, loading = straight_exponents = exponents(_build_contour(0)[0])
    is_large = ~((constant.real + loading.real * variances[:, None]).detach() < _NEGLIGIBLE_EXPONENT)
    # Drop the nodes beyond which the straight contour's integrand is negligible: a bent one could only overflow there.
    is_active = is_large.flip(1).cummax(1).values.flip(1).roll(8, 1) | is_large | (torch.arange(_NODE_COUNT) < 8)
    is_active = is_active[:, : int(is_active.any(0).sum())]

    def integrate(side: int, mask: Tensor | slice) -> tuple[Tensor, Tensor]:
        s, weights = (part[: is_active.shape[1]] for part in _build_contour(side))
        constant, loading = exponents(s) if side else (part[..., : len(s)] for part in straight_exponents)
        exponent = torch.where(is_active, constant + loading * variances[:, None], -_MAX_EXPONENT)
        transform = torch.complex(exponent.real.clamp(-_MAX_EXPONENT, _MAX_EXPONENT), exponent.imag).exp() * weights / s
        transform = transform / (s - 1) if payoff == "call" else transform
        factors: dict[str, Tensor | int] = {"value": 1, "by_log_forward": s, "by_variance": loading}
        terms = torch.stack([transform * factors[channel] for channel in channels])
        x = moneyness[mask].detach()
        if moneyness.requires_grad:  # A Taylor series in x is much cheaper to differentiate than exp(s x).
            terms = torch.cat([terms, terms * s, terms * (s * s / 2)])
        phases, amplitudes = s.imag[:, None] * x, (s.real[:, None] * x).clamp_min(-_MAX_EXPONENT).exp()
        waves = amplitudes * phases.cos(), amplitudes * phases.sin()
        even, odd = (
            terms.real[..., first::2] @ waves[0][first::2] - terms.imag[..., first::2] @ waves[1][first::2]
            for first in (0, 1)
        )
        if rows is not None:
            even, odd = (sums[:, rows[mask], torch.arange(len(x))][:, None] for sums in (even, odd))
        if moneyness.requires_grad:
            offset = moneyness[mask] - x
            even, odd = (a + offset * (b + offset * c) for a, b, c in (even.chunk(3), odd.chunk(3)))
        return even + odd, (even - odd).detach().abs().nan_to_num(math.inf)

    is_in_the_money = moneyness > 0
    straight, straight_error = integrate(0, slice(None))
    bent, bent_error = torch.empty_like(straight), torch.empty_like(straight_error)
    for side, mask in ((-1, is_in_the_money), (1, ~is_in_the_money)):
        if mask.any():
            bent[..., mask], bent_error[..., mask] = integrate(side, mask)
    errors = torch.minimum(straight_error, bent_error)[0] / moneyness.detach().exp().clamp_min(1)
    if channels[0] == "value" and float(errors.mean() if rows is None else errors.max()) > _TOLERANCE:
        raise RequestError("", "its values cannot be computed accurately: its return distribution is nearly a lattice")
    results = torch.where(bent_error <= straight_error, bent, straight)
    has_residue = torch.tensor([payoff == "call" and channel != "by_variance" for channel in channels])
    return results + has_residue[:, None, None] * moneyness.exp()


def build_table(exponents: Exponents, payoff: Payoff, channels: Sequence[Channel], has_variance: bool) -> Table:
    """Return `invert_transform` on the grid of `interpolate_tables`, as [variance, moneyness, channel].

    An extra last channel has exp(moneyness). Without `has_variance`, one row is computed and repeated.
    """
    x = _MONEYNESS_UNIT * torch.linspace(-_MONEYNESS_END, _MONEYNESS_END, _MONEYNESS_POINTS, dtype=torch.float64).sinh()
    variances = _VARIANCE_UNIT * torch.linspace(0, _VARIANCE_END, _VARIANCE_POINTS, dtype=torch.float64).sinh()
    table = invert_transform(exponents, payoff, x, variances if has_variance else variances[:1], channels)
    table = torch.cat([table, x.exp().expand(1, table.shape[1], -1)])
    return table.expand(-1, -1 if has_variance else 4, -1).permute(1, 2, 0).float().contiguous().numpy()


def interpolate_tables(tables: Sequence[Table], moneyness: Tensor, variances: Tensor) -> Tensor:
    """Return [channels, dates, paths] by bicubic interpolation of one table per date, at arguments [dates, paths]."""
    columns = _to_grid_index(moneyness / _MONEYNESS_UNIT, -_MONEYNESS_END, _MONEYNESS_END, _MONEYNESS_POINTS)
    rows = _to_grid_index(variances / _VARIANCE_UNIT, 0, _VARIANCE_END, tables[0].shape[0])
    if moneyness.device.type != "cpu":
        return _interpolate_on_device(torch.from_numpy(np.stack(tables)).to(moneyness.device), rows, columns)
    results = np.empty((len(tables), tables[0].shape[2], moneyness.shape[1]))
    for table, row, column, result in zip(tables, rows.numpy(), columns.numpy(), results, strict=True):
        _interpolate(table, row, column, result)
    return torch.from_numpy(results).transpose(0, 1)


def _to_grid_index(scaled: Tensor, first: float, last: float, points: int) -> Tensor:
    transformed = (scaled.abs() + (scaled * scaled + 1).sqrt()).log().copysign(scaled)  # Faster than torch.asinh.
    return ((transformed.clamp(first, last) - first) * ((points - 1) / (last - first))).contiguous()


def _interpolate_on_device(tables: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Interpolate as `_interpolate` does, in tensor operations that run on any device."""
    date_count, height, width, _ = tables.shape
    top, left = (rows.floor() - 1).clamp(0, height - 4), (columns.floor() - 1).clamp(0, width - 4)
    corners = (torch.arange(date_count, device=tables.device)[:, None] * height + top.long()) * width + left.long()
    channels, column_weights = tables.flatten(0, 2).T, _compute_cubic_weights(columns - left)
    return sum(  # type: ignore[return-value]
        row_weight * sum(weight * channels[:, corners + (i * width + j)] for j, weight in enumerate(column_weights))
        for i, row_weight in enumerate(_compute_cubic_weights(rows - top))
    )


@compilable
def _compute_cubic_weights(t: Any) -> Any:
    """Return the Lagrange weights at `t` of the four nodes 0, 1, 2 and 3."""
    return (
        (1 - t) * (t - 2) * (t - 3) / 6,
        t * (t - 2) * (t - 3) / 2,
        t * (1 - t) * (t - 3) / 2,
        t * (t - 1) * (t - 2) / 6,
    )


@compilable
def _locate_stencil(position: float, points: int) -> tuple[int, tuple[float, float, float, float]]:
    first = min(max(int(position) - 1, 0), points - 4)
    return first, _compute_cubic_weights(position - first)


@compiled
def _interpolate(table: Table, rows: Floats, columns: Floats, results: Floats) -> None:
    for path in range(len(rows)):
        top, row_weights = _locate_stencil(rows[path], table.shape[0])
        left, (a, b, c, d) = _locate_stencil(columns[path], table.shape[1])
        for channel in range(table.shape[2]):
            total = 0.0
            for offset in range(4):
                row = table[top + offset, left:, channel]
                total += row_weights[offset] * (a * row[0] + b * row[1] + c * row[2] + d * row[3])
            results[channel, path] = total
