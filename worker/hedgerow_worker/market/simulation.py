"""Simulation of a market on the kernels. Paths are float64, and depend only on their seed and index."""

import collections
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.kernels import noise, selection
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.recurrence import Feed, Operands, Recurrence, Tensors, make_spans
from hedgerow_worker.market.market import Market, compute_spot, strip_prefix

_MAX_ATTEMPTS = 100
_CPU = torch.device("cpu")


def _build_recurrence(market: Market, extra_constants: Mapping[str, Tensor]) -> tuple[Recurrence, Operands]:
    """Return the market's steps as a recurrence with a zero initial state and no outputs, and its operands."""
    tables, steps = market.build_tables(), market.grid.steps + 1
    coefficients = {**market.compute_coefficients(), **extra_constants}
    columns = {name: torch.atleast_1d(value).expand(steps, -1) for name, value in coefficients.items()}
    noise_widths = {f"draw {index}": 1 for index in range(market.draw_count)}
    recurrence = Recurrence(
        begin=lambda constants, inputs: {},
        step=lambda tables, constants, inputs, state: market.advance_state(
            {**tables, **constants}, [inputs[name] for name in noise_widths], state
        ),
        finish=lambda constants, inputs, state: {},
        state={name: value.numel() for name, value in market.build_initial_state().items()},
        noise=noise_widths,
        constants={name: values.shape[1] for name, values in columns.items()},
        weights={name: tuple(table.shape) for name, table in tables.items()},
        frozen=frozenset(tables),
    )
    table = torch.cat(list(columns.values()), 1)
    weights = torch.cat([table.new_empty(0), *tables.values()])
    return recurrence, Operands(steps, 0, torch.cat([table, table[-1:]]), weights=weights)


def _make_keys(market: Market, seed: int, purpose: str) -> Tensor:
    key_count = (market.grid.steps + 1) * market.draw_count
    return noise.make_stream_keys(seed, purpose, key_count).view(-1, market.draw_count)


class Simulator:
    """Monte Carlo simulator of whole paths, from counter-based uniforms and Box-Muller normals.

    Each underlying's class documents its scheme, bias and source. Paths omit the state names in `excluded`. If
    `differentiable` is true, paths carry gradients with respect to the parameters.
    """

    def __init__(self, market: Market, seed: int, excluded: Sequence[str] = (), differentiable: bool = False) -> None:
        self.market, self.seed = market, seed
        initial = market.build_initial_state()
        template, operands = _build_recurrence(market, {f"initial {name}": value for name, value in initial.items()})
        spots = {f"{index}.{name}": 1 for index in range(len(market.underlyings)) for name in ("spot", "log_spot")}
        widths, omitted = {**template.state, **spots}, ("log_return", *excluded)

        def advance_and_record(tables: Tensors, constants: Tensors, inputs: Tensors, state: Tensors) -> Tensors:
            after = template.step(tables, constants, inputs, state)
            return {**after} | {f"{name} today": value for name, value in {**after, **state}.items()}

        # Each step records the state that it starts from, so one extra step records the last date.
        recurrence = replace(
            template,
            begin=lambda constants, inputs: {name: constants[f"initial {name}"] for name in initial},
            step=advance_and_record,
            records={f"{name} today": width for name, width in widths.items() if name.partition(".")[2] not in omitted},
        )
        self.kernel = (
            PlainKernel(recurrence, "Greeks need autograd")
            if differentiable
            else selection.select_kernel(recurrence, torch.float64, _CPU, cache_key=("paths", market, *excluded))
        )
        self._operands = replace(operands, keys=_make_keys(market, seed, "market 0"))
        self._by_device: dict[torch.device, Simulator] = {}
        constant_path = {name: value.view(1, -1, 1).expand(market.dates + 1, -1, 1) for name, value in initial.items()}
        self.initial_paths = self._split_underlyings(constant_path)
        """Each underlying's initial state, repeated at every date."""

    def to_device(self, device: torch.device) -> Simulator:
        """Return a cached simulator of the same paths on `device`."""
        if device.type == "cpu":
            return self
        if device not in self._by_device:
            simulator = copy.copy(self)
            simulator.kernel = selection.select_kernel(self.kernel.recurrence, torch.float64, device)
            simulator._operands = self._operands.to(device)
            self._by_device[device] = simulator
        return self._by_device[device]

    def simulate_paths(self, first_path: int, count: int) -> tuple[list[dict[str, Tensor]], int]:
        """Return each underlying's `count` paths from index `first_path`, and the number of redrawn paths."""
        operands = replace(self._operands, paths=count, first_path=first_path)
        paths = self._run_kernel(operands)
        model = self.market.underlyings[0]  # A model that rejects paths must be the market's only underlying.
        invalid = model.find_invalid_paths(paths[0])
        redrawn_count = 0 if invalid is None else int(invalid.sum())
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            if invalid is None or not invalid.any():
                return paths, redrawn_count
            first, last = invalid.nonzero()[[0, -1], 0].tolist()
            keys = _make_keys(self.market, self.seed, f"market {attempt}").to(operands.keys.device)
            [redrawn] = self._run_kernel(replace(operands, keys=keys), first, last + 1)
            for name, values in paths[0].items():
                values[..., invalid] = redrawn[name][..., invalid[first : last + 1]]
            invalid = model.find_invalid_paths(paths[0])
        raise RequestError("market.dates", "is so large that nearly every path leaves the model's range")

    def _run_kernel(self, operands: Operands, start: int = 0, stop: int | None = None) -> list[dict[str, Tensor]]:
        records = self.kernel.forward(operands, start, stop or operands.paths)
        by_date = {name: values.permute(1, 2, 0)[:: self.market.grid.substeps] for name, values in records.items()}
        return self._split_underlyings({name.removesuffix(" today"): values for name, values in by_date.items()})

    def _split_underlyings(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Split the market's tensors [dates, width, paths] by underlying, and drop the axis where the width is 1."""
        squeezed = {name: values.squeeze(1) for name, values in tensors.items()}
        return [strip_prefix(squeezed, index) for index in range(len(self.market.underlyings))]


@dataclass(frozen=True)
class States:
    """Paths at one date, each field [paths, width].

    `returns` is each stock's return in excess of cash since the previous date, discounted to that date. Its mean is
    zero under the pricing measure.
    """

    state: Tensor
    spots: Tensor
    returns: Tensor
    factors: Tensor | None = None


class Stepper:
    """Advances arbitrary states between dates by the schemes of `Simulator`, without recording or redrawing paths."""

    def __init__(self, market: Market) -> None:
        self.market, (template, self._operands) = market, _build_recurrence(market, {})
        self._spans = make_spans(template.state)
        initial = torch.cat([value.view(1, -1) for value in market.build_initial_state().values()], 1)
        constants = {name: self._operands.constants[0, span] for name, span in template.constant_spans.items()}
        fields = self._collect_outputs(constants, {"state": initial}, self._unpack_state(initial))
        self.initial_states = States(**fields)
        self.factor_count = fields["factors"].shape[1] if "factors" in fields else 0
        recurrence = replace(
            template,
            begin=lambda constants, inputs: self._unpack_state(inputs["state"]),
            finish=self._collect_outputs,
            results={name: values.shape[1] for name, values in fields.items()},
            feeds={"state": Feed("state", initial.shape[1], None)},
        )
        self._kernel = selection.select_kernel(recurrence, torch.float64, _CPU, cache_key=("states", market))

    def make_keys(self, seed: int, purpose: str) -> Tensor:
        """Return the random keys [steps + 1, draws] of the stream that `seed` and `purpose` identify."""
        return _make_keys(self.market, seed, purpose)

    def advance_states(self, state: Tensor, date: int, end_date: int, keys: Tensor, first_path: int) -> States:
        """Advance `state` [paths, width] from `date` to `end_date`. Row 0 uses the draws of path `first_path`."""
        first, last = date * self.market.grid.substeps, end_date * self.market.grid.substeps
        constants, weights, sources = self._operands.constants, self._operands.weights, {"state": state.contiguous()}
        operands = Operands(last - first, len(state), constants[first:], sources, weights, keys[first:], 0, first_path)
        return States(**self._kernel.forward(operands, 0, len(state)))

    def generate_states(self, dates: Sequence[int], paths: int, keys: Tensor, first_path: int) -> Iterator[States]:
        """Yield the states of `paths` paths at each of `dates`, which must start at 0."""
        initial = vars(self.initial_states)
        fields = {name: values.expand(paths, -1) for name, values in initial.items() if values is not None}
        yield (states := States(**fields))
        for date, end_date in itertools.pairwise(dates):
            yield (states := self.advance_states(states.state, date, end_date, keys, first_path))

    def _unpack_state(self, state: Tensor) -> dict[str, Tensor]:
        return {name: state[:, span] for name, span in self._spans.items()}

    def _collect_outputs(self, constants: Tensors, inputs: Tensors, state: Tensors) -> dict[str, Tensor]:
        before, parts = self._unpack_state(inputs["state"]), collections.defaultdict(list)
        for index, model in enumerate(self.market.underlyings):
            after = strip_prefix(state, index)
            parts["spots"].append(compute_spot(strip_prefix(constants, index), after)["spot"])
            parts["returns"].append((after["log_return"] - before[f"{index}.log_return"]).expm1())
            parts["factors"] += model.get_factors(after).values()
        parts["state"] = [state[name] for name in self._spans]
        return {name: torch.cat(columns, 1) for name, columns in parts.items() if columns}
