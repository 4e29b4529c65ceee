import json

import numpy as np
import pytest

import hedgerow
from hedgerow.studies import list_built_in_studies
from study_support import run_cli
from support import make_random_problem, open_browser_page


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Run the command of `make demo` with a private worker. Return the process and its results directory."""
    directory = tmp_path_factory.mktemp("demo")
    run = run_cli("run", "heston-call", cwd=directory)
    assert run.returncode == 0, run.stderr
    return run, directory / "results/heston-call"


@pytest.fixture
def page():
    with open_browser_page(offline=True) as offline_page:
        yield offline_page


def test_the_demo_beats_the_model_hedge_and_its_files_agree(demo, client):
    run, run_directory = demo
    result = json.loads((run_directory / "result.json").read_text())
    strategies = {strategy["name"]: strategy for strategy in result["comparison"]["strategies"]}
    assert (result["comparison"]["paths"], result["comparison"]["premium"]) == (500_000, 0)
    assert strategies["model hedge"]["cvar"]["high"] < 0
    assert f"{strategies['policy']['cvar']['value']:.4f}" in run.stdout
    assert "training" in run.stderr

    pnl = np.load(run_directory / "paths.npz")["policy/pnl"]
    assert -np.sort(pnl)[:250_000].mean() == pytest.approx(strategies["policy"]["cvar"]["value"], rel=1e-12)
    model = client.restore(run_directory / "policy.safetensors")
    model.simulate("test", "test", dataset_id="study", first_path=0, paths=1000)
    np.testing.assert_allclose(model.evaluate("test").pnl, pnl[:1000], atol=1e-5)


def test_the_report_opens_offline_with_its_values_and_plots(demo, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((demo[1] / "report.html").as_uri())
    assert "lower than" in page.inner_text("#verdict")
    assert page.inner_text("#risk-neutral") == "1.6918"
    assert page.inner_text("#price") in demo[0].stdout
    assert page.locator("#strategies tr").count() == 5
    assert page.locator("#differences td").count() == 18
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert all(url.startswith(("file:", "data:")) for url in requests)


def test_strategy_names_are_escaped_in_the_report(client, page, tmp_path):
    config, arrays = make_random_problem(0)
    names = ["<img src=x onerror=alert(1)>", r"_$\oops{$ & {{ 7 * 7 }}"]
    comparison = (
        client.create_model(config).assess(**arrays, holdings=dict.fromkeys(names, np.ones((37, 4, 2)))).comparison
    )
    comparison.write_report(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#strategies tr > th:first-child").all_inner_texts()[-2:] == names
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2


def test_a_study_saved_on_windows_prices_the_same(service, tmp_path):
    text = run_cli("studies", "bates-book").stdout
    (file := tmp_path / "my book é.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    actual, expected = (run_cli("price", study, "--server", service.worker).stdout for study in (file, "bates-book"))
    assert actual == expected
    assert "-6,027.5" in actual
    assert [line.split()[0] for line in run_cli("studies").stdout.splitlines()] == list(list_built_in_studies())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("strike", "strke", "book[0].strke: unknown field; did you mean 'strike'?"),
        ("alpha = 0.5", "alpha = nan", "objective.alpha: must be a finite number"),
        ("alpha = 0.5", "alpha = 0,5", "is not valid TOML"),
        (
            "[assessment]\npaths = 500_000",
            '[training]\nengine = "atuo"',
            "training.engine: 'atuo' is unknown; did you mean 'auto'?",
        ),
        ('[objective]\nkind = "cvar"\nalpha = 0.5', "", "objective: is required"),
    ],
)
def test_an_invalid_study_prints_one_error_line_that_names_the_field(service, client, tmp_path, old, new, message):
    (file := tmp_path / "study.toml").write_text(list_built_in_studies()["heston-call"].read_text().replace(old, new))
    run = run_cli("run", file, "--server", service.worker, cwd=tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [file]
    assert client.models() == []


def test_a_misspelt_name_or_an_unusable_directory_is_rejected_before_any_work(tmp_path):
    assert "did you mean 'heston-call'?" in run_cli("run", "heston_call").stderr
    (tmp_path / "file").touch()
    assert "--out: cannot write" in run_cli("run", "heston-call", "--out", tmp_path / "file" / "out").stderr
    with pytest.raises(hedgerow.InvalidInputError, match="neither a file nor a built-in"):
        hedgerow.load_study(tmp_path)
