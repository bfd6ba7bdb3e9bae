"""What the page is given to draw. test_browser.py has what it does with that."""

import base64
import re

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.cli.page import ranges, render

from support.command import DATA, alert, arraycheck, line, write_log
from support.runs import diverging, page_data


@pytest.fixture
def page(tmp_path):
    """Return the data of the report of some lines, or of a log."""

    def report(log):
        log = write_log(tmp_path / "run", log) if isinstance(log, list) else log
        arraycheck("report", log, "--html", tmp_path / "x.html")
        return page_data(tmp_path / "x.html")

    return report


def points(encoded):
    """Return each point's peak, which is NaN if it has none, and its flags."""
    raw = np.frombuffer(base64.b64decode(encoded), np.uint8).reshape(-1, 7).astype(int)
    codes = raw[:, :3] @ [1, 1 << 8, 1 << 16]
    numbers = [float(f"{1000 + c % 9000}e{c // 9000 - 327}") for c in (codes - 2).tolist()]
    return np.select([codes == 0, codes == 1], [np.nan, 0], numbers), raw[:, 6]


def curves(data):
    """Return each row's peaks over the steps that it has."""
    peaks = points(data["series"][0])[0].reshape(len(data["groupSizes"]), -1)
    return [row[~np.isnan(row)].tolist() for row in peaks[data["groups"]]]


def onset(data):
    for event in data["events"]:
        if event["type"] == "onset":
            return event["step"], data["columns"]["name"][data["groups"].index(event["group"])]
    return None


def test_the_page_needs_no_network_and_has_the_verdict_first(tmp_path):
    arraycheck("compare", DATA / "paddle-fp32", DATA / "paddle-fp16", "--html", tmp_path / "x.html")
    markup = (tmp_path / "x.html").read_text()
    assert not re.search(r"https?:|src=|url\(|@import", markup)
    assert re.search(r"<body>\s*<header[^>]*><h1>The runs part at record 3 of 12", markup)
    (a, a_flags), (b, b_flags) = map(points, page_data(tmp_path / "x.html")["ranges"])
    assert (a[2], b[11]) == (99850, 0)
    assert (np.flatnonzero(a_flags & 3).tolist(), np.flatnonzero(b_flags & 3).tolist()) == (
        [],
        [2, 3, 4],
    )


def test_magnitudes_keep_four_digits_over_all_of_float64(page):
    peaks = [5e-324, 1.234e-300, 0.99999, 1.0, 9.999e15, 1.797e308]
    data = page([line(peak=peak, low=0.0, size=1) for peak in peaks])
    assert points(data["ranges"][0])[0].tolist() == [*peaks[:2], 1.0, *peaks[3:]]


def test_a_long_run_is_boiled_down_and_keeps_its_findings_and_its_peak(page, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "MAX_BYTES", 30_000)
    data = page(
        [
            line(
                peak=1e6 if (step, i) == (17, 33) else 1.0,
                name=f"{'n' * 100}{i}",
                step=step,
                nan=int(step == 9 and i in (150, 151)),
            )
            for step in range(40)
            for i in range(200)
        ]
    )
    assert (tmp_path / "x.html").stat().st_size < 30_000 + 30_000  # the scripts and the style
    assert sum(data["groupSizes"]) == 200 > len(data["groupSizes"])
    found = [at for at, is_found in zip(data["positions"], data["found"], strict=True) if is_found]
    assert found == [9 * 200 + 151, 9 * 200 + 152]
    assert 17 * 200 + 34 in data["positions"]
    buckets = list(zip(data["firstSteps"], data["lastSteps"], strict=True))
    assert len(buckets) < 40
    assert {(step, step) for step in range(7, 12)} <= set(buckets)
    peaks = np.array(curves(data)).max(axis=0)
    first, last = buckets[peaks.argmax()]
    assert (peaks.max(), first <= 17 <= last) == (1e6, True)


def test_findings_past_the_limit_are_counted_and_hide_no_other_kind(page, monkeypatch):
    monkeypatch.setattr(ranges, "MAX_FINDINGS", 3)
    monkeypatch.setattr(render, "_MAX_TENSORS", 1)
    data = page([*(line(f"op{i}", overflows="float16") for i in range(9)), line(nan=1)])
    assert (data["omitted"], data["columns"]["finding"][-1]) == (6, "non-finite")


@pytest.mark.parametrize(("start", "factor"), [(0, 1.2), (20, 3.0), (150, 1.1), (196, 50.0)])
def test_the_onset_of_a_steady_growth(page, start, factor):
    steps = 200 if start > 190 else start + 80
    assert onset(page(diverging(steps, start, factor))) == (start, "h.1")


def series(failure_at=None, **levels):
    steps = len(next(iter(levels.values())))
    lines = [
        line(name=name, peak=10 ** values[step], step=step)
        for step in range(steps)
        for name, values in levels.items()
    ]
    return [*lines, alert("non-finite", steps if failure_at is None else failure_at)]


STEPS = np.arange(400)


def test_the_onset_among_noise_and_healthy_trends(page):
    noise = np.random.default_rng(0).normal(0, 0.1, (3, 400))
    blow_up = 5.0 * np.maximum(STEPS - 396, 0)
    step, name = onset(
        page(
            series(
                bias=np.log10(STEPS + 1) - 3 + blow_up,
                loss=noise[0] - np.log10(STEPS + 5) + blow_up,
                logits=noise[1] + 0.01 * np.maximum(STEPS - 250, 0) + blow_up,
            )
        )
    )
    assert (name, step) == ("logits", pytest.approx(250, abs=10))


def test_a_loss_scalers_early_overflow_does_not_hide_the_onset(page):
    assert onset(page([line(name="g", inf=1), *diverging(100, 60, 1.5)])) == (60, "h.1")


@pytest.mark.parametrize(
    "levels",
    [
        np.zeros(400),
        np.where(STEPS == 399, 30.0, 0.0),
        3 * np.log10(STEPS + 1),
        np.clip((STEPS - 50) / 5, 0, 4),
        np.maximum(STEPS - 300, 0) / 50 - 3,
    ],
    ids=["flat", "a jump", "a warm-up", "a plateau", "still small"],
)
def test_no_onset_is_claimed_before_a_sudden_failure(page, levels):
    assert onset(page(series(x=levels))) is None


def training(step, peak=2.0, **fields):
    return [line(name="h", peak=peak * k, step=step, **fields) for k in (1, 2)]


def backward(step):
    return [line("mm", 0.5, name="h", step=step, phase="backward")]


@pytest.mark.parametrize("evidence", ["backward", "shape", "magnitude"])
@pytest.mark.parametrize("place", ["before", "after"])
def test_validation_within_a_step(page, place, evidence):
    # Where other evidence is tested, the validation pass is the nearer to the step before.
    lines, expected = [], []
    for step in range(12):
        peak = 3.0 if step % 5 == 0 else 2.0
        own = training(step, peak) + backward(step) * (evidence == "backward")
        other = training(
            step, 9.0 if evidence == "magnitude" else 2.0, size=50 if evidence == "shape" else 100
        )
        other *= 3 * (step % 5 == 0)
        lines += other + own if place == "before" else own + other
        expected.append(peak)
    data = page(lines)
    assert curves(data)[:2] == [expected, [2 * peak for peak in expected]]
    assert data["columns"]["pass"][-3:] == ["", "extra", "extra"]
    assert list(map(len, curves(data)[-2:])) == [3, 3]


@pytest.mark.parametrize("has_backward", [True, False])
def test_validation_in_steps_of_its_own(page, has_backward):
    lines = []
    for step in range(22):
        if step % 5 == 4:
            lines += training(step, 9.0, size=100 if has_backward else 50)
        else:
            lines += training(step) + backward(step) * has_backward
    found = curves(page(lines))
    assert (found[0], found[-2]) == ([2.0] * 18, [9.0] * 4)


def test_varying_lengths_and_a_step_that_failed_stay_in_their_curve(page):
    lines = [x for step in range(20) for x in training(step, size=10 + step) + backward(step)]
    data = page([*lines, *training(20, nan=1), *training(21)[:1]])
    assert (list(map(len, curves(data))), "pass" in data["columns"]) == ([22, 21, 20], False)


@pytest.mark.parametrize(
    ("op", "name", "phase", "kind"),
    [
        ("weight", "fc.weight", None, "weight"),
        ("gradient", "fc.weight", "backward", "gradient"),
        ("activation", "h.0", "forward", "activation"),
        ("loss", "", "forward", "loss"),
        ("observed", "grads.dense.kernel", None, "gradient"),
        ("observed", "params.dense.kernel", None, "weight"),
        ("observed", "opt_state.0.mu.dense.kernel", None, None),
        ("", "fc.weight.grad", "forward", "gradient"),
        ("", "model.fc.weight", "forward", "weight"),
        ("", "model.bn.running_mean", "forward", None),
        ("", "fc.weight", "forward", None),  # as the keys of a dict of gradients are too
        ("", "grad_norm", "forward", None),
        ("", "attention_weights", "forward", None),
        ("", "logits", "forward", "activation"),
        ("update", "grads.w", "forward", "gradient"),
        ("load", "table", "forward", None),
        ("matmul", "", "forward", None),
        ("matmul_grad", "", None, "gradient"),
    ],
)
def test_the_kind_of_a_tensor(page, op, name, phase, kind):
    text = line(op, name=name, phase=phase).replace(" phase=None,", "")
    assert page([text])["columns"].get("kind", [None]) == [kind]


@pytest.mark.needs("torch")
def test_the_kinds_that_probe_and_watch_log(page, tmp_path, torch):
    def kinds(log):
        c = page(tmp_path / log)["columns"]
        cells = [c.get(name, [""] * len(c["name"])) for name in ("name", "operation", "phase")]
        return dict(zip(zip(*cells, strict=True), c["kind"], strict=True))

    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh())
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(2, 3)
    with ac.options(level="all", output_dir=tmp_path / "probe"):
        ac.probe(ac.probe(model)(ac.probe(x, "x")), "out").sum().backward()
    assert kinds("probe") == {
        ("x", "", ""): "",
        ("out", "", ""): "activation",
        **{(name, "", ""): "weight" for name in ("0.weight", "0.bias")},
        **{(name, "", "backward"): "gradient" for name in ("out", "0.weight", "0.bias")},
    }

    with ac.options(level="all", output_dir=tmp_path / "watch"), ac.watch():
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        y.sum().backward()
        optimizer.step()
    found = kinds("watch")
    assert found["0", "addmm", ""] == found["1", "tanh", ""] == "activation"
    assert found["0", "_to_copy", ""] == ""  # of the weight, the bias and the input alike
    assert found["0", "mm", "backward"] == "gradient"
    assert found["optimizer", "sqrt", ""] == "optimizer"
