"""HTTP errors. A message starts with the API's fixed prefix, which callers may match, followed by field and cause."""

import re

from hedgerow.errors import HedgerowError
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.forms import Fields


class HttpError(Exception):
    """An error response, with its HTTP `status` and JSON `body`."""

    def __init__(self, status: int, text: str, **extra_fields: object) -> None:
        super().__init__(text)
        self.status, self.body = status, {"ok": False, "error": text, **extra_fields}


_INVALID = "invalid input: "
_ANY = ".*"
_RATE_FIELDS = r"config.(learning_rate|premium|\w+_costs|\w+_growth)"
_ENGINE_FIELDS = "config.(policy_engine|policy.(batch_norm.enabled|shared_lstm_reset:|small_trade_gate:))"
_DIMENSION_FIELDS = "config.policy.(time_steps|feature_count|hedge_count|hidden_width|max_batch_rows)"
_DATASET_FIELDS = "dataset_id|partitions:"
_MISSING_GATE = r"\w+: needs a policy with a small_trade_gate"
_EXERCISE_TEXT = "exercise settlement requires one valid step/amount per path and zero terminal payoffs"
_STATUS_BY_REASON = {"unauthenticated": 401, "forbidden": 403, "storage": 507}

# Regexes for the operation, the reason and the start of "field: cause", then the prefix. The first match applies.
_ERROR_PREFIXES = [
    ("create", "already_exists|limit", "model_id", "native model already exists or model capacity is exhausted"),
    ("create", "invalid", "model_id", "invalid native model_id"),
    ("register_dataset", "limit", "partitions", _INVALID + "dataset path range overflow"),
    (_ANY, "no_device", "", "unsupported configuration"),
    ("create", "limit", "config.policy", "memory budget exceeded: policy exceeds parameter cap"),
    (_ANY, "limit", "", "memory budget exceeded"),
    (_ANY, "stale_version", "", _INVALID + "stale expected_version; query status before retry"),
    (_ANY, "not_found", "(validation_)?batch_id", _INVALID + "unknown batch_id"),
    ("update|train", "wrong_split", "batch_id", _INVALID + "updates require a train batch"),
    ("update|train", "not_finite", "objective", _INVALID + "nonfinite objective"),
    ("evaluate", "not_finite", "", _INVALID + "nonfinite evaluation"),
    (_ANY, "not_finite|engine_failed", "", "device execution failed"),
    ("create", _ANY, "checkpoint", _INVALID + "incompatible native checkpoint"),
    ("create", _ANY, _RATE_FIELDS, _INVALID + "invalid learning rate, premium, cost or growth arrays"),
    ("create", _ANY, _ENGINE_FIELDS, _INVALID + "native policy engine/config mismatch or BatchNorm enabled"),
    ("create", _ANY, _DIMENSION_FIELDS, _INVALID + "policy dimensions exceed supported positive bounds"),
    ("create", _ANY, "config.objective.alpha", _INVALID + "invalid CVaR confidence"),
    ("create", _ANY, "config.objective.risk_aversion", _INVALID + "invalid entropic risk aversion"),
    ("register_dataset", "already_exists", "", _INVALID + "registered dataset partitions are immutable"),
    ("register_dataset", _ANY, _DATASET_FIELDS, _INVALID + "dataset identity and nonempty partitions are required"),
    ("register_dataset", _ANY, "partitions", _INVALID + "dataset partitions must be nonempty and disjoint"),
    ("upload", _ANY, "batch_id", _INVALID + "batch_id must be new and bounded; at most four resident batches"),
    ("upload", _ANY, "batch.provenance.dataset_id", _INVALID + "register dataset partitions before upload"),
    ("upload", "wrong_split", "", _INVALID + "batch range must stay within its registered split partition"),
    ("upload", _ANY, "batch.force_trade_signal", _INVALID + "invalid forced-trade episode observations"),
    ("upload", _ANY, "batch.exercise", _INVALID + _EXERCISE_TEXT),
    ("upload", _ANY, "batch.cash_income", _INVALID + "invalid per-interval cash income"),
    ("upload", _ANY, "batch.initial_wealth", _INVALID + "initial wealth must be finite and match path count"),
    ("upload", _ANY, "batch.paths: .*max_batch_rows", _INVALID + "invalid hedge job batch/budget/headroom"),
    ("upload", _ANY, "batch", _INVALID + "invalid hedge batch shapes/values/source"),
    ("evaluate", _ANY, "sharpen_gate", _INVALID + "sharpen override requires small-trade rule"),
    ("infer", _ANY, _MISSING_GATE, _INVALID + "small-trade context requires configured rule"),
    ("infer", _ANY, "wealth", _INVALID + "inference wealth must match include_wealth and paths"),
    ("infer", _ANY, "force_trade_signal", _INVALID + "invalid forced-trade signal"),
    ("infer", _ANY, "step", _INVALID + "policy decision step is out of range"),
    ("infer", _ANY, "version_name", "invalid input"),
    ("infer", _ANY, "", _INVALID + "invalid inference shapes/values"),
    (_ANY, _ANY, "", "invalid input"),
]


def convert_worker_error(operation: str, model_id: str | None, error: HedgerowError) -> HttpError:
    """Return the HTTP error for the worker's `error` in the operation named `operation`."""
    if error.reason == "unknown_model":
        return HttpError(404, f"'{model_id}': unknown model: {error}")
    if error.reason == "unavailable":
        text = "native learner is unavailable; restore its last checkpoint only if the service is ephemeral"
        return HttpError(503, f"{text}: {error}", retry_safe=True)
    if error.reason in _STATUS_BY_REASON:
        return HttpError(_STATUS_BY_REASON[error.reason], str(error))
    if error.reason == "busy":
        return HttpError(400, f"native model is busy: {error}")
    if error.reason == "internal":
        return HttpError(500, "internal error", detail=str(error))
    if error.cause == "is required":
        return HttpError(400, f"missing field: {error}")
    extra_fields: Fields = {} if error.current_version is None else {"current_version": error.current_version}
    return HttpError(400, f"{_find_prefix(operation, error)}: {error}", **extra_fields)


def convert_schema_error(operation: str, error: SchemaError) -> HttpError:
    """Return the parser's message with no prefix, except that an empty list is reported as a wrong length."""
    if error.cause.startswith("must not be empty"):
        return convert_worker_error(operation, None, HedgerowError(error.field, error.cause))
    return HttpError(400, str(error))


def _find_prefix(operation: str, error: HedgerowError) -> str:
    return next(
        prefix
        for operations, reasons, field, prefix in _ERROR_PREFIXES
        if re.fullmatch(operations, operation) and re.fullmatch(reasons, error.reason) and re.match(field, str(error))
    )
