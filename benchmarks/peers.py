"""Reference implementations of the same Adam updates in idiomatic PyTorch and jitted JAX."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

FEE = 1e-3

Update = Callable[[], object]


@dataclass(frozen=True)
class Problem:
    """The dimensions of a synthetic hedging problem. The objective is CVaR at `alpha` if set, and else squared loss."""

    paths: int
    dates: int
    features: int
    instruments: int
    width: int
    precision: str = "f32"
    alpha: float | None = None

    def __str__(self) -> str:
        return f"{self.paths:,} x {self.dates}, width {self.width}" + (f", CVaR {self.alpha:.0%}" if self.alpha else "")

    def make_arrays(self) -> dict[str, NDArray[np.floating]]:
        """Return marks [paths, dates + 1, instruments], features [paths, dates, features] and payoffs [paths]."""
        rng, dtype = np.random.default_rng(0), np.float32 if self.precision == "f32" else np.float64
        marks = np.exp(0.01 * rng.standard_normal((self.paths, self.dates + 1, self.instruments)).cumsum(1))
        features = rng.standard_normal((self.paths, self.dates, self.features))
        arrays = {"marks": marks, "features": features, "payoffs": np.maximum(marks[:, -1, 0] - 1, 0)}
        return {name: array.astype(dtype) for name, array in arrays.items()}

    def make_config(self, **policy: object) -> dict[str, object]:
        """Return the Hedgerow config for this problem. `policy` overrides fields of its policy."""
        sizes = {"time_steps": self.dates, "feature_count": self.features, "hedge_count": self.instruments}
        return {
            "precision": self.precision,
            "learning_rate": 1e-4,
            "objective": {"kind": "cvar", "alpha": self.alpha} if self.alpha else {"kind": "squared_loss"},
            "trading_costs": [FEE] * self.instruments,
            "policy": sizes | {"hidden_width": self.width} | policy,
        }

    @property
    def flops(self) -> int:
        """Floating-point operations in one update's matrix products, if every path has a backward pass."""
        return 6 * self.paths * self.dates * self.width * (self.features + 2 * self.instruments + self.width)

    @property
    def tail_count(self) -> int:
        """The number of paths in the CVaR tail."""
        return round((1 - (self.alpha or 0)) * self.paths)


def _make_date_major_arrays(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    marks, features, payoffs = (torch.from_numpy(array) for array in problem.make_arrays().values())
    return marks.transpose(0, 1).contiguous(), features.transpose(0, 1).contiguous(), payoffs


def _compute_losses(policy: Callable[..., Tensor], marks: Tensor, features: Tensor, payoffs: Tensor) -> Tensor:
    holdings, wealth = torch.zeros_like(marks[0]), torch.zeros_like(payoffs)
    for date in range(len(features)):
        target = policy(date, features[date], wealth, holdings)
        wealth = wealth + (
            target * (marks[date + 1] - marks[date]) - FEE * marks[date] * (target - holdings).abs()
        ).sum(1)
        holdings = target
    return payoffs - wealth


def _make_adam_update(parameters: list[Tensor], loss: Callable[[], Tensor]) -> Update:
    adam = torch.optim.Adam(parameters, lr=1e-4, fused=True)

    def update() -> None:
        adam.zero_grad()
        loss().backward()
        adam.step()

    return update


def _make_network(problem: Problem, batch_norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (problem.features + problem.instruments, problem.width):
        layers += [nn.Linear(inputs, problem.width), *[nn.BatchNorm1d(problem.width)] * batch_norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(problem.width, problem.instruments))


def _make_torch_model(problem: Problem, batch_norm: bool) -> tuple[list[Tensor], Callable[[], Tensor]]:
    """Return the parameters of one network per date, and a function that computes the losses [paths]."""
    data = _make_date_major_arrays(problem)
    networks = nn.ModuleList(_make_network(problem, batch_norm and date > 0) for date in range(problem.dates))
    networks.to(data[0].dtype)
    return list(networks.parameters()), lambda: _compute_losses(
        lambda date, observed, _, holdings: networks[date](torch.cat([observed, holdings], 1)), *data
    )


def make_torch_losses(problem: Problem) -> Callable[[], Tensor]:
    """Return a call that computes the losses [paths] in eager PyTorch, without gradients."""
    return torch.no_grad()(_make_torch_model(problem, False)[1])


def make_torch_update(problem: Problem, batch_norm: bool = False) -> Update:
    """Return one eager update. With `batch_norm`, applied from date 1, it is the recipe of the 2019 reproduction."""
    weights, losses = _make_torch_model(problem, batch_norm)

    def compute_loss() -> Tensor:
        return (
            losses().topk(problem.tail_count, sorted=False).values.mean() if problem.alpha else losses().square().mean()
        )

    return _make_adam_update(weights, compute_loss)


def make_torch_graphed_update(problem: Problem, device: torch.device, compiled: bool) -> Update:
    """Return one update captured as a CUDA graph, with `torch.compile` if `compiled`. On the CPU there is no graph."""
    data, is_cuda = [tensor.to(device) for tensor in _make_date_major_arrays(problem)], device.type == "cuda"
    networks = nn.ModuleList(_make_network(problem) for _ in range(problem.dates)).to(device)
    adam = torch.optim.Adam(networks.parameters(), lr=1e-4, fused=True, capturable=is_cuda)

    def compute_loss() -> Tensor:
        return (
            _compute_losses(
                lambda date, observed, _, holdings: networks[date](torch.cat([observed, holdings], 1)), *data
            )
            .square()
            .mean()
        )

    torch.compiler.reset()  # Otherwise each problem counts towards the recompilation limit.
    loss_function = torch.compile(compute_loss, fullgraph=True, dynamic=False) if compiled else compute_loss

    def update() -> None:
        adam.zero_grad()
        loss_function().backward()
        adam.step()

    if not is_cuda:
        return update
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            update()
    with torch.cuda.graph(graph, stream=stream):
        update()
    # The graph reads the data, weights and moments that `update` references, so keep `update` alive.
    return functools.partial(lambda _: graph.replay(), update)


def make_torch_lstm_update(problem: Problem, blocks: int) -> Update:
    """Return one update of volt_shared_lstm_reset with its gate. `blocks` is 4, or 3 to omit the unused forget gate."""
    data, width = _make_date_major_arrays(problem), problem.width
    cells = nn.ModuleList(
        nn.Linear(inputs, blocks * width) for inputs in (problem.features + 1 + problem.instruments, width)
    )
    head = nn.Sequential(
        nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, problem.instruments)
    )
    threshold = torch.tensor(0.001, requires_grad=True)

    def policy(date: int, observed: Tensor, wealth: Tensor, holdings: Tensor) -> Tensor:
        hidden = torch.cat([observed, wealth[:, None], holdings], 1)
        for cell in cells:
            input_gate, *_, candidate, output_gate = cell(hidden).chunk(blocks, 1)
            hidden = (0.2 * output_gate + 0.5).clamp(0, 1) * (
                (0.2 * input_gate + 0.5).clamp(0, 1) * candidate.tanh()
            ).tanh()
        target = head(hidden)
        trade_weight = (1000 * ((target - holdings).abs().sum(1, keepdim=True) - threshold)).sigmoid()
        return trade_weight * target + (1 - trade_weight) * holdings

    return _make_adam_update(
        [*cells.parameters(), *head.parameters(), threshold], lambda: _compute_losses(policy, *data).square().mean()
    )


def _make_jax_model(problem: Problem, unroll: bool = False) -> tuple[Callable, list, list]:
    """Return the function that computes the losses [paths], and its arguments: the weights and the arrays."""
    import jax
    import jax.numpy as jnp

    networks = [
        [weight.detach().numpy().T for weight in _make_network(problem).parameters()] for _ in range(problem.dates)
    ]
    weights = [jnp.asarray(np.stack(layer)) for layer in zip(*networks, strict=True)]

    def losses(weights: list[jax.Array], marks: jax.Array, features: jax.Array, payoffs: jax.Array) -> jax.Array:
        def step_date(state: tuple[jax.Array, jax.Array], row: tuple) -> tuple:
            (holdings, wealth), ((w0, b0, w1, b1, w2, b2), observed, mark, next_mark) = state, row
            target = jax.nn.relu(jax.nn.relu(jnp.concatenate([observed, holdings], 1) @ w0 + b0) @ w1 + b1) @ w2 + b2
            return (
                target,
                wealth + (target * (next_mark - mark) - FEE * mark * jnp.abs(target - holdings)).sum(1),
            ), None

        start = jnp.zeros_like(marks[0]), jnp.zeros_like(payoffs)
        return payoffs - jax.lax.scan(step_date, start, (weights, features, marks[:-1], marks[1:]), unroll=unroll)[0][1]

    return losses, weights, [jnp.asarray(tensor.numpy()) for tensor in _make_date_major_arrays(problem)]


def make_jax_losses(problem: Problem) -> Callable[[], object]:
    """Return a call that computes the losses [paths] in jitted JAX."""
    import jax

    losses, weights, data = _make_jax_model(problem)
    jitted = jax.jit(losses)
    return lambda: jitted(weights, *data).block_until_ready()


def make_jax_update(problem: Problem, update_count: int = 1, unroll: bool = False) -> Update:
    """Return one jitted call of `update_count` updates in IEEE float32. `unroll` unrolls the scan over dates."""
    import jax
    import optax

    (losses, weights, data), adam = _make_jax_model(problem, unroll), optax.adam(1e-4)

    def compute_loss(*arguments: jax.Array) -> jax.Array:
        path_losses = losses(*arguments)
        return jax.lax.top_k(path_losses, problem.tail_count)[0].mean() if problem.alpha else (path_losses**2).mean()

    @jax.jit
    def run_updates(weights: list[jax.Array], moments: optax.OptState, *data: jax.Array) -> tuple:
        def step(_: int, state: tuple) -> tuple:
            updates, moments = adam.update(jax.grad(compute_loss)(state[0], *data), state[1])
            return optax.apply_updates(state[0], updates), moments

        with jax.default_matmul_precision("highest"):
            if update_count == 1:
                return step(0, (weights, moments))
            return jax.lax.fori_loop(0, update_count, step, (weights, moments))

    state = [weights, adam.init(weights)]

    def update() -> None:
        state[:] = jax.block_until_ready(run_updates(*state, *data))

    return update
