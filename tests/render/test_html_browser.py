import math
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright
from sample_reports import faulty, filled_with, history

from stepdoctor.findings import Report, Sample
from stepdoctor.render.html import render_html

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_context(offline=True).new_page()
        browser.close()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a report's page, which must load nothing else and log no complaint."""
    path = tmp_path / "the report.html"
    events = []
    listeners = {
        "request": lambda request: events.append(request.url),
        "console": lambda message: events.append(message.text),
    }

    def visit(report, width=1000, scheme="light"):
        path.write_text(render_html(report), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 600})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert events == [path.as_uri()]


def luminance(color):
    channels = [int(channel) / 255 for channel in re.findall(r"\d+", color)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_every_part_is_shown(visit):
    page = visit(faulty())
    assert page.locator("#finding-1 .cause mark").inner_text() == "features.detach()"
    titles = page.locator("figcaption strong").all_inner_texts()
    assert titles == ["Loss", "Gradient norm", "Learning rate"]
    assert "head.0" in page.locator(".stop + tr").inner_text()
    assert re.search(r"train\.py:18.*96\.0 MiB", page.inner_text("#memory"), re.DOTALL)
    assert "virtual t4" in page.inner_text("#environment")


def test_a_marker_stands_at_its_step_and_leads_to_its_finding(visit):
    page = visit(faulty())
    edges = "element => { const box = element.getBoundingClientRect(); return [box.x, box.width] }"
    left, width = page.locator("polyline").first.evaluate(edges)
    marker, _ = page.locator(".marker.warning").first.evaluate(edges)
    assert marker == pytest.approx(left + width * 40 / 59, abs=2)
    page.locator(".flag.warning").first.click()
    assert "lr-spike" in page.locator("article:target").inner_text()


def test_markup_in_any_text_stays_text(visit):
    text = "</title></style></svg>\"'><img src=x><script>document.title=1</script>`<i>`{{7*7}}"
    page = visit(filled_with(text))
    assert page.locator("img, script, i").count() == 0
    assert page.inner_text(".cause pre") == text
    assert page.inner_text("dd") == text


@pytest.mark.parametrize(
    "report",
    [
        faulty(),
        Report(),
        filled_with("no_spaces_" * 40),
        faulty(history=[Sample(0, 1e-30, math.nan), Sample(1, -1e38), Sample(59, math.inf)]),
        faulty(steps=5000, history=history(5000)),
    ],
    ids=["faulty", "empty", "long words", "not finite", "long run"],
)
def test_nothing_overflows_a_phone(visit, report):
    page = visit(report, width=320)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(visit, scheme):
    page = visit(faulty(), scheme=scheme)
    pairs = page.evaluate("""() => {
        const behind = element => {
            const color = getComputedStyle(element).backgroundColor
            return color == "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : color
        }
        return [...document.querySelectorAll("body, body *:not(svg *, .bar *), text")].map(
            e => [getComputedStyle(e)[e.closest("text") ? "fill" : "color"], behind(e)])
    }""")
    assert (luminance(pairs[0][1]) < 0.5) == (scheme == "dark")
    for pair in set(map(tuple, pairs)):
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair  # WCAG's level AA


def test_idle_layers_look_calm_in_a_healthy_run(visit):
    page = visit(faulty(findings=[]))
    color = "element => getComputedStyle(element).color"
    assert page.locator(".stop td").evaluate(color) == page.locator("th").first.evaluate(color)
