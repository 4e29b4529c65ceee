"""One date's decision, from that date's state and inputs. The arrays are validated, contiguous and [paths, width]."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from hedgerow_worker.kernels.fused import FusedKernel, TileRunner
from hedgerow_worker.kernels.recurrence import Operands
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout

Arrays = Mapping[str, NDArray[np.floating]]


class InferenceRunner:
    """Runs single-date inference, reusing buffers between calls."""

    def __init__(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self._idle_calls: defaultdict[FusedKernel, list[TileRunner]] = defaultdict(list)

    def infer_holdings(self, policy: ParameterizedPolicy, date: int, sources: Arrays, sharpen: bool) -> Arrays:
        """Return the `holdings` and any `memory` after trading at `date`, each [paths, width]."""
        rollout, paths = self.rollout, len(sources["holdings"])
        kernel = rollout.get_inference_kernel(sources, sharpen)
        offset = date * kernel.recurrence.weight_count if rollout.policy.per_date else 0
        if isinstance(kernel, FusedKernel) and paths <= kernel.tile_size:
            return self._infer_single_tile(kernel, policy, date, offset, sources, paths)
        tensors = {name: torch.from_numpy(values).to(rollout.device) for name, values in sources.items()}
        weights = policy.weights[offset : offset + kernel.recurrence.weight_count]
        operands = Operands(1, paths, policy.constants[date:], tensors, weights, rollout.noise_keys)
        return {name: values.numpy(force=True) for name, values in kernel.forward(operands, 0, paths).items()}

    def _infer_single_tile(
        self, kernel: FusedKernel, policy: ParameterizedPolicy, date: int, offset: int, sources: Arrays, paths: int
    ) -> Arrays:
        """Run in preallocated buffers, because building tensors and tables takes far longer than the kernel."""
        idle_calls, size = self._idle_calls[kernel], kernel.dtype.itemsize
        try:
            call = idle_calls.pop()
        except IndexError:
            call = TileRunner(kernel)
        for name, values in sources.items():
            call.sources[name][:paths] = values
        constants = policy.constants.data_ptr() + date * policy.constants.stride(0) * size
        call.run(policy.weights.data_ptr() + offset * size, constants, paths)
        results = {name: values[:paths].copy() for name, values in call.results.items()}
        idle_calls.append(call)
        return results
