"""The page in a real browser."""

import math
import os
import re
import shutil

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.cli.page import render

from support.command import DATA, alert, arraycheck, line, write_log
from support.runs import diverging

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

    def open_page(*arguments, status=(0, 1)):
        assert arraycheck(*arguments, "--html", file).status in status
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert events == []


def column(page, heading):
    return page.locator(f'#rows td[data-column="{heading}"]').all_inner_texts()


def bars(page, selector):
    """Return where each part of a path starts."""
    moves = page.get_attribute(selector, "d").split("M")[1:]
    return [tuple(map(float, re.split("[ HVl]", move)[:2])) for move in moves]


def tops(page, selector):
    return [y for _, y in bars(page, selector)]


def drawn_levels(page, chart):
    """Read the base-10 logarithm of each bar's top off the chart's axis."""
    ticks = page.locator(f"{chart} .level").all()
    (y0, v0), (y1, v1) = (
        (float(tick.get_attribute("data-y")), math.log10(float(tick.text_content())))
        for tick in (ticks[0], ticks[-1])
    )
    return [v0 + (y - y0) * (v1 - v0) / (y1 - y0) for y in tops(page, f"{chart} .range")]


def under_the_pointer(page, chart, x):
    page.hover(chart, position={"x": x, "y": 60})
    return page.inner_text("#step-readout")


def test_a_comparison(show):
    page = show("compare", DATA / "paddle-fp32", DATA / "paddle-fp16")
    assert page.inner_text("h1") == "The runs part at record 3 of 12: non-finite"
    assert "float16 overflow" in page.inner_text("#readout")
    assert page.is_hidden("#over-steps")
    assert len(column(page, "record")) == 12
    page.check("#only-findings")
    assert column(page, "record") == ["3", "4", "5", "12"]
    page.fill("#filter", "SCALE underflow")
    assert column(page, "record") == ["12"]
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

    names = ("float8_e4m3fn", "float16")
    limits = [tops(page, f"#order .limit.{name} >> nth=1")[0] for name in names]
    assert tops(page, "#order .range") == pytest.approx(limits, abs=0.5)
    growing = tops(page, "#steps .range")
    assert np.diff(growing) == pytest.approx([growing[1] - growing[0]] * 4, abs=0.2)
    largest = tops(page, "#steps .limit.float16")[0]
    assert growing[0] > growing[-1] == pytest.approx(largest, abs=0.5)
    page.click("#rows td >> text=steady")
    assert len(set(tops(page, "#steps .range"))) == 1
    page.click("#order", position={"x": 900, "y": 150})
    assert page.inner_text("#chosen").startswith("growing")


def test_names_stay_text(show, tmp_path):
    names = ["<img src=x onerror=alert(1)>", "</script><script>alert(2)</script>", "<!--", "&amp;"]
    with ac.options(level="all", output_dir=tmp_path / "<img src=y>"):
        for name in names:
            ac.check([np.nan], name, op=name)
    alerts = [alert(name, 0, name, name) for name in names]
    page = show("report", write_log(tmp_path / "<img src=y>", alerts, "worker_more"))
    assert column(page, "name") == column(page, "operation") == names
    assert all(f"{name} alert: {name}: {name}" in page.inner_text("#events") for name in names)
    page.fill("#filter", "alert(1)")
    assert column(page, "name") == names[:1]
    assert names[0] in page.inner_text("#verdict")
    assert page.locator("img").count() == 0


def test_checkpoints(show, tmp_path):
    np.savez(tmp_path / "a.npz", w=[1.0, 2.0], old=[0.0], none=[])
    np.savez(tmp_path / "b.npz", w=[1.0, 3.0], none=[])
    page = show("compare", tmp_path / "a.npz", tmp_path / "b.npz")
    assert column(page, "finding") == ["drift", "only in a", ""]


def test_a_slow_divergence(show, tmp_path):
    page = show("report", write_log(tmp_path, diverging(3000, 2200, 1.1)))
    assert "Growth begins near step 2200, first seen in h.1" in page.inner_text("#verdict")
    assert page.inner_text("#chosen").startswith("h.1")
    [(marked, _)] = bars(page, "#steps .onset")
    assert under_the_pointer(page, "#steps", marked).startswith("step 2200 largest 2, typical 0.5")
    assert re.match(r"steps \d+ to \d+ largest 2,", under_the_pointer(page, "#steps", 150))

    # The close-up has each step before the failure, at its true height of over 1e30.
    steps, near = range(2952, 3000), bars(page, "#close-up .range")
    peaks = [2 * 1.1 ** (step - 2200) for step in steps]
    assert drawn_levels(page, "#close-up") == pytest.approx(np.log10(peaks), abs=0.01)
    assert max(drawn_levels(page, "#order")) == pytest.approx(math.log10(1.5 * peaks[-1]), abs=0.1)
    for i in (0, 30, 46):
        step, value = re.match(
            r"step (\d+) largest ([^,]+)", under_the_pointer(page, "#close-up", near[i][0])
        ).groups()
        assert (int(step), float(value)) == (steps[i], pytest.approx(peaks[i], rel=1e-3))
    assert under_the_pointer(page, "#close-up", near[-1][0]).startswith("step 2999 Inf")

    page.click("#events button >> text=growth begins")
    assert page.text_content("#close-up .onset-label") == "growth begins, step 2200"


def test_validation_has_a_curve_of_its_own(show, tmp_path):
    def forward(x):
        return ac.check(2 * x, "hidden")

    with ac.options(level="all", output_dir=tmp_path / "run"):
        for step in range(30):
            ac.step(to=step)
            for _ in range(3 * (step % 10 == 0)):
                forward(np.full(4, 500.0))
            forward(np.full(4, 5.0))
    page = show("report", tmp_path / "run")
    assert column(page, "pass") == ["", "extra"]
    for row, levels in enumerate([[1] * 30, [3] * 3]):
        page.click(f"#rows tbody tr >> nth={row}")
        assert drawn_levels(page, "#steps") == pytest.approx(levels, abs=0.01)


def test_an_early_drift_does_not_hide_a_later_nan(show, tmp_path):
    a = [line(name="w", step=step) for step in range(20)]
    b = [line(name="w", peak=1 + step / 100, step=step, nan=int(step > 15)) for step in range(20)]
    page = show("compare", write_log(tmp_path / "a", a), write_log(tmp_path / "b", b))
    assert page.inner_text("h1").endswith("drift; NaN or Inf from record 17")
    assert column(page, "finding") == ["drift", "non-finite"]
    page.fill("#filter", "non-finite")
    assert (column(page, "step"), column(page, "b has")) == (["16"], ["1 NaN"])
    assert "b has 1 NaN" in page.inner_text("#readout")
    assert page.inner_text("#step-readout").startswith("step 16")


def test_the_keyboard(show, tmp_path):
    page = show(
        "report", write_log(tmp_path, [*diverging(60, 30, 2, tensors=9), alert("spike", 5)])
    )
    stops = []
    while len(stops) < 10 and "BODY" not in stops:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id || document.activeElement.tagName"))
    assert stops == ["steps", "BUTTON", "filter", "only-findings", "TR", "BODY"]

    page.focus("#rows .selected")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#readout").startswith("h.2")
    page.focus("#steps")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#step-readout").startswith("step 58")

    page.click('#rows td[data-column="name"] >> text=h.7', click_count=3)
    assert page.evaluate("document.activeElement.tagName") == "TR"
    page.keyboard.press("ControlOrMeta+C")
    page.focus("#filter")
    page.keyboard.press("ControlOrMeta+V")
    assert page.input_value("#filter").strip() == "h.7"


def test_every_finding_of_many_tensors_can_be_found(show, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "MAX_BYTES", 500_000)  # so that the sound tensors are merged
    lines = [line(name=f"h.{i}.w", nan=int(i >= 11_000)) for i in range(20_000)]
    page = show("report", write_log(tmp_path, lines))
    assert "those without a finding are merged" in page.inner_text("#incomplete")
    page.fill("#filter", "non-finite")
    assert page.inner_text("#count").startswith("9,000 of ")
    page.click("#next")
    assert column(page, "name")[0] == "h.11300.w"
    for name in ("h.11001.w", "h.19999.w"):
        page.fill("#filter", name)
        assert column(page, "name") == [name]


def test_the_filter_takes_whole_numbers_and_the_details_follow_it(show, tmp_path):
    names = ["net.h.2", "net.h.2.mlp", "net.h.21.mlp", "net.h.12.mlp", "net.branch.2"]
    lines = [line(name=n, peak=2.0 + i, step=s) for s in range(3) for i, n in enumerate(names)]
    page = show("report", write_log(tmp_path, lines))
    for text, found in [("h.2", names[:2]), ("h.21", names[2:3]), ("MLP 12", names[3:4])]:
        page.fill("#filter", text)
        assert column(page, "name") == found
        for details in ("#readout", "#chosen", "#rows .selected"):
            assert found[-1] in page.inner_text(details)
        assert f"largest {2 + names.index(found[-1])}," in page.inner_text("#step-readout")
    page.fill("#filter", "h.3")
    assert page.inner_text("#readout") == "No tensor matches the filter."
    assert (page.inner_text("#chosen"), bars(page, "#steps .range")) == ("", [])


def test_a_row_says_what_it_is_and_what_it_holds(show, tmp_path):
    with ac.options(level="all", output_dir=tmp_path / "run"):
        ac.check([np.inf, np.inf], "fc.weight", op="weight")
        ac.check([-np.inf, 2.0], "grads.fc.weight")
        ac.check([np.nan], "fc", op="activation")
        ac.check([np.nan, 3.0], "x")
        ac.check(np.zeros(0), "empty")
    page = show("report", tmp_path / "run")
    assert list(zip(*(column(page, c) for c in ("kind", "min", "max", "has")), strict=True)) == [
        ("weight", "Inf", "Inf", "2 Inf"),
        ("gradient", "-Inf", "2", "1 Inf"),
        ("activation", "NaN", "NaN", "1 NaN"),
        ("", "3", "3", "1 NaN"),
        ("", "", "", ""),
    ]
    assert "min Inf, max Inf" in page.inner_text("#readout")
    assert "nan" not in page.inner_text("#readout").lower()


def test_names_are_whole_on_a_phone(show, tmp_path):
    names = [
        f"base_model.model.transformer.h.{i}.self_attention.query_key_value.weight" for i in "12"
    ]
    lines = [line(name=name, step=step, nan=step // 99) for step in range(100) for name in names]
    page = show("report", write_log(tmp_path, lines))
    page.set_viewport_size({"width": 360, "height": 740})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    cells = page.locator('#rows td[data-column="name"]')
    assert cells.all_inner_texts() == names
    for cell in cells.all():
        box = cell.bounding_box()
        assert (box["x"] >= 0, 250 < box["width"] <= 360 - box["x"]) == (True, True)
        assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert page.locator("#steps .level").first.bounding_box()["height"] >= 11  # not scaled down


# For each text and each mark of a chart: its colour, and the backgrounds from the page up to it.
COLOURS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const painted = (layers) => {
    for (const layer of layers) { canvas.fillStyle = layer; canvas.fillRect(0, 0, 1, 1); }
    return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
  };
  const under = (e) => (e ? [...under(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  return [...document.body.querySelectorAll("*")].flatMap((e) => {
    const style = getComputedStyle(e, e.placeholder ? "::placeholder" : null);
    const hasText = e.placeholder || [...e.childNodes].some((node) => node.data?.trim());
    const isMark = e.matches(".range, .mark, .alarm, .onset, [aria-hidden]");
    if (!e.checkVisibility() || !(hasText || isMark)) return [];
    const inChart = style.stroke === "none" ? style.fill : style.stroke;
    const colour = e instanceof SVGElement ? inChart : style.color;
    return [[e.outerHTML.slice(0, 60), isMark, painted([...under(e), colour]), painted(under(e))]];
  });
}"""


def contrast(*colours):
    """WCAG 2's ratio."""
    srgb = np.array(colours) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    return luminance.max() / luminance.min()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast(show, tmp_path, scheme):
    run = diverging(60, 30, 2)
    sound = write_log(tmp_path / "a", diverging(61, 60, 1)[:-3])
    failed = write_log(tmp_path / "b", [*run, alert("spike", 40), alert("non-finite", 59)])
    torn = write_log(tmp_path / "c", [*run[:9], run[9][:50]])
    for arguments, status in [
        (("report", sound), 0),
        (("compare", sound, failed), 1),
        (("report", torn), 2),
    ]:
        page = show(*arguments, status=[status])
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate(COLOURS)
        assert len(found) > 50
        assert all((sum(back) < 384) == (scheme == "dark") for *_, back in found)
        assert [x for x, is_mark, *pair in found if contrast(*pair) < (3 if is_mark else 4.5)] == []


def test_alerts_are_on_the_timeline(show, tmp_path):
    records = [
        line("activation", 1.0 + i, name=f"h.{i}", step=step)
        for step in range(0, 50, 10)
        for i in range(3)
    ]
    alerts = [alert("spike", 25, "h.1", "9 times the usual"), alert("non-finite", 43, "h.0")]
    page = show("report", write_log(tmp_path, [*records, *alerts]))
    assert page.inner_text("h1") == "The monitor saw NaN or Inf"
    [(spike, _)], [(failure, _)] = (bars(page, f"#steps .{kind}") for kind in ("alert", "failure"))
    at = [x for x, _ in bars(page, "#steps .range")]
    assert (spike, failure > at[4]) == (pytest.approx((at[2] + at[3]) / 2, abs=0.2), True)
    assert "spike alert: h.1: 9 times the usual" in under_the_pointer(page, "#steps", spike)
    page.fill("#filter", "h.2")
    page.click("#events button >> text=spike")
    assert page.inner_text("#chosen") == "h.1 · activation"

    page = show("report", write_log(tmp_path, alerts))
    assert (
        page.locator("#steps .mark:is(.alert, .failure)").count(),
        page.is_hidden("#tensors"),
    ) == (2, True)
