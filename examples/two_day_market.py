"""A two-day straddle under GBM, hedged with stock and an 84-day call. It needs only the standard library."""

import math
import random
from statistics import NormalDist

RATE, DIVIDEND, VOLATILITY, DAY = 0.03, 0.01, 0.2, 1 / 252


def call_price(spot: float, years: float) -> float:
    """Return the Black-Scholes price of a call with strike 100 that expires in `years`."""
    deviation, forward = VOLATILITY * math.sqrt(years), spot * math.exp((RATE - DIVIDEND) * years)
    d1 = math.log(forward / 100) / deviation + deviation / 2
    return math.exp(-RATE * years) * (forward * NormalDist().cdf(d1) - 100 * NormalDist().cdf(d1 - deviation))


CONFIG = {
    "premium": 2 * call_price(100, 2 * DAY) - 100 * (math.exp(-DIVIDEND * 2 * DAY) - math.exp(-RATE * 2 * DAY)),
    "objective": {"kind": "squared_loss"},
    "trading_costs": [0.0005, 0.01],
    "liquidation_costs": [0.0005, 0.01],
    "cash_growth": [math.exp(RATE * DAY)] * 2,
    "income_growth": [math.exp(DIVIDEND * DAY), 1.0] * 2,
}


def arrays(seed: int, paths: int = 64) -> dict[str, list[float]]:
    """Return marks [paths, 3, 2], features [paths, 2, 2] and payoffs [paths] as flat row-major lists."""
    rng, marks, features, payoffs = random.Random(seed), [], [], []
    for _ in range(paths):
        spot = 100.0
        for day in range(3):
            marks += [spot, call_price(spot, (84 - day) * DAY)]
            if day < 2:
                features += [math.log(spot / 100) / 0.02, (2 - day) / 2]
                spot *= math.exp(
                    (RATE - DIVIDEND - VOLATILITY**2 / 2) * DAY + VOLATILITY * math.sqrt(DAY) * rng.gauss(0, 1)
                )
        payoffs.append(abs(spot - 100))
    return {"marks": marks, "features": features, "payoffs": payoffs}


def partitions(*splits: str) -> list[dict[str, object]]:
    """Return consecutive ranges of 64 paths, one for each of `splits`."""
    return [{"split": split, "first_path": 64 * index, "paths": 64} for index, split in enumerate(splits)]
