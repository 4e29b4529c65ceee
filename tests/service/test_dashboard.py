"""The dashboard in a real browser."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import hedgerow
from support import GBM, attach_batch, make_random_problem, make_scenario, open_browser_page

NAME = '<img src=x onerror="document.title=1"> & <b>co</b>'
STUDY = make_scenario(GBM) | {"name": NAME, "objective": {"kind": "squared_loss"}, "assessment": {"paths": 100}}

expect.set_options(timeout=60_000)


def test_the_dashboard_shows_models_curves_and_reports_and_cancels_jobs(service, client):
    client.run(STUDY | {"training": {"updates": 5}}, model_id="done").model.name_version(NAME)
    config, arrays = make_random_problem(0)
    job = attach_batch(client.create_model(config, model_id="busy"), arrays).start_training("train", updates=10_000_000)
    requested_urls, errors = [], []
    with open_browser_page() as page, ThreadPoolExecutor(1) as pool:
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(service.url)
        row = page.get_by_role("row").filter(has_text="done")
        expect(row.get_by_role("cell")).to_have_text([NAME, "auto", "5", f"{NAME} (5)", "", "Report"])

        training = page.locator("article", has_text="Train · busy")
        expect(curve := training.locator("polyline")).to_be_visible()
        expect(curve).not_to_have_attribute("points", curve.get_attribute("points"))
        training.get_by_role("button", name="Cancel").click()
        expect(training).to_have_count(0)
        assert job.status()["state"] == "cancelled"
        expect(page.get_by_role("row").filter(has_text="busy")).to_contain_text(f"{job.status()['version']:,}")

        future = pool.submit(client.run, STUDY | {"training": {"updates": 10_000_000}})
        page.locator("article", has_text=f"RunStudy · {NAME}").get_by_role("button", name="Cancel").click()
        with pytest.raises(hedgerow.HedgerowError, match="cancelled"):
            future.result(60)

        row.get_by_role("button", name="Report").click()
        report = page.frame_locator("iframe")
        expect(report.get_by_role("heading", level=1)).to_have_text(NAME)
        expect(report.locator("img").first).not_to_have_js_property("naturalWidth", 0)
        assert (page.title(), page.locator("img").count(), errors) == ("Hedgerow", 0, [])
    assert all(url.startswith((service.url, "data:")) for url in requested_urls)
