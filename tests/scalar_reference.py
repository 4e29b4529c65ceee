"""An independent scalar implementation of the account, the risk measures and the volt engines."""

import math

import numpy as np

MASK = 2**64 - 1


def generate_splitmix(state):
    while True:
        state = (state + 0x9E3779B97F4A7C15) & MASK
        z = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & MASK
        z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
        yield ((z ^ z >> 31) >> 11) / 2**53


def sigmoid(x):
    return 0.5 + 0.5 * math.tanh(x / 2)


def apply_layer(row, matrix, bias):
    return [bias[0][j] + sum(x * matrix[i][j] for i, x in enumerate(row)) for j in range(len(bias[0]))]


def build_row(policy, features, wealth, holdings):
    if affine := policy.get("feature_affine"):
        features = [
            (x - offset) * scale for x, offset, scale in zip(features, affine["offsets"], affine["scales"], strict=True)
        ]
    scaled = [
        h / scale
        for h, scale in zip(holdings, policy.get("previous_holding_scales") or [1] * len(holdings), strict=True)
    ]
    return [*features, *[wealth] * policy["include_wealth"], *scaled * policy["include_previous_holdings"]]


def compute_output(policy, row, matrix, bias):
    return [
        y * scale
        for y, scale in zip(
            apply_layer(row, matrix, bias), policy.get("action_scales") or [1] * len(bias[0]), strict=True
        )
    ]


def make_time_mlp(policy, weights, arrays):
    def compute_target(path, date, wealth, holdings):
        row = build_row(policy, arrays["features"][path][date], wealth, holdings)
        for first in (0, 4):
            row = [max(x, 0) for x in apply_layer(row, weights[first][date], weights[first + 1][date])]
        return compute_output(policy, row, weights[8][date], weights[9][date])

    return compute_target


def make_lstm(policy, weights, arrays, training_version=None):
    settings, gate, width = policy["shared_lstm_reset"], policy.get("small_trade_gate"), policy["hidden_width"]
    activate_gate = (
        sigmoid if settings["recurrent_activation"] == "sigmoid" else lambda x: min(max(0.2 * x + 0.5, 0), 1)
    )
    dropout = 0 if training_version is None else settings["dropout_probability"]

    def draw_dropout_mask(date, index, path):
        key = settings["dropout_seed"] ^ (training_version or 0) * 0x9E3779B97F4A7C15 ^ date * 0xBF58476D1CE4E5B9
        stream = generate_splitmix((key ^ index * 0x94D049BB133111EB) & MASK)
        return [next(stream) >= dropout for _ in range((path + 1) * width)][-width:]

    def compute_target(path, date, wealth, holdings):
        row = build_row(policy, arrays["features"][path][date], wealth, holdings)
        for first in (0, 3):
            z = apply_layer(row, weights[first], weights[first + 2])
            row = [
                activate_gate(z[3 * width + j]) * math.tanh(activate_gate(z[j]) * math.tanh(z[2 * width + j]))
                for j in range(width)
            ]
        for index, first in enumerate((6, 8)):
            units = zip(
                apply_layer(row, weights[first], weights[first + 1]), draw_dropout_mask(date, index, path), strict=True
            )
            row = [max(x, 0) * keep / (1 - dropout) for x, keep in units]
        target = compute_output(policy, row, weights[10], weights[11])
        if not gate:
            return target
        sharpness, signals = gate["sharpness"], arrays["force_trade_signal"][path][date]
        activity = sigmoid(
            sharpness * (sum(abs(y - h) for y, h in zip(target, holdings, strict=True)) - weights[12][0][0])
        )
        fractions = [max(activity, sigmoid(sharpness * (signal - gate["force_threshold"]))) for signal in signals]
        if training_version is None and gate["inference_sharpen"]:
            fractions = [sigmoid(sharpness * (fraction - 0.5)) for fraction in fractions]
        return [fraction * y + (1 - fraction) * h for fraction, y, h in zip(fractions, target, holdings, strict=True)]

    return compute_target


def apply_rules(rules, holdings, target):
    max_trade = rules.get("max_trade", math.inf)
    trade = min(max(target, rules.get("min_holding", -math.inf)), rules.get("max_holding", math.inf)) - holdings
    trade = min(max(trade, -max_trade), max_trade)
    if lot := rules.get("lot_size"):
        candidates = [
            count * lot
            for count in range(round(trade / lot) - 2, round(trade / lot) + 3)
            if abs(count * lot) <= max_trade + 1e-9
        ]

        def compute_violation(candidate):
            return max(
                rules.get("min_holding", -math.inf) - holdings - candidate,
                holdings + candidate - rules.get("max_holding", math.inf),
                1e-9,
            )

        trade = min(candidates, key=lambda candidate: (compute_violation(candidate), abs(candidate - trade)))
    return holdings + trade


def compute_fee(rules, rate, mark, trade):
    extra_cost = rules.get("bid_ask", 0) / 2 * abs(trade) + rules.get("quadratic_cost", 0) * mark * trade**2
    return rate * mark * abs(trade) + (extra_cost + rules.get("fixed_cost", 0) if abs(trade) > 1e-12 else 0)


def run_account(config, arrays, compute_target):
    """Return each path's profit, its fees, and its wealth at each date before any settlement."""
    paths, dates, instruments = (
        len(arrays["marks"]),
        config["policy"]["time_steps"],
        range(config["policy"]["hedge_count"]),
    )
    exercise, profits, fees, histories = arrays.get("exercise"), [], [], []
    rules = config.get("trading_rules") or [{} for _ in instruments]
    for path in range(paths):
        marks = arrays["marks"][path]
        end = exercise["settlement_step"][path] if exercise else dates
        payment = exercise["settlement_amounts"][path] if exercise else arrays["payoffs"][path]
        wealth = arrays["initial_wealth"][path] if "initial_wealth" in arrays else config["premium"]
        holdings = (
            list(arrays["initial_holdings"][path]) if "initial_holdings" in arrays else [0.0 for _ in instruments]
        )
        total_fees, history = 0.0, []
        for date in range(dates + 1):
            history.append(wealth)
            if date == end:
                charge = sum(
                    compute_fee(rules[i], config["liquidation_costs"][i], marks[date][i], holdings[i])
                    for i in instruments
                )
                wealth, total_fees, holdings = (
                    wealth - charge - payment,
                    total_fees + charge,
                    [0.0 for _ in instruments],
                )
            if date == dates:
                break
            target = compute_target(path, date, wealth, holdings) if date < end else holdings
            if date < end and any(rules):
                target = [apply_rules(rules[i], holdings[i], target[i]) for i in instruments]
            if "tradable" in arrays:
                target = [target[i] if arrays["tradable"][path][date][i] else holdings[i] for i in instruments]
            fee = sum(
                compute_fee(rules[i], config["trading_costs"][i], marks[date][i], target[i] - holdings[i])
                for i in instruments
            )
            cash = wealth - fee - sum(target[i] * marks[date][i] for i in instruments)
            wealth = (
                cash * config["borrowing_growth" if cash < 0 and "borrowing_growth" in config else "cash_growth"][date]
            )
            for i in instruments:
                income = arrays["cash_income"][path][date][i] if "cash_income" in arrays else 0
                wealth += target[i] * (
                    marks[date + 1][i] * config["income_growth"][date * len(instruments) + i] + income
                )
            wealth -= arrays["cash_flows"][path][date] if "cash_flows" in arrays else 0
            holdings, total_fees = target, total_fees + fee
        profits.append(wealth)
        fees.append(total_fees)
        histories.append(history)
    return np.array(profits), np.array(fees), np.array(histories)


def compute_risk(objective, losses):
    count = len(losses)
    if objective["kind"] == "cvar":
        mass, ranked = (1 - objective["alpha"]) * count, [*sorted(losses, reverse=True), 0]
        return (sum(ranked[: int(mass)]) + (mass - int(mass)) * ranked[int(mass)]) / mass
    if objective["kind"] == "entropic":
        return (
            math.log(sum(math.exp(objective["risk_aversion"] * loss) for loss in losses) / count)
            / objective["risk_aversion"]
        )
    return sum(loss**2 for loss in losses if loss > 0 or objective["kind"] == "squared_loss") / count
