"""Elementwise operations on vectors. Elementary functions are polynomial approximations, accurate to a few ulps."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from hedgerow_worker.kernels import noise
from hedgerow_worker.kernels.graph import COMPARISONS
from hedgerow_worker.kernels.simd.builder import I32, Value

# ln 2 and pi as sums whose first terms are short enough that multiples of them are exact.
_LN2 = (0.693359375, -2.1219444005469057e-4)
_PI = (3.140625, 9.67502593994140625e-4, 1.5099579909783765e-7)
_ERF_SATURATION, _TANH_SATURATION = 6.0, 7.9


def _is_float32(x: Value) -> bool:
    return x.code.geometry.item_bytes == 4


def _get_format(x: Value) -> tuple[ir.VectorType, int, int]:
    """Return the integer vector type of the same size, the number of fraction bits and the exponent bias."""
    geometry = x.code.geometry
    bits = ir.VectorType(ir.IntType(8 * geometry.item_bytes), geometry.lanes)
    return (bits, 23, 127) if _is_float32(x) else (bits, 52, 1023)


def _evaluate_series(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial. Above 8 coefficients, even and odd terms are split, which halves the dependency chain."""
    if len(coefficients) <= 8:
        return _apply_horner(x, coefficients)
    return _apply_horner(x * x, coefficients[::2]) + x * _apply_horner(x * x, coefficients[1::2])


def _apply_horner(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.coerce(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _select_extreme(x: Value, comparison: str, y: Value) -> Value:
    """Return `y` where `x <comparison> y` holds, else `x`. A NaN in either propagates, as in PyTorch."""
    selected = x.compare(comparison, y).select(y, x)
    return selected if isinstance(y.raw, ir.Constant) else y.compare("!=", y).select(y, selected)


def _clamp(x: Value, low: float, high: float) -> Value:
    return _select_extreme(_select_extreme(x, "<", x.coerce(low)), ">", x.coerce(high))


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Return `scale` and `rest` with exp(x) = scale * (1 + rest). `scale` is 0 or infinite at the ends of the range."""
    code, (bits, fraction, bias) = x.code, _get_format(x)
    # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    shifter = 1.5 * 2.0**fraction + bias
    shifted = x * (1 / math.log(2)) + shifter
    power = shifted - shifter
    reduced = x - power * _LN2[0] - power * _LN2[1]
    series = [1 / math.factorial(n) for n in range(1, 8 if _is_float32(x) else 14)]
    scale = code.emit("bitcast", code.emit("bitcast", shifted, bits) << fraction, code.vector)
    return scale, reduced * _evaluate_series(reduced, series)


def _exp(x: Value) -> Value:
    bias = _get_format(x)[2]
    scale, rest = _split_exp(_clamp(x, -bias * math.log(2), (bias + 1) * math.log(2)))
    return scale * (rest + 1)


def _bounded_expm1(x: Value) -> Value:
    scale, rest = _split_exp(x)
    return scale * rest + (scale - 1)


def _expm1(x: Value) -> Value:
    return x.compare(">", 40).select(_exp(x), _bounded_expm1(_clamp(x, -40, 40)))


@functools.cache
def _fit_tanh() -> tuple[list[float], list[float]]:
    """tanh(x) / x as a ratio of quartics in x^2, fitted for relative error where float32 has not saturated."""
    x = _TANH_SATURATION * np.sin(np.linspace(1e-4, math.pi / 2, 400))
    powers, target, denominator = (x[:, None] ** 2) ** np.arange(1, 5), np.tanh(x) / x, np.ones_like(x)
    for _ in range(6):  # Linear least squares, reweighted by the last denominator (Sanathanan and Koerner, 1963).
        design, weights = np.hstack([powers, -target[:, None] * powers]), 1 / (target * denominator)
        scales = np.abs(design * weights[:, None]).max(0)
        solution = np.linalg.lstsq(design * weights[:, None] / scales, (target - 1) * weights)[0] / scales
        denominator = 1 + powers @ solution[4:]
    return [1, *solution[:4]], [1, *solution[4:]]


def _tanh(x: Value) -> Value:
    if _is_float32(x):
        x, (numerator, denominator) = _clamp(x, -_TANH_SATURATION, _TANH_SATURATION), _fit_tanh()
        return x * _apply_horner(x * x, numerator) / _apply_horner(x * x, denominator)
    expm1 = _bounded_expm1(_clamp(x + x, -40, 40))
    return expm1 / (expm1 + 2)


def _log(x: Value) -> Value:
    code, (bits, fraction, bias) = x.code, _get_format(x)
    # Split x * sqrt(2) so that the mantissa of x lies within a factor of sqrt(2) of one.
    exponent = (code.emit("bitcast", x * math.sqrt(2), bits) >> fraction) - bias
    mantissa = code.emit("bitcast", code.emit("bitcast", x, bits) - (exponent << fraction), code.vector)
    power = code.emit("sitofp", code.emit("trunc", exponent, ir.VectorType(I32, bits.count)), code.vector)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * n + 1) for n in range(5 if _is_float32(x) else 11)]
    result = power * _LN2[0] + (power * _LN2[1] + ratio * _evaluate_series(ratio * ratio, series))
    special = x.compare("==", 0).select(-math.inf, x.compare("<", 0).select(math.nan, x))
    return (x.compare(">", 0) & x.compare("<", math.inf)).select(result, special)


def _log1p(x: Value) -> Value:
    total = x + 1
    # The ratio cancels the rounding of 1 + x (Goldberg, 1991).
    return total.compare("==", 1).select(x, _log(total) * (total - 1).compare("==", x).select(1, x / (total - 1)))


def _sine(x: Value, phase: float) -> Value:
    code = x.code
    half_periods = code.call_intrinsic("rint", x * (1 / math.pi) + phase)
    reduced = x
    for part in _PI:
        reduced = reduced - (half_periods - phase) * part
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7 if _is_float32(x) else 11)]
    sign = 1 - 2 * (half_periods - 2 * code.call_intrinsic("floor", half_periods * 0.5))
    return sign * reduced * _evaluate_series(reduced * reduced, series)


@functools.cache
def _fit_erfc(degree: int) -> list[float]:
    """exp(x^2) erfc(x) as a polynomial in y = (16 / (2 + x) - 5) / 3, which maps [0, 6] onto [-1, 1]."""
    scaled = np.vectorize(lambda y: math.exp((x := 16 / (3 * y + 5) - 2) * x) * math.erfc(x))
    return list(np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(scaled, degree)))


def _erf(x: Value) -> Value:
    magnitude = _clamp(x.code.call_intrinsic("fabs", x), 0, _ERF_SATURATION)
    scaled_tail = _evaluate_series((16 / 3) / (magnitude + 2) - 5 / 3, _fit_erfc(9 if _is_float32(x) else 19))
    return x.code.call_intrinsic("copysign", 1 - scaled_tail * _exp(0 - magnitude * magnitude), x)


def draw_uniform(key: Value, position: Value) -> Value:
    """Emit the draws of `noise.draw_uniforms`, for int64 vectors `key` and `position`."""
    code = key.code
    bits = key + (position + 1) * noise.to_i64(noise.GAMMA)
    for count, multiplier in zip(noise.SHIFTS, noise.MULTIPLIERS, strict=False):
        bits = (bits ^ (bits >> count)) * noise.to_i64(multiplier)
    if _is_float32(key):  # The last shift cannot reach the 24 bits that are kept.
        top = code.emit("trunc", bits >> 40, ir.VectorType(I32, code.geometry.lanes))
        return code.emit("sitofp", top, code.vector) * 2.0**-24
    # As the fraction of a number in [1, 2), since AVX2 cannot convert int64.
    return code.emit("bitcast", ((bits ^ (bits >> noise.SHIFTS[2])) >> 12) + (1023 << 52), code.vector) - 1


def _make_comparison(symbol: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.compare(symbol, y).select(1, 0)


def _make_intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.code.call_intrinsic(name, x)


POLYNOMIALS: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + _exp(0 - x)),
    "erf": _erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
}

# Truth values are the numbers 0 and 1; LLVM turns them back into masks within a loop.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "neg": lambda x: 0 - x,
    "sign": lambda x: x.compare(">", 0).select(1, 0) - x.compare("<", 0).select(1, 0),
    "maximum": lambda x, y: _select_extreme(x, "<", y),
    "minimum": lambda x, y: _select_extreme(x, ">", y),
    "where": lambda test, x, y: test.compare("!=", 0).select(x, y),
    "and": lambda x, y: (x.compare("!=", 0) & y.compare("!=", 0)).select(1, 0),
    "or": lambda x, y: (x.compare("==", 0) & y.compare("==", 0)).select(0, 1),
    **POLYNOMIALS,
    "abs": _make_intrinsic("fabs"),
    "round": _make_intrinsic("rint"),
    **{name: _make_intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc")},
    **{name: _make_comparison(symbol) for name, symbol in COMPARISONS.items()},
}
