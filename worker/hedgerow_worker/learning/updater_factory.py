"""Choose the update loop that suits a policy's kernel."""

from hedgerow_worker.kernels.fused import FusedKernel
from hedgerow_worker.learning.actor_critic import ActorCriticUpdater
from hedgerow_worker.learning.fused_updater import FusedUpdater
from hedgerow_worker.learning.tensor_updater import TensorUpdater
from hedgerow_worker.learning.updater import UpdateInputs, Updater


def create_updater(inputs: UpdateInputs) -> Updater:
    """Return the actor-critic loop if it is configured, and otherwise the loop that runs the training kernel."""
    if inputs.policy.rollout.config.actor_critic:
        return ActorCriticUpdater(inputs)
    kernel = inputs.policy.rollout.get_training_kernel(inputs.batch.arrays)
    return FusedUpdater(kernel, inputs) if isinstance(kernel, FusedKernel) else TensorUpdater(kernel, inputs)
