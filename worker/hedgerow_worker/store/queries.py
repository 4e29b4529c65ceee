"""The read-only requests on a model: evaluation and inference."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hedgerow_worker.account.batch import is_all_finite
from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.hedging.baselines import NO_HEDGE
from hedgerow_worker.learning import evaluation
from hedgerow_worker.learning.evaluation import Rule
from hedgerow_worker.memory import require_memory
from hedgerow_worker.spec import Fraction, Spec
from hedgerow_worker.store.batches import validate_input
from hedgerow_worker.store.model import Model, make_metric
from hedgerow_worker.studies.assessment import POLICY, Assessor, Comparison, detect_drift


class EvaluateRequest(Spec, frozen=True):
    """The scalar fields of an Evaluate call."""

    batch_id: str
    retain_holdings: bool = False
    sharpen_gate: bool | None = None
    compare: bool | None = None
    level: Fraction | None = None
    check_drift: bool = False


@dataclass(frozen=True)
class Evaluation:
    """A policy's risk, `loss`, on a batch. `pnl` and `costs` are [paths]; `holdings` is [paths, dates, instruments].

    The last three fields are set only for a model with a tracking penalty.
    """

    version: int
    split: str
    batch_sha256: str
    loss: float
    pnl: NDArray[np.floating]
    costs: NDArray[np.floating]
    holdings: NDArray[np.floating] | None
    exercise: Mapping[str, Any] | None
    drift_warning: str | None
    comparison: Comparison | None
    tracking_violation_fraction: float | None = None
    tracking_penalty: float | None = None
    source_loss: float | None = None


def evaluate_batch(model: Model, request: EvaluateRequest, strategies: list[Mapping[str, Any]]) -> Evaluation:
    """Run the policy and `strategies` through the account on the batch `request.batch_id`."""
    snapshot, stored, started = model.snapshot, model.get_batch(request.batch_id), time.perf_counter()
    batch, dimensions = stored.batch, model.config.dimensions
    sharpen = model.config.should_sharpen(request.sharpen_gate)
    shape = (batch.paths, dimensions.dates, dimensions.instruments)
    rules = {NO_HEDGE: Rule.from_no_hedge(batch)}
    for index, strategy in enumerate(strategies):
        with prefix_error_field(f"strategies[{index}]"):
            if not 1 <= len(name := strategy.get("name", "")) <= 128 or name in (POLICY, *rules):
                raise RequestError("name", f"must be 1 to 128 characters and none of {', '.join([POLICY, *rules])}")
            target = validate_input(model.config, "holdings", strategy.get("holdings"), shape)
            rules[name] = Rule(torch.from_numpy(target))
    if request.retain_holdings:
        require_memory("retain_holdings", 8 * math.prod(shape))
    ledger = evaluation.evaluate_policy(snapshot.policy, batch, sharpen, record=request.retain_holdings)
    if not np.isfinite(loss := evaluation.compute_risk(model.config, ledger)):
        raise RequestError("loss", "is not finite", Reason.NOT_FINITE)
    split, comparison = stored.placement.split, None
    drift_warning = " ".join(detect_drift(model.config, batch) if request.check_drift else ()) or None
    if bool(strategies) if request.compare is None else request.compare:
        assessor = Assessor([snapshot.policy], batch.paths, sharpen)
        assessor.add_batch(batch, rules)
        scenario = snapshot.datasets[stored.placement.dataset_id].scenario
        warnings = [f"These are {split} paths, which training may have seen, so the policy's figures may flatter it."]
        risk_neutral = scenario.market.is_risk_neutral if scenario else None
        comparison = assessor.build_comparison(request.level, risk_neutral, warnings=warnings * (split != "test"))
    elapsed_ms = 1000 * (time.perf_counter() - started)
    version, sha256 = snapshot.version, stored.sha256
    model.history.append(make_metric("evaluate", elapsed_ms, version, sha256, loss=loss, split=split))
    pnl, fees, holdings = 0 - ledger["loss"], ledger["fees"], ledger.get("holdings")
    tracking = model.build_tracking_fields(float(np.mean(ledger.get("breached", 0))), loss, "source_loss")
    return Evaluation(
        version, split, sha256, loss, pnl, fees, holdings, stored.exercise, drift_warning, comparison, **tracking
    )


def infer(
    model: Model,
    step: int | None,
    paths: int | None,
    sharpen_gate: bool | None,
    inputs: Mapping[str, Any],
    version_name: str | None = None,
) -> tuple[int, Mapping[str, Any]]:
    """Return the version used, and the target `holdings` [paths, instruments] and any `memory` at date `step`."""
    snapshot, config, policy = model.get_snapshot(version_name), model.config, model.rollout.policy
    dimensions, sharpen = config.dimensions, config.should_sharpen(sharpen_gate)
    last_step = dimensions.dates - 1
    if step is None or step > last_step:
        raise RequestError("step", "is required" if step is None else f"must be from 0 to {last_step}, not {step}")
    if not paths:
        raise RequestError("paths", "is required" if paths is None else "must be at least 1")
    config.require_rows("paths", paths)
    if (has_wealth := "wealth" in inputs) != config.policy.include_wealth:
        raise RequestError("wealth", f"{'must be left out' if has_wealth else 'is required'}, as include_wealth says")
    if "memory" in inputs and not policy.memory_width:
        raise RequestError("memory", "must be left out, as this policy has none")
    if policy.memory_width and step > 0 and "memory" not in inputs:
        raise RequestError("memory", "is required after date 0: pass what the previous date's inference returned")

    shapes = {"features": (paths, dimensions.features), "wealth": (paths,), "memory": (paths, policy.memory_width)}
    sources = {}
    for name in dict.fromkeys(["features", "previous_holdings", *inputs]):
        array = validate_input(config, name, inputs.get(name), shapes.get(name) or (paths, dimensions.instruments))
        sources["holdings" if name == "previous_holdings" else name] = array[:, None] if name == "wealth" else array
    results = model.inference_runner.infer_holdings(snapshot.policy, step, sources, sharpen)
    for name, values in results.items():
        if not is_all_finite(values):
            raise RequestError(name, "would not be finite", Reason.NOT_FINITE)
    return snapshot.version, results
