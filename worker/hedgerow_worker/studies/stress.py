"""Variations of a study's market: stress scenarios for scoring, and parameter ranges for training.

In each, the policy and the classical hedges still compute their Greeks in the study's original model.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import scipy
import torch
from pydantic import Field
from scipy import special

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.errors import RequestError, format_unknown_name, prefix_error_field
from hedgerow_worker.hedging.sampling import Sample, Sampler
from hedgerow_worker.kernels import noise
from hedgerow_worker.market.dynamics.base import Tensors, to_tensor
from hedgerow_worker.market.market import Market
from hedgerow_worker.progress import Monitor
from hedgerow_worker.spec import Positive, Spec

_MARKET_COUNT = 16
# These would change the contract, or the growth that the account assumes.
_FIXED_PARAMETERS = ("spot", "dividend_yield", "drift", "steps_per_year")


class Stress(Spec, frozen=True):
    """Settings of the stress scenarios. `jump_intensity` is per year, and jump sizes are log returns."""

    paths: Annotated[int, Field(le=1 << 30)] = 20_000
    volatility_multiple: Annotated[float, Field(gt=1, le=5)] = 1.25
    jump_intensity: Annotated[float, Field(ge=0, le=250)] = 4.0
    jump_mean: Annotated[float, Field(ge=-1, le=1)] = -0.05
    jump_volatility: Annotated[float, Field(ge=0, le=1)] = 0.05
    cost_multiple: Positive = 2.0

    def generate_stress_scenarios(self, sampler: Sampler) -> Iterator[tuple[str, Sampler, float]]:
        """Yield each stress scenario's name, sampler and multiple of the trading costs."""
        market = sampler.market
        for factor in (self.volatility_multiple, 1 / self.volatility_multiple):
            shifted = market.with_underlyings([model.scale_volatility(factor) for model in market.underlyings])
            try:
                shifted.check_consistency()
            except RequestError:  # The scheme's step is too long at this volatility.
                continue
            yield f"volatility times {factor:.3g}", sampler.with_market(shifted), 1.0
        name = f"{self.jump_intensity:g} jumps a year of {self.jump_mean:+.0%} ± {self.jump_volatility:.0%}"
        yield name, sampler.with_perturbation(lambda paths, first: self._add_jumps(sampler, paths, first)), 1.0
        if any(item.has_costs for item in sampler.scenario.instruments):
            yield f"costs times {self.cost_multiple:g}", sampler, self.cost_multiple

    def _add_jumps(self, sampler: Sampler, paths: Sequence[Tensors], first_path: int) -> list[Tensors]:
        """Add compensated compound Poisson jumps, common to all spots. Option marks do not price them."""
        dates, interval = sampler.market.dates, sampler.market.grid.interval
        path_ids = torch.arange(paths[0]["spot"].shape[1]) + noise.to_i64(first_path)
        keys = noise.make_stream_keys(sampler.seed, "jumps", 2)
        count_draws, size_draws = (noise.draw_uniforms(key, path_ids, dates, torch.float64).T for key in keys)
        mean_count = self.jump_intensity * interval
        count_cdf = to_tensor(special.pdtr(range(math.ceil(20 + 3 * mean_count)), mean_count))
        counts = torch.searchsorted(count_cdf, count_draws.contiguous()).double()
        normals = torch.special.ndtri(size_draws.clamp_min(1e-16))
        jumps = counts * self.jump_mean + counts.sqrt() * self.jump_volatility * normals
        returns = jumps - mean_count * math.expm1(self.jump_mean + self.jump_volatility**2 / 2)
        growth, squares = (torch.nn.functional.pad(moves.cumsum(0), (0, 0, 1, 0)) for moves in (returns, jumps**2))
        return [
            {**path, "spot": path["spot"] * growth.exp(), "log_spot": path["log_spot"] + growth}
            | ({"accrued": path["accrued"] + squares} if "accrued" in path else {})
            for path in paths
        ]


class ParameterRange(Spec, frozen=True):
    """An interval of one underlying's model parameter, for training under parameter uncertainty."""

    parameter: str
    underlying: str | None = None
    low: float
    high: float

    def apply_to(self, market: Market, fraction: float) -> Market:
        """Return `market` with the parameter set to `low + fraction * (high - low)`."""
        models, leg = list(market.underlyings), market.get_index(self.underlying)
        parameters = [name for name, value in models[leg] if isinstance(value, float) and name not in _FIXED_PARAMETERS]
        if self.parameter not in parameters:
            raise RequestError("parameter", format_unknown_name(self.parameter, parameters))
        if self.high <= self.low:
            raise RequestError("high", f"must be above low, {self.low:g}")
        value = self.low + fraction * (self.high - self.low)
        models[leg] = type(models[leg]).parse(models[leg].to_dict() | {self.parameter: value})
        (changed := market.with_underlyings(models)).check_consistency()  # type: ignore[arg-type]
        return changed


class Mixture:
    """Samples equally from markets whose parameters form a Latin hypercube over `ranges`."""

    def __init__(self, sampler: Sampler, ranges: Sequence[ParameterRange]) -> None:
        self.elements_per_path, self.samplers = sampler.elements_per_path, []
        points = scipy.stats.qmc.LatinHypercube(len(ranges), scramble=False, rng=sampler.seed).random(_MARKET_COUNT)
        for point in points.tolist():
            market = sampler.market
            for index, (interval, fraction) in enumerate(zip(ranges, point, strict=True)):
                with prefix_error_field(f"ranges[{index}]"):
                    market = interval.apply_to(market, fraction)
            self.samplers.append(sampler.with_market(market))

    def to_device(self, device: torch.device) -> Mixture:
        """Return a copy that simulates on `device`."""
        mixture = copy.copy(self)
        mixture.samplers = [sampler.to_device(device) for sampler in self.samplers]
        return mixture

    def sample_paths(self, first_path: int, count: int, dtype: torch.dtype, monitor: Monitor) -> Sample:
        """Sample `count` paths, in one contiguous block for each market."""
        edges = [count * index // _MARKET_COUNT for index in range(_MARKET_COUNT + 1)]
        parts = [
            sampler.sample_paths(first_path + start, stop - start, dtype, Monitor(cancelled=monitor.cancelled))
            for sampler, start, stop in zip(self.samplers, edges, edges[1:], strict=False)
            if stop > start
        ]
        arrays = {name: torch.cat([part.batch.arrays[name] for part in parts]) for name in parts[0].batch.arrays}
        return Sample(Batch(arrays), {}, sum(part.redraw_count for part in parts))
