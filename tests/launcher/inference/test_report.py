"""The report, as a browser shows it."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import stats, toy

HOSTILE = "<img src=x onerror=alert(1)>&amp;<b>%{y}"


@pytest.fixture
def page():
    """A page that must make no request, log nothing and open no dialog."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium to open the page in")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, events = browser.new_page(viewport={"width": 1400, "height": 900}), []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda sent: sent.url.endswith("report.html") or events.append(sent))
        yield page
        browser.close()
        assert events == []


@pytest.mark.slow
def test_the_report_sorts_hovers_zooms_and_hides_a_run(cli, stop_after, trained, page):
    cli(*toy("Linear", "model.learning_rate=0.02", dir="runs/9"))
    cli(*toy("Linear", "model.learning_rate=0.1", dir="runs/10"))
    stop_after(5)
    for status in (143, 0):
        cli(*toy("Linear", "model.learning_rate=1e-5", dir=f"runs/{HOSTILE}"), status=status)
    shutil.copytree(trained("resnet"), "runs/resnet")
    rows = [row | {"validation_f1/</script><b>": 0.5} for row in stats("runs/resnet")]
    Path("runs/resnet/stats.json").write_text(json.dumps(rows))
    cli("report", "runs")
    page.goto(Path("report.html").absolute().as_uri())

    linear, resnet = page.locator("section").all()
    names = linear.locator(".runs td:first-child")
    by_score = sorted(
        ["9", "10", HOSTILE], key=lambda x: min(stats(f"runs/{x}", "validation_loss"))
    )
    expect(names).to_have_text([f"runs/{name}" for name in by_score])
    for order in ([HOSTILE, "9", "10"], ["10", "9", HOSTILE]):
        linear.get_by_role("button", name="model.learning_rate").click()
        expect(names).to_have_text([f"runs/{name}" for name in order])

    chart = linear.locator(".chart").first
    expect(linear.locator("figcaption").first).to_have_text("validation_loss")
    expect(chart.locator(".scatterlayer .trace")).to_have_count(3)
    expect(chart.locator(".shapelayer path")).to_have_count(1)  # the restart
    point = chart.locator(".trace").nth(by_score.index(HOSTILE)).locator(".point").last
    point.hover(force=True)
    value = stats(f"runs/{HOSTILE}", "validation_loss")[-1]
    expect(chart.locator(".hovertext")).to_have_text(f"runs/{HOSTILE}step 8: {value:.5g}")

    box, ticks = chart.bounding_box(), chart.locator(".xtick").all_text_contents()
    page.mouse.move(box["x"] + 300, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 250, steps=5)
    page.mouse.up()
    expect(chart.locator(".xtick")).not_to_have_text(ticks)
    linear.get_by_label("runs/10").uncheck()
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2)
    swept = linear.locator('[data-kind="swept"]')
    swept.scroll_into_view_if_needed()
    expect(swept.locator(".point")).to_have_count(2)

    expect(resnet.locator("figcaption").first).to_have_text("validation_top1_error")
    expect(resnet.locator(".classes td:first-child").last).to_have_text("</script><b>")
    expect(resnet.locator(".pictures figcaption").first).to_contain_text("mistakes")
    assert page.locator("b").count() == 0
    page.set_viewport_size({"width": 400, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_many_classes_are_one_table(cli, trained):
    shutil.copytree(trained("resnet"), "run")
    figures = {f"validation_f1/class {number}": 0.5 for number in range(300)}
    Path("run/stats.json").write_text(json.dumps([row | figures for row in stats("run")]))
    cli("report", "run")
    page = Path("report.html").read_text()
    assert page.count("<tr><td>class ") == 300
    assert page.count('<div class="chart"') < 20
