"""The training loop on a fused kernel. Minibatch choice, objective and Adam are compiled too, and run on all cores.

Paths are split into shards that depend on the problem's size alone. Each shard has its own partial gradient and these
are added in order, so which thread took which shard never changes a result.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow_worker import parallel
from hedgerow_worker.account import risk
from hedgerow_worker.compiled import compilable, compilable_sums, compiled
from hedgerow_worker.kernels import noise
from hedgerow_worker.kernels.fused import FusedKernel
from hedgerow_worker.kernels.simd.program import Slot
from hedgerow_worker.learning import eigenbasis, optimizer
from hedgerow_worker.learning.eigenbasis import Bases, Reals
from hedgerow_worker.learning.optimizer import Doubles
from hedgerow_worker.learning.updater import UpdateInputs, Updater, sample_rows
from hedgerow_worker.memory import allocate_aligned, require_memory
from hedgerow_worker.parallel import WorkQueue

Integers = NDArray[np.int64]

_MIN_SHARDS = max(2, 1 << (parallel.CORE_COUNT - 1).bit_length())
_MAX_SHARDS, _MIN_USES_PER_SHARD = max(8, 2 * _MIN_SHARDS), 8
_MIN_PARALLEL_WORK = 200_000  # Multiply-adds in one forward pass.
_SALT, _GAMMA = int(Slot.SALT), noise.to_i64(noise.GAMMA)

_FORWARD, _SWEEP, _REDUCE, _MOMENTS, _APPLY, _MOMENTS_AND_APPLY = range(6)
_PHASE, _PATHS, _SHARDS, _UPDATE_INDEX = range(4)
_RATE, _CLIP = range(2)


class _Work(NamedTuple):
    """The state that all threads share. The leader writes `command` and `factors` before it posts a phase."""

    forward: int
    backward: int
    tile: int
    measure: int
    parameter: float
    gradient_scale: float
    adam: tuple[float, float, float, float]
    uncorrected: bool
    is_clipped: bool
    max_float: float
    sampling_key: int
    pool_paths: int
    table: Integers
    rows: Integers
    weighted_rows: Integers
    seeds: Reals
    results: Reals
    repeated_results: Reals
    losses: Doubles
    gradient: Doubles
    scratch: Reals
    partials: Reals
    weights: Reals
    first_moments: Reals
    second_moments: Reals
    segments: Doubles
    totals: Doubles
    command: Integers
    factors: Doubles


class FusedUpdater(Updater):
    """The compiled, multithreaded update loop for a fused CPU kernel."""

    max_segment_size = 4096

    def __init__(self, kernel: FusedKernel, inputs: UpdateInputs) -> None:
        super().__init__(inputs)
        self.kernel, paths, dates = kernel, len(self.rows), self.operands.dates
        shards = _count_shards(-(-paths // kernel.tile_size), dates // self.policy.blocks)
        is_small = paths * dates * kernel.recurrence.weight_count < _MIN_PARALLEL_WORK
        threads = 1 if is_small else min(parallel.THREAD_COUNT, shards)
        scratch_size, size = kernel.program.get_scratch_size(dates, keep=True), self.policy.size
        require_memory("policy", (threads * scratch_size + shards * size) * kernel.dtype.itemsize)
        self.scratch = allocate_aligned((threads, scratch_size), kernel.dtype)
        self.partials = allocate_aligned((shards, kernel.round_to_tiles(size)), kernel.dtype)

    def _run(self, version: int, segments: Doubles, rates: Doubles, metrics: Doubles) -> int:
        kernel, config, state, paths = self.kernel, self.config, self.state, len(self.rows)
        adam, padded = config.policy.adam, kernel.round_to_tiles(paths)
        work = _Work(
            forward=kernel.forward_address,
            backward=kernel.backward_address,
            tile=kernel.tile_size,
            measure=config.training_measure.code,
            parameter=config.training_measure.parameter,
            gradient_scale=self.gradient_scale,
            adam=(adam.epsilon, adam.beta1, adam.beta2, self.tiny),
            uncorrected=adam.epsilon_convention == "tensorflow_uncorrected",
            is_clipped=self.policy.is_annealed,
            max_float=self.max_float,
            sampling_key=self.key,
            pool_paths=self.operands.paths,
            table=kernel.build_table(self.operands),
            rows=self.rows,
            weighted_rows=np.empty_like(self.rows),
            seeds=np.empty(padded, kernel.dtype),
            results=np.empty((kernel.result_rows, padded), kernel.dtype),
            repeated_results=np.empty((kernel.result_rows, padded), kernel.dtype),
            losses=np.empty(paths),
            gradient=np.empty(paths),
            scratch=self.scratch,
            partials=self.partials,
            weights=state.weights.numpy(),
            first_moments=state.first_moments.numpy(),
            second_moments=state.second_moments.numpy(),
            segments=segments,
            totals=np.empty((len(segments), 8)),
            command=np.zeros(4, np.int64),
            factors=np.zeros(2),
        )
        board = parallel.create_queue()
        with parallel.run_helpers(partial(_run_helper, work, board, thread) for thread in range(1, len(self.scratch))):
            try:
                return _run_leader(work, board, version, self.bases, rates, metrics)
            finally:
                parallel.close_queue(board)


def _count_shards(tiles: int, uses_per_tile: int) -> int:
    """Return the shard count. More shards balance the load, but each must amortise clearing and adding a gradient."""
    amortised = 1 << (tiles * uses_per_tile // _MIN_USES_PER_SHARD).bit_length() >> 1
    return min(tiles, _MAX_SHARDS, max(_MIN_SHARDS, amortised))


@compiled
def _run_leader(work: _Work, board: WorkQueue, version: int, bases: Bases, rates: Doubles, metrics: Doubles) -> int:
    paths, segments = len(work.rows), len(work.segments)
    for update in range(len(rates)):
        if paths < work.pool_paths:
            sample_rows(work.sampling_key, version + update, work.pool_paths, work.rows)
        work.table[_SALT] = (version + update) * _GAMMA
        is_separable = risk.is_separable(work.measure)
        _run_phase(work, board, _SWEEP if is_separable else _FORWARD, _assign_shards(work, paths))
        for path in range(paths):
            work.losses[path] = work.results[0, path]
            if len(work.results) > 1:
                metrics[2, update] += work.results[1, path]
        metrics[2, update] /= paths
        metrics[0, update] = risk.compute_risk_and_gradient(work.measure, work.parameter, work.losses, work.gradient)
        if not math.isfinite(metrics[0, update]):
            return update
        if not is_separable:
            _run_phase(work, board, _SWEEP, _assign_shards(work, _list_weighted_rows(work)))

        _run_phase(work, board, _REDUCE, segments)
        squared_norm, moment_total = 0.0, 0.0
        for segment in range(segments):
            squared_norm += work.totals[segment, 0]
            moment_total += work.totals[segment, 1]
        metrics[1, update] = math.sqrt(squared_norm)
        if not squared_norm < work.max_float:
            return update
        clip = optimizer.compute_clip_factor(squared_norm, moment_total, work.adam[2], work.segments[0, 2] + update)
        work.command[_UPDATE_INDEX] = update
        work.factors[_RATE], work.factors[_CLIP] = rates[update], clip if work.is_clipped else 1.0
        if len(bases.layers):
            eigenbasis.rotate_gradient(bases, work.partials[0], work.factors[_CLIP])
            _run_phase(work, board, _MOMENTS, segments)
            eigenbasis.rotate_back(bases, work.partials[0])
        _run_phase(work, board, _APPLY if len(bases.layers) else _MOMENTS_AND_APPLY, segments)
    return len(rates)


@compilable
def _assign_shards(work: _Work, paths: int) -> int:
    work.command[_PATHS] = paths
    work.command[_SHARDS] = min(len(work.partials), (paths + work.tile - 1) // work.tile)
    return int(work.command[_SHARDS])


@compilable
def _list_weighted_rows(work: _Work) -> int:
    """List the paths with a nonzero gradient, which alone need the backward pass: one in twenty for CVaR at 95%."""
    count = 0
    for path in range(len(work.rows)):
        work.weighted_rows[count], work.seeds[count] = work.rows[path], work.gradient[path] * work.gradient_scale
        count += work.gradient[path] != 0
    return count


@compilable
def _run_phase(work: _Work, board: WorkQueue, phase: int, items: int) -> None:
    work.command[_PHASE] = phase
    parallel.post_items(board, items)
    while _process_item(work, board, parallel.claim_item(board), np.int64(0)):  # type: ignore[arg-type]
        pass
    parallel.wait_until_finished(board)


@compiled
def _run_helper(work: _Work, board: WorkQueue, thread: int) -> None:
    while _process_item(work, board, parallel.wait_for_item(board), thread):
        pass


@compilable
def _process_item(work: _Work, board: WorkQueue, item: int, thread: int) -> bool:
    if item < 0:
        return False
    phase = work.command[_PHASE]
    if phase <= _SWEEP:
        _run_shard(work, item, work.scratch[thread], phase == _SWEEP)
    elif phase == _REDUCE:
        _reduce_segment(work, item)
    else:
        _update_segment(work, item, phase != _APPLY, phase != _MOMENTS)
    parallel.finish_item(board)
    return True


@compilable
def _run_shard(work: _Work, shard: int, scratch: Reals, backward: bool) -> None:
    tile, paths, shards = work.tile, work.command[_PATHS], work.command[_SHARDS]
    tiles, is_separable = (paths + tile - 1) // tile, risk.is_separable(work.measure)
    is_repeat = backward and not is_separable
    rows, results = (work.weighted_rows, work.repeated_results) if is_repeat else (work.rows, work.results)
    table, memory, shard_gradient = work.table.ctypes.data, scratch.ctypes.data, work.partials[shard]
    first, stop = shard * tiles // shards * tile, min(paths, (shard + 1) * tiles // shards * tile)
    if backward:
        for index in range(len(shard_gradient)):
            shard_gradient[index] = 0
    for start in range(first, stop, tile if backward else stop - first):
        count, losses, seeds = stop - start, results[0, start:], work.seeds[start:]
        row_address = rows[start:].ctypes.data
        arguments = table, row_address, count, memory, losses.ctypes.data, results.shape[1], np.int64(backward)
        parallel.call_address(work.forward, arguments)
        if backward:
            for lane in range(tile):
                if lane >= count:
                    seeds[lane] = 0
                elif is_separable:
                    loss = np.float64(losses[lane])
                    gradient = risk.differentiate_score(work.measure, work.parameter, loss) / paths
                    seeds[lane] = gradient * work.gradient_scale
            parallel.call_address(work.backward, (table, seeds.ctypes.data, memory, shard_gradient.ctypes.data))


@compilable
def _reduce_segment(work: _Work, segment: int) -> None:
    start, stop = int(work.segments[segment, 0]), int(work.segments[segment, 1])
    total = work.partials[0, start:stop]
    for shard in range(1, work.command[_SHARDS]):
        shard_gradient = work.partials[shard, start:stop]
        for index in range(len(total)):
            total[index] += shard_gradient[index]
    work.totals[segment, 0], work.totals[segment, 1] = _sum_segment(total, work.second_moments[start:stop])


@compilable_sums
def _sum_segment(gradient: Reals, moments: Reals) -> tuple[float, float]:
    squared_norm, moment_total = 0.0, 0.0
    for index in range(len(gradient)):
        squared_norm += np.float64(gradient[index]) * np.float64(gradient[index])
        moment_total += moments[index]
    return squared_norm, moment_total


@compilable
def _update_segment(work: _Work, segment: int, moments: bool, applies: bool) -> None:
    """With `moments`, convert the summed gradient to weight changes in place; with `applies`, apply those changes."""
    real, (epsilon, beta1, beta2, tiny) = work.weights.dtype.type, work.adam
    start, stop = int(work.segments[segment, 0]), int(work.segments[segment, 1])
    step, minimum = work.segments[segment, 2] + work.command[_UPDATE_INDEX] + 1, real(work.segments[segment, 3])
    rate, epsilon = optimizer.correct_bias(work.factors[_RATE], epsilon, beta1, beta2, step, work.uncorrected)
    settings = real(rate), real(epsilon), real(1 - beta1), real(1 - beta2), real(tiny), real(0.5)
    clip, total, weights = real(work.factors[_CLIP]), work.partials[0, start:stop], work.weights[start:stop]
    first, second = work.first_moments[start:stop], work.second_moments[start:stop]
    for index in range(len(weights) * moments):
        updated = optimizer.apply_adam(total[index] * clip, first[index], second[index], settings)
        total[index], first[index], second[index] = updated
    for index in range(len(weights) * applies):
        weight = weights[index] + total[index]
        weights[index] = minimum if weight < minimum else weight
