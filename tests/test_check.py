"""`check`, its error, and the `Stats` object."""

import copy
import math
import pickle

import numpy as np
import pytest

import arraycheck as ac

NAN, INF = math.nan, math.inf


def test_a_sound_array_gives_its_statistics():
    assert ac.check([1.0, 2.0], "x") == ac.stats([1.0, 2.0], "x") != ac.stats([1.0, 3.0], "x")


def test_the_error_says_what_and_where():
    tree = {"ok": np.ones(2), "layers": [np.array([[0, 3], [NAN, INF]], np.float32)]}
    with pytest.raises(FloatingPointError) as caught:
        ac.check(tree, "grads", op="backward")
    assert str(caught.value).splitlines() == [
        "There are NAN or INF (num_nan=1, num_inf=1, num_zero=1) in "
        "[device=cpu, op=backward, tensor=grads.layers.0, dtype=float32]",
        "  grads.layers.0: float32[2, 2] cpu | 1 NaN, 1 +Inf, first at [1, 0] | "
        "finite 0 to 3, mean 1.5, norm 3, 1 zero",
        "  1 of 2 arrays failed",
        f"  checked at {__file__}:{caught.tb.tb_lineno}",
    ]
    assert caught.value.stats == ac.stats(tree, "grads")


def test_the_error_and_its_statistics_pickle():
    assert ac.NonFiniteError("as a DataLoader rebuilds it").stats is None
    with pytest.raises(ac.NonFiniteError) as caught:
        ac.check({"w": [NAN]})
    caught.value.add_note("at step 3")
    for twin in (pickle.loads(pickle.dumps(caught.value)), copy.deepcopy(caught.value)):
        assert type(twin) is ac.NonFiniteError
        assert (str(twin), twin.__notes__) == (str(caught.value), ["at step 3"])
        assert twin.stats == caught.value.stats


@pytest.mark.parametrize(
    ("allow", "passing"),
    [
        ((), []),
        ("nan", [NAN]),
        (["inf"], [INF, -INF]),
        ("+inf", [INF]),
        ({"-inf", "nan"}, [-INF, NAN]),
    ],
)
def test_allow(allow, passing):
    for value in (NAN, INF, -INF):
        if value in passing:
            assert not ac.check([1.0, value], allow=allow).ok
        else:
            with pytest.raises(ac.NonFiniteError):
                ac.check([1.0, value, *passing], allow=allow)


def test_the_error_names_only_the_leaves_that_are_not_allowed():
    with pytest.raises(ac.NonFiniteError, match="tensor=scores") as caught:
        ac.check({"mask": [-INF], "scores": [NAN]}, allow="-inf")
    assert "mask" not in str(caught.value)


def test_bad_arguments_are_refused_even_for_a_sound_array():
    with pytest.raises(ValueError, match=r"'nan', 'inf', '\+inf', '-inf', not 'NaN'"):
        ac.check(1.0, allow="NaN")
    with pytest.raises(TypeError, match=r"allow takes .* not -inf"):
        ac.check(1.0, allow=-INF)
    with pytest.raises(ValueError, match=r"level must be .*'abort'.* not 'loud'"):
        ac.check(1.0, level="loud")
    with pytest.raises(TypeError, match="put several arrays in a list"):
        ac.check(np.ones(2), np.array([NAN]))


def test_stats_has_no_truth_value_and_cannot_be_changed():
    s = ac.stats([NAN])
    with pytest.raises(TypeError, match=r"use \.ok"):
        bool(s)
    with pytest.raises(AttributeError):
        s.num_nan = 0
    assert len({s, ac.stats([NAN])}) == 1
    assert (dict(s.leaves), s.skipped) == ({}, ())
