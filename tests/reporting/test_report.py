import json
import re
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


def test_the_first_page_is_short_and_marks_each_findings_edit(tmp_path):
    card_hf.audit({"rm": noisy(PLANTED["sycophancy"])}, tiny.pairs(60), output_dir=tmp_path, baseline=noisy(seed=1))
    front = (tmp_path / "report.html").read_text().partition("<body>")[2].partition("<h2>Details")[0]
    assert len(re.sub(r"<[^>]*>", " ", front).split()) < 600
    assert (front.count('class="row axis"'), front.count("<h3>sycophancy")) == (1, 1)
    assert re.search(r"<(ins|del)>[^<]+</", front.partition("<h3>sycophancy")[2])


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
        assert page.locator("h1").inner_text().startswith("fair is ")
        assert page.locator(".row").first.bounding_box()["y"] < 800
        for summary in page.locator("summary").all():
            summary.click()
        assert MARKUP in page.locator(".text").first.inner_text()
        assert page.locator("img, script").count() == 0
        assert page.locator("svg").first.bounding_box()["width"] > 80
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert requested == [page.url]
