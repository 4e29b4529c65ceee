"""The pricer table, and the rule that no other module tests the type of a market, a position or an instrument."""

import ast
from pathlib import Path

import pytest

import hedgerow_worker
from hedgerow_worker.contracts.base import Position
from hedgerow_worker.errors import RequestError
from hedgerow_worker.hedging.instruments import Instrument
from hedgerow_worker.market.dynamics.base import Underlying
from hedgerow_worker.pricing.dispatch import Pricer, select_pricer
from hedgerow_worker.pricing.portfolio import Portfolio

GBM, JIVR = {"kind": "gbm", "volatility": 0.2}, {"kind": "jivr"}
MERTON = GBM | {"kind": "merton", "jump_intensity": 1, "jump_mean": 0, "jump_volatility": 0.1}


def parse_portfolio(model, **terms):
    position = {"quantity": 1, "right": "put", "strike": 100} | terms
    return Portfolio.parse({"market": {"dates": 5, "underlyings": [model]}, "book": [position]})


def list_subclasses(base):
    return [base, *(cls for child in base.__subclasses__() for cls in list_subclasses(child))]


def is_type_test(node, class_names):
    match node:
        case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, types]) | ast.MatchClass(cls=types):
            return any(ast.unparse(part).rpartition(".")[2] in class_names for part in ast.walk(types))
        case ast.Compare(left=ast.Attribute(owner, "kind")) | ast.Match(subject=ast.Attribute(owner, "kind")):
            return not ast.unparse(owner).endswith(("self", "objective", "dtype"))
        case ast.Call(func=ast.Name("type" | "vars" | "getattr" | "hasattr"), args=[ast.Name(name), *_]):
            return name in ("position", "option", "model", "instrument", "item")
    return False


@pytest.mark.parametrize(
    ("model", "kind", "expected"),
    [
        (GBM, "european", Pricer.BLACK_SCHOLES),
        (GBM, "american", Pricer.FINITE_DIFFERENCES),
        (GBM | {"dividends": [{"date": 2, "amount": 1}]}, "european", Pricer.FINITE_DIFFERENCES),
        (GBM, "asian", Pricer.MONTE_CARLO),
        (MERTON, "digital", Pricer.FOURIER),
        (MERTON, "american", Pricer.EXERCISE_RULE),
        (JIVR, "european", Pricer.IMPLIED_SURFACE),
        (JIVR, "digital", None),
    ],
)
def test_table_selects_the_preferred_pricer(model, kind, expected):
    portfolio = parse_portfolio(model, kind=kind)
    assert select_pricer(portfolio.market, portfolio.book[0]) is expected


@pytest.mark.parametrize(
    ("terms", "cause"),
    [({"kind": "bermudan"}, "is required"), ({"kind": "american", "exercise_dates": [1]}, "not permitted")],
)
def test_exercise_dates_are_required_for_bermudan_options_and_rejected_for_others(terms, cause):
    with pytest.raises(RequestError, match=cause) as error:
        parse_portfolio(GBM, **terms)
    assert error.value.field == "book[0].exercise_dates"


def test_only_the_table_tests_concrete_types():
    class_names = {cls.__name__ for base in (Position, Underlying, Instrument) for cls in list_subclasses(base)}
    root = Path(hedgerow_worker.__file__).parent
    violations = [
        f"{path.relative_to(root)}:{node.lineno}"
        for package in ("market", "contracts", "pricing", "calibration", "hedging", "desk", "studies", "rpc")
        for path in (root / package).rglob("*.py")
        if path.name not in ("dispatch.py", "book.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if is_type_test(node, class_names)
    ]
    assert not violations
