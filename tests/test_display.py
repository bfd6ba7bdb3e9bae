"""What a person reads."""

import html.parser
import math

import numpy as np
import pytest

import arraycheck as ac


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (np.array([[3, 4]], np.uint8), "uint8[1, 2] cpu | ok | 3 to 4, mean 3.5, norm 5"),
        (
            np.array([0, 1e-7, math.nan, -math.inf, 65504], np.float16),
            "float16[5] cpu | 1 NaN, 1 -Inf, first at [2] | finite 0 to 65504, mean 21835, "
            "norm 65504, 1 zero, 1 subnormal",
        ),
        (
            np.full(2000, math.inf),
            "float64[2000] cpu | 2,000 +Inf, first at [0] | no finite values",
        ),
        (np.empty((0, 3)), "float64[0, 3] cpu | ok | no values"),
        (math.nan, "float64[] cpu | 1 NaN | no finite values"),
        (np.ma.masked_invalid([math.nan]), "float64[1] cpu, 1 masked | ok | no values"),
        (10**400, "int[] cpu | ok | 1.000e+400 to 1.000e+400, mean inf, norm inf"),
    ],
)
def test_an_array_is_one_line(x, text):
    assert str(ac.stats(x)) == repr(ac.stats(x)) == text


def test_a_tree_is_a_table_with_the_bad_leaves_first():
    tree = {"bias": np.zeros(2, np.float32), "weight": np.array([[2, math.nan]]), "rng": object()}
    assert repr(ac.stats(tree, "net", skip_unknown=True)).splitlines() == [
        "net: 2 arrays, 4 values | 1 NaN in 1 array | finite 0 to 2, mean 0.6667, norm 2, 2 zeros",
        "leaf    array          device  status                  min  max  mean  norm  zeros",
        "weight  float64[1, 2]  cpu     1 NaN, first at [0, 1]    2    2     2     2      0",
        "bias    float32[2]     cpu     ok                        0    0     0     0      2",
        "skipped: rng",
    ]


def test_a_long_table_says_what_it_left_out():
    lines = repr(ac.stats({i: math.nan if i >= 950 else 1.0 for i in range(1000)})).splitlines()
    assert lines[2].startswith("950 ")
    assert lines[-1] == "... and 960 more in .leaves, 10 of them with NaN or Inf"


def test_names_stay_text():
    name = "<script>x</script>\n\x1b[31m"
    s = ac.stats({"fine": 1.0, name: math.nan}, name)
    assert "\x1b" not in repr(s)
    assert len(repr(s).splitlines()) == 4

    tags, cells = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = cells.append
    parser.feed(s._repr_html_())
    assert "table" in tags
    assert "script" not in tags
    assert cells.index("<script>x</script>\\n\\x1b[31m") < cells.index("fine")
