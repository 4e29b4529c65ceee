"""The input of the kernels: a recurrence over dates, and the arrays that it reads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

SparseSeeder = Callable[[Tensor], tuple[Tensor | None, Tensor]]
"""Maps losses to the indices of the paths with a nonzero seed (None for all), and the objective's derivative there."""

LOSS = "loss"
"""The name of the result that is differentiated."""


@dataclass(frozen=True)
class Feed:
    """A per-path input: `width` columns of `source` at `lead` dates ahead, or constant over dates if `lead` is None."""

    source: str
    width: int
    lead: int | None = 0


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Three PyTorch functions and the widths of their arguments, by name.

    `begin(constants, inputs)` returns the initial state, in which missing entries are zero.
    `step(weights, constants, inputs, state)` returns the next state and the records, once per date.
    `finish(constants, inputs, state)` returns the results at the date after the last step.

    Inputs, states, records and results are [paths, width]; constants are [width] and may differ by date. `noise` names
    inputs that are uniform on [0, 1). `frozen` names weights that get no gradient. `integer_inputs` names the sources
    and constants that hold small integers, so that kernel validation draws such values for them.
    """

    begin: Callable[[Tensors, Tensors], Tensors]
    step: Callable[[Tensors, Tensors, Tensors, Tensors], Tensors]
    finish: Callable[[Tensors, Tensors, Tensors], Tensors]
    state: Mapping[str, int]
    results: Mapping[str, int] = field(default_factory=dict)
    records: Mapping[str, int] = field(default_factory=dict)
    feeds: Mapping[str, Feed] = field(default_factory=dict)
    noise: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    per_date_weights: bool = False
    differentiable: bool = False
    integer_inputs: frozenset[str] = frozenset()

    @cached_property
    def weight_spans(self) -> dict[str, slice]:
        """The slice of each weight within one date's flat block."""
        return make_spans({name: math.prod(shape) for name, shape in self.weights.items()})

    @cached_property
    def weight_count(self) -> int:
        """The number of weights that one date reads."""
        return sum(math.prod(shape) for shape in self.weights.values())

    @cached_property
    def constant_spans(self) -> dict[str, slice]:
        """The slice of each constant within one date's row."""
        return make_spans(self.constants)

    @cached_property
    def sources(self) -> dict[str, Feed]:
        """One feed per source, which gives the source's width and whether it varies by date."""
        return {feed.source: feed for feed in self.feeds.values()}

    def slice_inputs(self, sources: Tensors, date: int) -> dict[str, Tensor]:
        """Return each feed's columns [paths, width] of `sources` at `date`, as views."""
        starts = {name: 0 if f.lead is None else (date + f.lead) * f.width for name, f in self.feeds.items()}
        return {name: sources[feed.source][:, starts[name] :][:, : feed.width] for name, feed in self.feeds.items()}


@dataclass(frozen=True)
class Operands:
    """The arrays of one run, all on one device.

    `weights` is flat, with one block for each date if they are per date. `constants` is [dates + 1, total width].
    A source is [paths, dates * width], with one more date if `finish` or a lead reads it, or [paths, width].
    `keys` is int64 [dates, noise inputs]; see `noise.draw_uniforms` for how they, `salt` and `first_path` are used.
    """

    dates: int
    paths: int
    constants: Tensor
    sources: Tensors = field(default_factory=dict)
    weights: Tensor = field(default_factory=lambda: torch.empty(0))
    keys: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    salt: int = 0
    first_path: int = 0

    def to(self, device: torch.device) -> Operands:
        """Return a copy with all tensors on `device`."""
        sources = {name: source.to(device) for name, source in self.sources.items()}
        constants, weights, keys = (tensor.to(device) for tensor in (self.constants, self.weights, self.keys))
        return replace(self, constants=constants, sources=sources, weights=weights, keys=keys)


def make_spans(widths: Mapping[str, int]) -> dict[str, slice]:
    """Return consecutive slices with the given `widths`, by name."""
    ends = accumulate(widths.values())
    return {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}
