"""The page in a real browser."""

import os
import shutil

import numpy as np
import pytest

import arraycheck as ac

from support.command import DATA, arraycheck

pytestmark = pytest.mark.needs("browser")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "put chromium on the PATH, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Open a command's page, and see that it asks for nothing and complains of nothing."""
    page, file, events = browser.new_page(offline=True), tmp_path / "page.html", []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: events.append(what))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request))

    def open_page(*arguments):
        assert arraycheck(*arguments, "--html", file).status != 2
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert events == []


def column(page, number):
    return page.locator(f"#rows td:nth-child({number})").all_inner_texts()


def test_a_comparison(show):
    page = show("compare", DATA / "paddle-fp32", DATA / "paddle-fp16")
    assert page.inner_text("h1") == "The runs part at record 3 of 12: non-finite"
    assert "float16 overflow" in page.inner_text("#readout")
    assert page.is_hidden("#over-steps")
    assert len(column(page, 1)) == 12
    page.check("#only-findings")
    assert column(page, 1) == ["3", "4", "5", "12"]
    page.fill("#filter", "SCALE underflow")
    assert column(page, 1) == ["12"]
    page.fill("#filter", "no such thing")
    assert page.inner_text("#count") == "0 of 12"


def test_ranges_are_drawn_against_the_limits_and_over_steps(show, tmp_path):
    with ac.options(level="all", output_dir=tmp_path / "run"):
        for step in range(5):
            ac.step(to=step)
            ac.check(
                {"steady": np.full(2, 448.0), "growing": np.full(2, 65504.0 * 4.0 ** (step - 4))}
            )
    page = show("report", tmp_path / "run")

    def tops(selector):
        moves = page.get_attribute(selector, "d").split("M")[1:]
        return [float(move.split()[1].replace("H", "V").partition("V")[0]) for move in moves]

    limits = [tops(f"#order .limit.{name} >> nth=1")[0] for name in ("float8_e4m3fn", "float16")]
    assert tops("#order .range") == pytest.approx(limits, abs=0.5)
    growing = tops("#steps .range")
    assert np.diff(growing) == pytest.approx([growing[1] - growing[0]] * 4, abs=0.2)
    assert (
        growing[0]
        > growing[-1]
        == pytest.approx(tops("#steps .limit.float16 >> nth=1")[0], abs=0.5)
    )
    page.click("#rows td >> text=steady")
    assert len(set(tops("#steps .range"))) == 1
    page.click("#order", position={"x": 900, "y": 150})
    assert page.inner_text("#chosen").startswith("growing")


def test_names_stay_text(show, tmp_path):
    names = ["<img src=x onerror=alert(1)>", "</script><script>alert(2)</script>", "<!--", "&amp;"]
    with ac.options(level="all", output_dir=tmp_path / "<img src=y>"):
        for name in names:
            ac.check([np.nan], name, op=name)
    page = show("report", tmp_path / "<img src=y>")
    assert column(page, 4) == column(page, 5) == names
    assert names[0] in page.inner_text("#verdict")
    assert page.locator("img").count() == 0


def test_checkpoints(show, tmp_path):
    np.savez(tmp_path / "a.npz", w=[1.0, 2.0], old=[0.0], none=[])
    np.savez(tmp_path / "b.npz", w=[1.0, 3.0], none=[])
    page = show("compare", tmp_path / "a.npz", tmp_path / "b.npz")
    assert column(page, 2) == ["drift", "only in a", ""]
