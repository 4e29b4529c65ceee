"""Pricing and hedging of one member of a family with the family's policy, without training."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hedgerow_worker.account.risk import Entropic
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.numerics.figures import Figure
from hedgerow_worker.pricing import valuation
from hedgerow_worker.progress import Monitor
from hedgerow_worker.studies.assessment import Comparison
from hedgerow_worker.studies.scoring import Scorer, Scoring


@dataclass(frozen=True)
class MemberQuote:
    """A member's indifference `price`, its `holdings` [instruments] at date 0, and the policy's `pnl` [paths]."""

    terms: Mapping[str, float]
    price: Figure
    risk_neutral_price: Figure | None
    holdings: list[float]
    pnl: NDArray[np.floating] | None
    warnings: list[str]
    comparison: Comparison | None


def quote_member(
    policy: ParameterizedPolicy,
    sampler: Sampler,
    terms: Mapping[str, float],
    scoring: Scoring,
    compare: bool,
    monitor: Monitor,
) -> MemberQuote:
    """Score `policy` on the member that `terms` selects, and with `compare` the classical hedges too."""
    config, sampler = policy.rollout.config, sampler.with_member(terms)
    assert config.family
    objective, empty_book = config.objective, config.family.empty_book_risk
    if "risk_aversion" in terms:
        # With proportional costs, the gain from trading is inversely proportional to the risk aversion.
        empty_book = empty_book and empty_book * objective.parameter / terms["risk_aversion"]
        objective = Entropic(risk_aversion=terms["risk_aversion"])
    value = valuation.price_liability(sampler.member, sampler.seed, monitor)
    premium = value.value if value and config.is_cash_sensitive else config.premium
    scorer = Scorer(sampler, config.model_copy(update={"objective": objective, "premium": premium}), monitor)
    if compare:
        scorer.tune_baselines(scorer.batch_paths)
    comparison = scorer.score_policies([policy], scoring, empty_book)[0]
    price, arrays = comparison.strategies[0].figures["price"], comparison.strategies[0].arrays
    holdings, pnl = arrays["sample_holdings"][0, 0].tolist(), arrays["path_pnl"]
    return MemberQuote(terms, price, value, holdings, pnl, comparison.warnings, comparison if compare else None)
