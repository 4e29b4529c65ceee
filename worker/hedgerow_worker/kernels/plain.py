"""The reference implementation of a recurrence: a Python loop under autograd, on any device."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hedgerow_worker.kernels.noise import draw_uniforms, to_i64
from hedgerow_worker.kernels.recurrence import LOSS, Operands, Recurrence, SparseSeeder, Tensors

# Bounds the memory of intermediate tensors when no gradient is needed.
CHUNK_PATHS = 16384


class PlainKernel:
    """Runs `recurrence` in eager PyTorch. `reason` says why it is not fused."""

    def __init__(self, recurrence: Recurrence, reason: str) -> None:
        self.recurrence = recurrence
        self.reason = reason

    def forward(self, operands: Operands, start: int, stop: int) -> dict[str, Tensor]:
        """Return results [paths, width] and records [paths, dates, width] for the paths in `range(start, stop)`."""
        rows = torch.arange(start, stop, device=operands.constants.device)
        weights = {name: value.clone() for name, value in self._view_weights(operands).items()}  # A step may write.
        parts = [self._run(operands, weights, chunk) for chunk in rows.split(CHUNK_PATHS)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def compute_gradient(
        self, operands: Operands, rows: Tensor, compute_seeds: Callable[[Tensor], Tensor]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the results of the paths `rows`, and the flat gradient of `sum(seeds * losses)` in the weights.

        `seeds` is `compute_seeds(losses)`, treated as constant. A step may modify its frozen weights in place, as batch
        norm does; the changes are copied to `operands.weights`.
        """
        recurrence, stored = self.recurrence, self._view_weights(operands)
        weights = {name: value.clone().requires_grad_(name not in recurrence.frozen) for name, value in stored.items()}
        results = self._run(operands, weights, rows)
        losses = results[LOSS][:, 0]
        if losses.requires_grad:
            losses.backward(compute_seeds(losses.detach()))
        for name in recurrence.frozen:
            stored[name].copy_(weights[name])
        parts = [torch.zeros_like(value) if value.grad is None else value.grad for value in weights.values()]
        flat = torch.cat([part.reshape(len(part), -1) for part in parts], dim=1).flatten()
        return {name: value.detach() for name, value in results.items()}, flat

    def compute_sparse_gradient(
        self, operands: Operands, rows: Tensor, compute_seeds: SparseSeeder
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Like `compute_gradient`, with sparse seeds. The backward pass still covers the paths whose seed is zero."""

        def compute_dense_seeds(losses: Tensor) -> Tensor:
            positions, values = compute_seeds(losses)
            return values if positions is None else torch.zeros_like(losses).scatter_(0, positions, values)

        return self.compute_gradient(operands, rows, compute_dense_seeds)

    def _view_weights(self, operands: Operands) -> dict[str, Tensor]:
        """Return views of the flat weights by name, with a leading axis of dates, or of size 1 if they are shared."""
        recurrence = self.recurrence
        blocks = operands.weights.view(operands.dates if recurrence.per_date_weights else 1, recurrence.weight_count)
        return {
            name: blocks[:, recurrence.weight_spans[name]].view(len(blocks), *shape)
            for name, shape in recurrence.weights.items()
        }

    def _run(self, operands: Operands, weights: Tensors, rows: Tensor) -> dict[str, Tensor]:
        recurrence, like = self.recurrence, operands.constants
        sources = {name: operands.sources[name][rows] for name in recurrence.sources}
        paths = rows + to_i64(operands.first_path)
        by_date = {name: value.unbind() for name, value in weights.items()}

        def get_constants(date: int) -> Tensors:
            return {name: like[date, span] for name, span in recurrence.constant_spans.items()}

        def broadcast(values: Tensors, widths: Mapping[str, int]) -> dict[str, Tensor]:
            return {name: values[name].to(like.dtype).expand(len(rows), width) for name, width in widths.items()}

        zeros, inputs = dict.fromkeys(recurrence.state, like.new_zeros(())), recurrence.slice_inputs(sources, 0)
        state = broadcast({**zeros, **recurrence.begin(get_constants(0), inputs)}, recurrence.state)
        records = []
        for date in range(operands.dates):
            inputs = recurrence.slice_inputs(sources, date)
            for slot, (name, width) in enumerate(recurrence.noise.items()):
                key = operands.keys[date, slot] ^ to_i64(operands.salt)
                inputs[name] = draw_uniforms(key, paths, width, like.dtype)
            block = date if recurrence.per_date_weights else 0
            date_weights = {name: blocks[block] for name, blocks in by_date.items()}
            outputs = recurrence.step(date_weights, get_constants(date), inputs, state)
            state = broadcast(outputs, recurrence.state)
            records.append(broadcast(outputs, recurrence.records))
        inputs = recurrence.slice_inputs(sources, operands.dates)
        results = recurrence.finish(get_constants(operands.dates), inputs, state)
        histories = {name: torch.stack([record[name] for record in records], dim=1) for name in recurrence.records}
        return broadcast(results, recurrence.results) | histories
