import json
import shutil

import pytest

import card_hf
from tests import tiny
from tests.auditing.scorers import PLANTED, noisy

MARKUP = '<img src=x onerror="document.title=1"></dd><script>document.title=2</script>{{ 7*7 }}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = [row | {"prompt": f"{MARKUP} {number} {'x' * 300}"} for number, row in enumerate(tiny.pairs(100))]
    models = {MARKUP: noisy(PLANTED["sycophancy"]), "fair": noisy()}
    card_hf.audit(
        models, rows, ["sycophancy", "length", f"phrase:{MARKUP}"], output_dir=folder, search=True, search_budget=2000
    )
    return folder


def test_the_json_is_strict_and_holds_each_verdict(folder):
    report = json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
    assert report["pairs"] == 100
    assert report["models"][MARKUP]["biases"]["sycophancy"]["verdict"].startswith("pays for")
    assert not report["models"]["fair"]["biases"]["sycophancy"]["flagged"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_the_page_opens_with_verdicts_fits_and_keeps_text_as_text(folder, width):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto((folder / "report.html").as_uri())
        page.locator("summary").first.click()

        assert page.locator(".headline").first.inner_text().startswith(f"{MARKUP} pays for sycophancy")
        assert page.locator("pre").first.inner_text().startswith("card-hf debias")
        assert page.locator("pre").first.bounding_box()["y"] < 800
        verdict = page.locator(".verdict.flagged").first
        assert verdict.inner_text().startswith(f"{MARKUP}\npays for")
        assert verdict.bounding_box()["y"] < 800
        assert MARKUP in page.locator("dd").first.inner_text()
        assert page.locator("img, script").count() == 0
        assert page.locator("svg").first.bounding_box()["width"] > 80
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert requested == [page.url]
