"""The desk workflow from files to orders, with verification, the ledger and the ONNX export."""

import csv
import json
import re
import shlex
import shutil

import numpy as np
import onnxruntime
import polars as pl
import pytest

import hedgerow
from study_support import make_small_study, run_cli
from support import GBM, HESTON, MODELS_ROUTE, ROOT, SHORT_CALL, make_scenario, open_browser_page

SETTINGS = (
    "\n[training]\nupdates = 400\nvalidation_paths = 8000\n[assessment]\npaths = 20000\nstress = { paths = 4000 }\n"
)


@pytest.fixture(scope="module")
def tutorial(service, tmp_path_factory):
    """Run the commands of docs/tutorial.md with fewer updates. Return the directory and each command's output."""
    desk = shutil.copytree(
        ROOT / "examples/desk",
        tmp_path_factory.mktemp("tutorial") / "desk",
        ignore=shutil.ignore_patterns("study.toml", "results"),
    )
    first_block = (ROOT / "docs/tutorial.md").read_text().split("```")[1]
    stdout = {}
    for _, name, *arguments in (shlex.split(line) for line in re.findall("^hedgerow .*", first_block, re.MULTILINE)):
        run = run_cli(name, *arguments, *([] if name == "init" else ["--server", service.worker]), cwd=desk)
        assert run.returncode == 0, run.stdout + run.stderr
        stdout[name] = run.stdout
        if name == "init":
            (desk / "study.toml").write_text((desk / "study.toml").read_text() + SETTINGS)
    return desk, stdout


@pytest.fixture
def desk(tutorial, tmp_path):
    return shutil.copytree(tutorial[0], tmp_path / "desk")


def get_files(desk):
    return {"positions": desk / "positions.csv", "prices": desk / "prices.csv"}


def test_the_tutorial_produces_a_report_and_orders(tutorial):
    desk, stdout = tutorial
    assert len(stdout) <= 5
    assert re.search(r"ACME +300 +[\d,]+ +(buy|sell) \d+\n\nDate 0 \(2024-06-03\)", stdout["hedge"])
    assert "Warning" not in stdout["hedge"] + stdout["run"]
    assert "recomputed exactly" in stdout["verify"]
    market = json.loads((desk / "results/study/manifest.json").read_text())["study"]["market"]
    assert (market["dates"], "2024-06-19" in market["trading_days"]) == (32, False)
    with open_browser_page(offline=True) as page:
        page.goto((desk / "results/study/report.html").as_uri())
        assert "lower than" in page.inner_text("#verdict")
        assert page.locator(".variations tr").count() == 6
        assert "is left out, so that the policy does not bet on it" in page.inner_text("body")


def test_hedge_on_the_second_day_rejects_invalid_dates_and_changed_books(service, client, desk):
    with (desk / "prices.csv").open("a") as prices:
        prices.write("2024-06-04,103.1\n")
    run = run_cli("hedge", "results/study", "--json", "--out=orders.csv", "--server", service.worker, cwd=desk)
    reply = json.loads(run.stdout)
    [order], [written] = reply["orders"], csv.DictReader((desk / "orders.csv").open(encoding="utf-8-sig"))
    assert (reply["date"], reply["version"], reply["outside_training"]) == (1, 400, False)
    assert reply["warnings"] == ["positions.csv is as it was on the first date. Is its holding today's?"]
    assert float(written["quantity"]) == order["quantity"] == round(order["quantity"]) > 0

    model = client.restore(desk / "results/study/policy.safetensors")
    assert model.hedge(files=get_files(desk), date=0).fields["as_of"] == "2024-06-03"
    with pytest.raises(hedgerow.InvalidInputError, match="as_of: is required with a spot"):
        model.hedge(files=get_files(desk), spot=103)
    crash = model.hedge(files=get_files(desk), as_of="2024-06-05", spot=60).fields
    assert crash["outside_training"]
    assert "ACME log return is" in crash["warnings"][0]
    for as_of, message in (
        ("2024-06-02", "before the policy's first date"),
        ("2024-06-08", "not a trading date"),
        ("2024-07-19", "past the policy's last"),
    ):
        with pytest.raises(hedgerow.InvalidInputError, match=message):
            model.hedge(as_of=as_of, spot=100, volatility=0.2, holdings={"ACME": 0})
    (desk / "positions.csv").write_text((desk / "positions.csv").read_text().replace("Sell,20", "Sell,25"))
    with pytest.raises(
        hedgerow.InvalidInputError, match=r"book: has -2500 units of .*strike 105.*; training had -2000"
    ):
        model.hedge(files=get_files(desk))

    retrained = client.run(make_small_study(desk / "study.toml", 2000, updates=30), start_from=model)
    assert (retrained.model.version, retrained.fields["study"]["market"]["dates"]) == (430, 31)
    assert retrained.model.hedge(files=get_files(desk)).fields["date"] == 0
    (desk / "positions.csv").write_text((desk / "positions.csv").read_text().replace("Sell,25", "Sell,250"))
    larger = client.run(make_small_study(desk / "study.toml", 2000, updates=30), start_from=model)
    assert larger.model.version == 30
    assert "began afresh" in larger.comparison.fields["warnings"][-1]


def test_orders_use_only_the_modelled_underlying(service, client, desk):
    model, positions = client.restore(desk / "results/study/policy.safetensors"), desk / "positions.csv"
    rows = positions.read_text()
    positions.write_text(rows + "OTHER,Stock,,Buy,7000,,,\n")
    reply = model.hedge(files=get_files(desk)).fields
    assert reply["orders"][0]["held"] == 300
    assert "row 5: 7000 shares of OTHER are left out" in reply["warnings"][0]
    for text, message in (
        (rows.replace("ACME", "OTHER", 1), "has positions in OTHER, but the policy hedges only ACME"),
        (rows + "OTHER,Stock,,Buy,7000,,,\n,Stock,,Buy,50,,,\n", "row 6: names no ticker"),
    ):
        positions.write_text(text)
        with pytest.raises(hedgerow.InvalidInputError, match=message):
            model.hedge(files=get_files(desk))
    positions.write_text(rows.replace("ACME,Stock,,Buy,300,,,\n", ""))
    (desk / "prices.csv").write_text((desk / "prices.csv").read_text().replace("101.40", "107"))
    reply = model.hedge(files=get_files(desk)).fields
    assert reply["orders"][0]["held"] == 300
    assert "training started from 101.4" in reply["warnings"][0]
    assert "the study's 300 is taken" in reply["warnings"][1]
    mixed = run_cli("hedge", "results/study", "--spot=103", "--spot=ACME=90", "--server", service.worker, cwd=desk)
    assert "name each" in mixed.stderr


def test_hedge_uses_inline_positions_and_dated_quotes(service, tmp_path):
    """The run starts a private worker, whose first Heston prices are those of the calibration."""
    shutil.copy(ROOT / "examples/desk/positions.csv", tmp_path)
    rows = [f"2024-06-03,{days},{k},call,{0.25 - (k - 100) / 400},101.4" for days in (30, 90) for k in (90, 100, 110)]
    (tmp_path / "quotes.csv").write_text("\n".join(["date,days,strike,type,iv,spot", *rows]))
    assert run_cli("init", "--positions=positions.csv", "--quotes=quotes.csv", cwd=tmp_path).returncode == 0
    inline_book = '[[book]]\nkind = "european"\nright = "put"\nstrike = 90\nquantity = -500\nexpiry = 20\n'
    settings = "[training]\nupdates = 20\nvalidation_paths = 2000\n[assessment]\npaths = 2000\nstress = { paths = 0 }\n"
    (tmp_path / "study.toml").write_text((tmp_path / "study.toml").read_text() + inline_book + settings)
    run = run_cli("run", "study.toml", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    orders = run_cli("hedge", "results/study", "--server", service.worker, cwd=tmp_path)
    assert "Date 0 (2024-06-03)" in orders.stdout, orders.stderr


def test_verify_detects_a_changed_file_and_a_changed_study(client, desk):
    run_directory = desk / "results/study"
    manifest = json.loads((run_directory / "manifest.json").read_text())
    manifest["study"]["hedges"][0]["trading_cost"] *= 1.5
    (run_directory / "manifest.json").write_text(json.dumps(manifest))
    assert [check.name for check in client.verify(run_directory) if not check.passed] == [
        "figures",
        "each path's profit",
        "the ledger's wealth",
    ]
    (run_directory / "result.json").write_text((run_directory / "result.json").read_text().replace("1", "2"))
    assert [check.name for check in client.verify(run_directory) if not check.passed] == ["result.json"]
    assert client.models() == []


def test_the_ledger_and_the_onnx_file_reproduce_the_reported_paths(client, desk):
    run_directory = desk / "results/study"
    ledger = pl.read_parquet(run_directory / "ledger.parquet")
    model = client.restore(run_directory / "policy.safetensors")
    np.testing.assert_allclose(
        ledger.filter(date=32)["wealth"], np.load(run_directory / "paths.npz")["policy/pnl"][:1000], atol=0.01
    )
    model.export_onnx(desk / "policy.onnx")
    session, features = (
        onnxruntime.InferenceSession(desk / "policy.onnx"),
        client.sample(desk / "study.toml", 1000, precision="f32"),
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["features"]) == features.feature_names
    previous_holdings = ledger.filter(date=4)["holding ACME"].to_numpy().astype("f4")[:, None]
    [holdings] = session.run(
        None,
        {"step": np.array(5), "features": features.arrays["features"][:, 5], "previous_holdings": previous_holdings},
    )
    assert (holdings[:, 0] == ledger.filter(date=5)["holding ACME"].to_numpy()).mean() > 0.99


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "positions.csv",
            "2024-06-21",
            "2024-05-21",
            r"positions.csv, row 3, expiry: is 2024-05-21, which is not after",
        ),
        ("positions.csv", "ACME,Stock", "ACME US,Stock", r"positions.csv, row 4: holds 'ACME US'"),
        ("study.toml", "lot_size = 1 ", "holding = 5 ", "positions.csv, row 4: is a holding, but so is"),
        ("study.toml", "[[hedges]]", "[[market.underlyings]]\nname = 7203\n[[hedges]]", "name: must be text"),
        ("prices.csv", "Date,ACME", "Date,OTHER", "ACME"),
        ("prices.csv", "2024-06-03,101.40", "2024-06-03,50.70", "prices.csv, ACME, prices: moves from .* splits"),
        ("study.toml", 'XNYS"\n', 'XNYSE"\n', "calendar: must be weekdays or an exchange's code, such as XNYS"),
    ],
)
def test_errors_name_their_location_in_the_file(client, desk, file, old, new, message):
    (desk / file).write_text((desk / file).read_text().replace(old, new, 1))
    with pytest.raises(hedgerow.InvalidInputError, match=message):
        client.run(desk / "study.toml")


def test_live_features_and_orders_match_training_for_a_seasoned_trade(http, client):
    book = [SHORT_CALL | {"kind": "asian"}, SHORT_CALL | {"kind": "barrier", "barrier": 104, "knock": "up_and_out"}]
    study = make_scenario(HESTON | {"volatility_of_variance": 0.5}, book=book, rate=0.03) | {
        "objective": {"kind": "squared_loss"}
    }
    model = client.run(make_small_study(study | {"premium": 1.5}, 100, updates=50), model_id="m").model
    sample, ledger = client.sample(study, 5), model.ledger(5).fields
    for path, date in enumerate((0, 2, 5, 7, 9)):
        spots, features = sample.arrays["marks"][path, :, 0], sample.arrays["features"][path, date]
        state = {"spot": spots[date], "fixings": spots[:date].tolist(), "volatility": features[1]}
        account = {"holdings": {"stock": ledger["holdings"][path, date - 1, 0]}, "wealth": ledger["wealth"][path, date]}
        reply = model.hedge(date=date, **state, **account).fields
        assert [reply["features"][name] for name in sample.feature_names] == pytest.approx(features.tolist(), abs=1e-9)
        assert reply["orders"][0]["target"] == pytest.approx(ledger["holdings"][path, date, 0], abs=1e-4)
    for missing in ("fixings", "volatility", "wealth", "holdings"):
        with pytest.raises(hedgerow.InvalidInputError, match=missing):
            model.hedge(date=9, **state | account | {missing: None})

    call = {"right": "call", "strike": 100, "years": 20 / 252}
    stressed = make_scenario(HESTON | {"volatility_of_variance": 0.5, "variance": 0.09}, dates=20, rate=0.03)
    today = {"spot": 100, "quote": call | {"price": -client.price(stressed)["book"]["numbers"]["value"]}}
    reply = http.request_ok("POST", f"{MODELS_ROUTE}/m/hedge", {"date": 0, "underlyings": [today]})
    assert reply["features"]["stock volatility"] == pytest.approx(0.3, abs=1e-3)
    assert (reply["version"], reply["outside_training"]) == (50, True)


def test_training_across_a_range_reduces_risk_under_misspecification(client):
    study = make_scenario(GBM, dates=20, observe=["spot", "greeks"]) | {"objective": {"kind": "cvar", "alpha": 0.9}}
    study["book"] = [SHORT_CALL | {"strike": 107}]
    risks = []
    for ranges in (None, [{"parameter": "volatility", "low": 0.2, "high": 0.5}]):
        small_study = make_small_study(study, 20_000, ranges=ranges)
        small_study["assessment"]["stress"] = {"volatility_multiple": 2}
        cases = client.run(small_study).fields["variations"]
        risks.append([case["strategies"][0]["risk"]["value"] for case in cases])
    (baseline, doubled, halved, jumps), (robust_baseline, robust_doubled, *_) = risks
    assert halved < baseline < min(jumps, doubled)
    assert baseline < robust_baseline
    assert robust_doubled < 0.9 * doubled


def test_calibrate_recovers_heston_parameters_and_reports_the_fit(service, client, tmp_path):
    true_model, rows = HESTON | {"volatility_of_variance": 0.6, "mean_reversion": 2}, ["expiry,strike,type,price,spot"]
    calls = [SHORT_CALL | {"strike": strike, "expiry": expiry} for expiry in (1, 3, 12) for strike in (90, 100, 110)]
    prices = client.price(make_scenario(true_model, book=calls, dates=12, dates_per_year=12))["positions"]
    rows += [
        f"{call['expiry'] / 12},{call['strike']},call,{-valuation['numbers']['value']},100"
        for call, valuation in zip(calls, prices, strict=True)
    ]
    (tmp_path / "quotes.csv").write_text("\n".join(rows))
    run = run_cli("calibrate", "--quotes", "quotes.csv", "--server", service.worker, cwd=tmp_path)
    assert "misses the 9 quotes by 0.000" in run.stdout, run.stderr
    [fitted] = hedgerow.load_study(tmp_path / "results/calibration/market.toml")["market"]["underlyings"]
    assert fitted.pop("kind") == true_model.pop("kind")
    assert {name: fitted[name] for name in true_model} == pytest.approx(true_model, rel=0.01)
    assert "<img" in (tmp_path / "results/calibration/report.html").read_text()


@pytest.mark.parametrize("drift", [None, 0.8])
def test_a_file_of_scenarios_is_run_verified_and_flagged_if_it_has_a_drift(client, tmp_path, drift, recwarn):
    np.savez(tmp_path / "paths.npz", **client.sample(make_scenario(GBM | {"drift": drift}), 5000).arrays)
    study = {"files": {"scenarios": tmp_path / "paths.npz"}, "objective": {"kind": "entropic", "risk_aversion": 1}}
    result = client.run(study | {"training": {"updates": 100}, "config": {"trading_costs": [0.001]}})
    assert any("speculate" in text for text in result.comparison.fields["warnings"]) == bool(drift)
    assert any("speculate" in str(warning.message) for warning in recwarn) == bool(drift)
    result.write(tmp_path / "out")
    moved = shutil.move(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    assert all(check.passed for check in client.verify(moved / "out", retrain=bool(drift)))


def test_init_without_files_writes_a_study_that_prices_and_never_overwrites(client, tmp_path):
    assert run_cli("init", cwd=tmp_path).returncode == 0
    assert -350 < client.price(tmp_path / "study.toml")["book"]["numbers"]["value"] < -250
    assert "already exists" in run_cli("init", cwd=tmp_path).stderr
