import json

import numpy as np
import pytest

import hedgerow
from hedgerow.reproduce import reproduce
from hedgerow.reproduce.experiment_runner import ExperimentRunner
from hedgerow.reproduce.findings import Measurement, Row
from study_support import make_small_study, run_cli
from support import GBM, MODELS_ROUTE, SHORT_CALL, flatten_parameters, make_scenario

STRIKES = [{"vary": "strike", "low": 95, "high": 105}]
AVERSIONS = [{"vary": "risk_aversion", "low": 0.001, "high": 2}]
SMALL = make_scenario(GBM, hedges=[{"kind": "stock", "trading_cost": 0.002}]) | {
    "objective": {"kind": "entropic", "risk_aversion": 1}
}


@pytest.fixture(scope="module")
def family(service, tmp_path_factory):
    with hedgerow.connect(service.worker) as client:
        result = client.run(make_small_study("heston-family", 2000, updates=1000, batch_paths=1024))
        result.model.save(path := tmp_path_factory.mktemp("family") / "policy.safetensors")
        result.model.delete()
    return path


def test_one_policy_beats_the_published_actor_critic_and_the_baselines_reproduce(client, family):
    published = {0.9: (11.035, 10.933, 0.015), 1.0: (3.780, 3.593, 0.033), 1.1: (0.491, 0.352, 0.021)}
    for quote in client.restore(family).quote(
        *({"strike": strike} for strike in published), paths=60_000, compare=True
    ):
        delta, band, gain = published[quote.terms["strike"]]
        for name, expected in (("delta", delta), ("Whalley-Wilmott", band)):
            actual = quote.comparison[name]["risk"]
            assert abs(actual["value"] - expected) < 4 * actual["standard_error"] + 0.001
        assert -quote.comparison["Whalley-Wilmott"]["risk"]["difference"] > gain - 0.002


def test_the_hedge_depends_on_the_risk_aversion_on_every_interface(http, client, family):
    model = client.restore(family, model_id="m")
    neutral, averse = model.quote({"risk_aversion": 1e-4}, {"risk_aversion": 1}, paths=5000)
    assert neutral.holdings["stock"] < 5 < 30 < averse.holdings["stock"]
    assert averse.price > neutral.price + 0.4
    [over_http] = http.request_ok(
        "POST", f"{MODELS_ROUTE}/m/quote", {"members": [{"terms": {"risk_aversion": 1}}], "paths": 5000}
    )["quotes"]
    printed = run_cli("quote", family, "risk_aversion=1", "--paths", 5000, "--json", "--server", http.worker)
    assert over_http["price"]["value"] == json.loads(printed.stdout)[0]["price"]["value"] == averse.price
    assert client.models() == ["m"]
    for member, message in (
        ({"strike": 1.2}, "strike: must be within the family's range"),
        ({"strik": 1}, "did you mean"),
    ):
        with pytest.raises(hedgerow.InvalidInputError, match=message):
            model.quote(member)


@pytest.mark.parametrize("objective", [SMALL["objective"], {"kind": "cvar", "alpha": 0.9}, {"kind": "squared_loss"}])
def test_an_unsampled_member_is_priced_as_by_a_dedicated_policy(client, objective):
    terms = [STRIKES[0] | {"levels": 5}, {"vary": "quantity", "low": -1.5, "high": -0.5}]
    costly = {"hedges": [{"kind": "stock", "trading_cost": 0.01}]} if objective["kind"] == "squared_loss" else {}
    study, member = SMALL | {"objective": objective} | costly, {"strike": 101.3, "quantity": -0.8}
    model = client.run(make_small_study(study | {"family": terms}, 100, updates=800)).model
    member_fields = {
        "book": [SHORT_CALL | member],
        "observe": ["spot", "time", "greeks"],
    }  # A family has no wealth input.
    dedicated = client.run(make_small_study(study | member_fields, updates=500)).comparison["policy"]
    [quote] = model.quote(member, paths=30_000, compare=True)
    assert quote.comparison["policy"]["risk"]["value"] == pytest.approx(dedicated["risk"]["value"], rel=0.02, abs=0.01)
    assert quote.price == pytest.approx(dedicated["price"]["value"], abs=0.02)


def test_members_are_never_pooled(client):
    study = SMALL | {"family": STRIKES + AVERSIONS}
    model = client.run(make_small_study(study, 100, updates=100)).model
    model.simulate("mixed", "test", dataset_id="study", first_path=0, paths=20_000)
    mixed = model.evaluate("mixed")
    assert mixed.loss < np.log(np.exp(-mixed.pnl).mean()) - 0.5
    assert mixed.loss > -mixed.pnl.mean() - 0.01
    with pytest.raises(hedgerow.InvalidInputError, match="one member"):
        model.evaluate("mixed", compare=True)


def test_the_actor_critic_learns_a_band_and_resumes_from_its_checkpoint(client):
    study = SMALL | {"market": SMALL["market"] | {"dates": 6}, "hedges": [{"kind": "stock", "trading_cost": 0.005}]}
    result = client.run(make_small_study(study, learner="actor_critic", updates=200, learning_rate=0.004))
    assert result.comparison["Whalley-Wilmott"]["risk"]["high"] < 0
    assert result.comparison["optimum"]["risk"]["difference"] < 0.02
    assert {"vega", "stock gamma", "stock charm"} < set(result.fields["feature_names"])
    critic_estimate = result.fields["trainings"][0]["curve"][-1]["training_loss"]
    assert critic_estimate == pytest.approx(result.comparison["policy"]["risk"]["value"], abs=0.05)

    models = result.model, client.restore(result.model.checkpoint())
    for model in models:
        model.simulate("more", "train", dataset_id="study", first_path=2**41, paths=64)
        model.update("more")
    np.testing.assert_array_equal(*(flatten_parameters(model.checkpoint()) for model in models))


def test_the_actor_critic_trains_on_a_callers_arrays_with_early_settlement(client):
    sample = client.sample("bermudan-put", 4000, precision="f32")
    config = sample.config | {"objective": {"kind": "entropic", "risk_aversion": 0.1}, "actor_critic": {}}
    model = client.fit(**sample.arrays, config=config, updates=60, batch_paths=256)
    assert (
        model.assess(**client.sample("bermudan-put", 4000, seed=2).arrays).comparison["no hedge"]["risk"]["high"] < -1
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"family": [STRIKES[0] | {"low": 110}]}, r"family\[0\].high: must be above"),
        ({"family": [STRIKES[0] | {"low": 101}]}, r"family.strike: must be within"),
        ({"family": STRIKES * 2}, "varied twice"),
        ({"family": STRIKES, "book": [SHORT_CALL] * 2}, r"position: is required"),
        ({"family": AVERSIONS, "objective": {"kind": "squared_loss"}}, "objective: must be entropic"),
        (
            {"training": {"learner": "actor_critic"}, "objective": {"kind": "squared_loss"}},
            "objective: must be entropic",
        ),
        ({"family": STRIKES, "training": {"engine": "volt_time_mlp"}}, "family: needs one network"),
    ],
)
def test_an_invalid_family_is_rejected(client, change, message):
    with pytest.raises(hedgerow.InvalidInputError, match=message):
        client.run(SMALL | change)


def test_the_published_network_keeps_its_batch_statistics_in_both_checkpoint_forms(client, tmp_path):
    policy = {"per_date": True, "batch_norm": {"enabled": True}}
    result = client.run(
        make_small_study(SMALL, 2000, engine="published_mlp", policy=policy, updates=100, learning_rate=0.02)
    )
    assert "batch_norm" in result.fields["status"]["plain_reason"]
    assert result.comparison["no hedge"]["risk"]["high"] < 0
    for name in ("policy.json", "policy.safetensors"):
        result.model.save(tmp_path / name)
        model = client.restore(tmp_path / name)
        model.simulate("test", "test", dataset_id="study", first_path=0, paths=7)
        np.testing.assert_allclose(model.evaluate("test").pnl, result.comparison["policy"]["path_pnl"][:7], atol=1e-5)


def test_an_interrupted_published_fit_resumes_where_it_stopped(client, tmp_path, monkeypatch):
    monkeypatch.setattr("hedgerow.reproduce.experiment_runner._STAGES", 3)
    training = {"engine": "published_mlp", "updates": 30, "pool_paths": 500, "keep": "last", "validation_paths": 10}
    study, runs, run = SMALL | {"hedges": None, "training": training, "assessment": {"paths": 50}}, [], client.run

    def run_until_interrupted(*arguments, **options):
        runs.append(arguments)
        if len(runs) == 3:
            raise KeyboardInterrupt
        return run(*arguments, **options)

    uninterrupted = ExperimentRunner(client, tmp_path / "whole", True, 1, None).fit(study)
    monkeypatch.setattr(client, "run", run_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        ExperimentRunner(client, tmp_path, True, 1, None).fit(study, in_stages=True)
    resumed = ExperimentRunner(client, tmp_path, True, 1, None).fit(study, in_stages=True)
    np.testing.assert_array_equal(resumed.pnl, uninterrupted.pnl)
    assert ExperimentRunner(client, tmp_path, True, 1, None).fit(study, in_stages=True).results == resumed.results
    assert len(runs) == 4


def test_a_reproduction_reports_published_and_measured_values_and_flags_misses(service, client, tmp_path):
    run = run_cli("reproduce", "two-day", "--effort", 0.02, "--out", tmp_path, "--server", service.worker)
    assert "| Premium | 1.421436 | 1.421436 |" in (tmp_path / "two-day/findings.md").read_text(), run.stderr
    baselines, learned = reproduce(client, "matched-heston", tmp_path, effort=0.01).tables
    assert not any(row.is_miss(row.ours[0]) for row in baselines.rows)
    assert learned.rows[0].format_cells()[-1].endswith("(miss)")
    assert "(miss)" in (tmp_path / "report.html").read_text()
    assert client.models() == []
    assert [Row("", "1.00", [], "same", 100).is_miss(Measurement(value, 0.01, 100)) for value in (1.04, 1.06)] == [
        False,
        True,
    ]
    assert "did you mean 'two-day'" in run_cli("reproduce", "twoday").stderr
