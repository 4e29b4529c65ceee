"""Format results as sentences and plain-text tables. The HTML report uses the same functions."""

import math
from collections.abc import Sequence
from typing import Any

Fields = dict[str, Any]


def format_number(value: float | None, scale: float | None = None, signed: bool = False) -> str:
    """Format `value` with the decimals that give `scale` (default: `value`) five significant digits. None gives "-"."""
    if value is None:
        return "-"
    magnitude = abs(value if scale is None else scale)
    digits = 4 - math.floor(math.log10(magnitude)) if magnitude else 4
    return format(value + 0.0, f"{'+' * signed},.{max(digits, 0)}f" if -8 < digits <= 10 else f"{'+' * signed}.4e")


def format_interval(estimate: Fields, scale: float) -> str:
    """Format the `difference` of `estimate` and its confidence interval, or return "" if it has none."""
    if "difference" not in estimate:
        return ""
    difference, low, high = (
        format_number(estimate.get(key), scale, signed=True) for key in ("difference", "low", "high")
    )
    return f"{difference} [{low}, {high}]" if "low" in estimate else difference


def format_warnings(fields: Fields) -> list[str]:
    """Return one line for each of a message's `warnings`."""
    return [f"Warning: {text}" for text in fields["warnings"]]


def format_objective(objective: Fields) -> str:
    """Return the display name of `objective`, such as "CVaR 95%"."""
    if objective["kind"] == "cvar":
        return f"CVaR {100 * objective['alpha']:g}%"
    if objective["kind"] == "entropic":
        return f"entropic risk ({objective['risk_aversion']:g})"
    name = "MSE" if objective["kind"] == "squared_loss" else "downside MSE"
    return f"{name} about a profit of {format_number(target)}" if (target := objective.get("target_profit")) else name


def get_statistic_headings(comparison: Fields) -> dict[str, str]:
    """Return the heading of each statistic by key, with the objective first and not repeated."""
    level, risk = f"{100 * comparison['level']:g}%", format_objective(comparison["objective"])
    names = {"mean_loss": "mean loss", "mse": "MSE", "var": f"VaR {level}", "cvar": f"CVaR {level}"}
    names |= {"fees": "fees", "turnover": "turnover"}
    if "past_tracking_limit" in comparison["strategies"][0]:
        names["past_tracking_limit"] = "past the limit"
    return {"risk": risk} | {key: name for key, name in names.items() if name != risk}


def compute_scale(comparison: Fields, statistic: str) -> float:
    """Return the magnitude that sets the decimals of `statistic`.

    It is the policy's value, but at least the root mean square loss for a statistic that can be near zero.
    """
    strategies = comparison["strategies"]
    if statistic in ("mean_loss", "var", "cvar", "trading_gain", "price"):
        policy_rms, baseline_rms = (math.sqrt(strategy["mse"]["value"]) for strategy in strategies[:2])
        return float(max(policy_rms, abs(strategies[0][statistic]["value"]), 1e-3 * baseline_rms))
    largest = max(abs(strategy[statistic]["value"]) for strategy in strategies)
    return float(max(abs(strategies[0][statistic]["value"]), 1e-3 * largest))


def format_comparison(comparison: Fields) -> str:
    """Format a Comparison message as a table, followed by its notes and warnings."""
    names = get_statistic_headings(comparison)
    scales = {key: compute_scale(comparison, key) for key in names}
    rows = [["strategy", names["risk"], "policy minus it [95% interval]", *list(names.values())[1:]]]
    for strategy in comparison["strategies"]:
        risk, *others = (format_number(strategy[key]["value"], scales[key]) for key in names)
        rows.append([strategy["name"], risk, format_interval(strategy["risk"], scales["risk"]), *others])
    gain, scale = comparison["strategies"][0]["trading_gain"], compute_scale(comparison, "trading_gain")
    mean, error = format_number(gain["value"], scale, signed=True), format_number(gain.get("standard_error"), scale)
    lines = [
        f"Losses on {comparison['paths']:,} common paths, after a premium of {format_number(comparison['premium'])}.",
        f"The policy's mean trading gain is {mean} (standard error {error}).",
    ]
    return "\n".join([format_table(rows), "", *lines, *comparison["notes"], *format_warnings(comparison)])


def format_price(study: Fields) -> str:
    """Return a sentence with the policy's price and the risk-neutral price of a RunStudyResponse."""
    price, risk_neutral = study["comparison"]["strategies"][0]["price"]["value"], study.get("risk_neutral_price")
    reference = "this market has no risk-neutral price for it"
    if risk_neutral:
        reference = f"the risk-neutral price is {format_number(risk_neutral['value'], price)}"
    return f"The book's price with this hedge is {format_number(price)}; {reference}."


def build_variation_rows(study: Fields) -> list[list[str]]:
    """Return a header, and each strategy's risk and the policy's mean loss in each stress scenario."""
    comparison = study["comparison"]
    risk, mean = compute_scale(comparison, "risk"), compute_scale(comparison, "mean_loss")
    names = [strategy["name"] for strategy in study["variations"][0]["strategies"]]
    rows = [[f"{format_objective(comparison['objective'])} if", *names, "policy's mean loss"]]
    for case in study["variations"]:
        by_name = {strategy["name"]: strategy for strategy in case["strategies"]}
        risks = [format_number(by_name[name]["risk"]["value"], risk) if name in by_name else "-" for name in names]
        rows.append([case["name"], *risks, format_number(by_name["policy"]["mean_loss"]["value"], mean)])
    return rows


def build_exercise_rows(valuation: Fields) -> list[list[str]]:
    """Return a header, and the bounds and standard errors of an ExerciseValuation message."""
    scale = valuation.get("numerical_value") or valuation.get("high")
    rows = [[f"One unit of position {valuation['position']}", "value", "standard error"]]
    if "numerical_value" in valuation:
        rows.append(["finite differences", format_number(valuation["numerical_value"], scale), ""])
    names = {"lower": f"lower bound ({valuation['method'].replace('_', '-')})", "upper": "upper bound, nested"}
    names["one_step_upper"] = "upper bound, one-step (noisier)"
    names["longstaff_schwartz"] = "lower bound (Longstaff-Schwartz)"
    estimates = {name: valuation.get(key) for key, name in names.items()}
    hedge = valuation.get("interval_hedge", {})
    estimates |= {"interval hedge's MSE": hedge.get("mse"), "MSE without a hedge": hedge.get("unhedged_mse")}
    for name, estimate in estimates.items():
        if estimate:
            rows.append([name, *(format_number(estimate[key], scale) for key in ("value", "standard_error"))])
    if "low" in valuation:
        low, high = (format_number(valuation[key], scale) for key in ("low", "high"))
        rows.append(["95% interval for the value", f"{low} to {high}", ""])
    return rows


def format_exercise(valuation: Fields) -> str:
    """Format an ExerciseValuation message as a table, followed by its warnings."""
    return "\n".join([format_table(build_exercise_rows(valuation)), *format_warnings(valuation)])


def format_orders(reply: Fields) -> str:
    """Format a HedgeResponse message as a table, followed by its date, version and warnings."""
    rows = [["instrument", "held", "target", "order"]]
    for order in reply["orders"]:
        side = "buy" if order["quantity"] > 0 else "sell"
        action = f"{side} {abs(order['quantity']):,.8g}" if order["quantity"] else "none"
        rows.append([order["instrument"], f"{order['held']:,.8g}", f"{order['target']:,.8g}", action])
    as_of = f" ({reply['as_of']})" if "as_of" in reply else ""
    lines = [f"Date {reply['date']}{as_of}, model version {reply['version']}."]
    if reply["memory"]:
        lines.append(f"For the next date: --memory={','.join(f'{value:.9g}' for value in reply['memory'])}")
    return "\n".join([format_table(rows), "", *lines, *format_warnings(reply)])


def build_fit_rows(calibration: Fields) -> list[list[str]]:
    """Return a header, and the quoted and the fitted price and implied volatility of each option."""
    rows = [["option", "years", "quoted price", "model price", "quoted volatility", "model volatility"]]
    for quote, fit in zip(calibration["quotes"], calibration["fits"], strict=True):
        prices = (format_number(fit[key], quote["strike"]) for key in ("market_price", "model_price"))
        volatilities = (f"{fit[key]:.2%}" for key in ("market_volatility", "model_volatility"))
        rows.append([f"{quote['strike']:g} {quote['right']}", f"{quote['years']:.3f}", *prices, *volatilities])
    return rows


def describe_calibration(calibration: Fields) -> list[str]:
    """Return sentences on the fitted parameters, the residual error and the warnings of a calibration."""
    lines = [f"Fitted: {describe_item(model)}." for model in calibration["underlyings"]]
    if "volatility_error" in calibration:
        count, error = len(calibration["fits"]), 100 * calibration["volatility_error"]
        lines.append(f"It misses the {count} quotes by {error:.3f} volatility points, root mean square.")
    if drifts := ", ".join(f"{drift:+.1%}" for drift in calibration["removed_drifts"]):
        lines.append(
            f"The history's mean return of {drifts} a year is left out, so that the policy does not bet on it."
        )
    return [*lines, *format_warnings(calibration)]


def format_valuation(reply: Fields) -> str:
    """Format the reply of `Client.price` as a table. Monte Carlo values are followed by their standard errors."""
    is_multi_asset = len(reply["underlyings"]) > 1
    columns: list[tuple[str, int | None, str]] = [("value", None, "value")]
    for greek in ("delta", "gamma", "vega"):
        for asset, name in enumerate(reply["underlyings"]):
            columns.append((greek, asset, f"{greek} {name}" if is_multi_asset else greek))
    columns += [("rho", None, "rho"), ("theta", None, "theta")]

    def format_cell(valuation: Fields, greek: str, asset: int | None) -> str:
        value, error = (valuation.get(part, {}).get(greek) for part in ("numbers", "standard_errors"))
        if asset is not None:
            value, error = value[asset] if value else None, error[asset] if error else None
        return format_number(value) + (f" ({format_number(error, value or error)})" if error else "")

    valuations = [*zip(map(describe_item, reply["terms"]), reply["positions"], strict=True), ("book", reply["book"])]
    if "holdings" in reply:
        valuations += [("hedges held", reply["holdings"]), ("net", reply["net"])]
    rows = [
        [label, *(format_cell(valuation, greek, asset) for greek, asset, _ in columns), valuation["method"]]
        for label, valuation in valuations
    ]
    note = (
        "As held: a sold option has a negative value. Vega, rho and theta are per 1.00 of volatility, rate and years."
        "\nWhere volatility is stochastic, vega moves only its starting level."
    )
    if not reply["book"]["numbers"].get("delta"):
        note += " A position with a learned holder has no Greeks, and so neither has its book."
    return format_table([["position", *(heading for _, _, heading in columns), "method"], *rows]) + f"\n\n{note}"


def describe_item(item: Fields) -> str:
    """Describe a position, an instrument or an underlying in one line."""
    head = [f"{item['quantity']:+g}"] if "quantity" in item else []
    terms = [
        f"{key.replace('_', ' ')} {_format_term(value)}"
        for key, value in item.items()
        if key not in ("quantity", "kind", "right") and (key, value) != ("multiplier", 1)
    ]
    return ", ".join([" ".join([*head, item["kind"].replace("_", " "), item.get("right", "")]).strip(), *terms])


def _format_term(value: Any) -> str:
    if isinstance(value, list) and len(value) > 60:
        return f"({len(value):,} values)"
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key} {_format_term(item)}" for key, item in value.items()) + ")"
    if isinstance(value, list):
        return " ".join(map(_format_term, value))
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Join `rows` into a text table, with the first column left-aligned and the others right-aligned.

    `tabulate` gives the same text, but takes twelve times as long on a book of 10,000 positions.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in rows
    )
