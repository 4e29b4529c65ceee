"""Settings that exist only for the original `/v2/native/models` API, and their checks.

`Config` and `PolicyConfig` declare the fields that hold them, because field order is key order in stored and echoed
configurations.
"""

from typing import Annotated, Literal

from pydantic import Field

from hedgerow_worker.errors import RequestError
from hedgerow_worker.spec import Count, Fraction, NonNegative, Positive, Seed, Spec

TIME_MLP, SHARED_LSTM = "volt_time_mlp", "volt_shared_lstm_reset"
DEFAULT_PROVENANCE_BYTES = 1 << 20


class SharedLstmReset(Spec, frozen=True):
    """Dropout and gate activation of the engine `volt_shared_lstm_reset`."""

    dropout_probability: Fraction = 0.0
    dropout_seed: Seed = 0
    recurrent_activation: Literal["sigmoid", "hard_sigmoid"] = "sigmoid"


class SmallTradeGate(Spec, frozen=True):
    """A sigmoid gate that suppresses trades below a learned threshold, unless `force_trade_signal` overrides it."""

    sharpness: Positive = 1000.0
    force_threshold: NonNegative = 0.1
    initial_trade_threshold: NonNegative = 0.001
    inference_sharpen: bool = True


class TrackingPenalty(Spec, frozen=True):
    """Reports the paths whose shortfall exceeds `threshold_multiple` times the initial liability. Has no gradient."""

    liability_feature: int
    threshold_multiple: NonNegative
    coefficient: NonNegative


class Budget(Spec, frozen=True):
    """Memory settings that are accepted and echoed. Only `max_batch_rows` is enforced."""

    compute_bytes: int = 1 << 28
    host_working_bytes: int = 1 << 28
    compute_reserve_bytes: int = 1 << 25
    headroom_percent: Annotated[int, Field(lt=100)] = 20
    max_batch_rows: Count | None = None


def check_settings(engine: str, features: int, lstm: SharedLstmReset | None, penalty: TrackingPenalty | None) -> None:
    """Raise `RequestError` if `lstm` or `penalty` conflicts with `engine` or with the count of `features`."""
    if penalty and penalty.liability_feature >= features:
        raise RequestError("tracking_penalty.liability_feature", f"must be below feature_count, {features}")
    if engine == SHARED_LSTM and lstm is None:
        raise RequestError("policy.shared_lstm_reset", f"is required by the engine {engine}")
    if penalty and engine not in (TIME_MLP, SHARED_LSTM):
        cause = f"is only reported and would not shape training, so the engine {engine} takes tracking_limit"
        raise RequestError("tracking_penalty", cause)
