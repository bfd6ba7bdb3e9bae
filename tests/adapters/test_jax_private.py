"""Canaries for `adapters/jax/private.py`: each fails if JAX changes what one use relies on."""

import sys

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.tracing import frames

pytestmark = pytest.mark.needs("jax")
X = np.ones(4, np.float32)


@pytest.fixture
def private():
    from arraycheck.adapters.jax import private

    return private


@pytest.fixture
def core():
    from jax.extend import core

    return core


@pytest.fixture
def equations(jax, core):
    """Trace a function of `X`, and return its equations at every depth, by primitive."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name, eqn
            for inner in core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return lambda f: dict(walk(jax.make_jaxpr(f)(X).jaxpr))


def test_transparent_traces_share_one_key_in_the_cache_of_jitted_calls(jax, core, private):
    keys = []
    with core.take_current_trace() as parent:
        traces = [private.TransparentTrace(parent) for _ in range(2)]
    for trace in [parent, *traces]:
        with core.set_current_trace(trace):
            keys.append(jax._src.core.trace_state.value)
    assert keys[0] != keys[1] == keys[2]
    assert traces[0].requires_low is parent.requires_low


def test_flax_is_given_the_trace_below_transparent_ones(core, private):
    outside = core.get_opaque_trace_state()
    with core.take_current_trace() as parent:
        nested = private.TransparentTrace(private.TransparentTrace(parent))
    with core.set_current_trace(nested):
        assert core.get_opaque_trace_state() == outside


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ac.NonFiniteError])
def test_an_exception_in_a_callback_comes_out_as_text(jax, private, kind):
    message, pending = "first line\n  second line", [True]

    def callback():
        if pending:
            raise kind(message)

    f = jax.jit(lambda x: jax.debug.callback(callback) or x + 1)
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        f(X).block_until_ready()
    pending.clear()
    f(X).block_until_ready()  # or the next barrier would raise it again
    assert private.wraps_exception_of(caught.value, kind)
    assert not private.wraps_exception_of(caught.value, ZeroDivisionError)
    assert private.find_wrapped(caught.value, ["another message", message]) == 1
    assert private.find_wrapped(caught.value, ["another message"]) is None
    assert private.find_wrapped(KeyError(message), [message]) is None


def test_a_program_with_a_callback_is_launched_from_the_dispatch_frame(jax, private):
    f, launches = jax.jit(lambda x: jax.debug.callback(lambda: None) or x + 1), []
    f(X).block_until_ready()  # later calls could take a faster path

    def profile(frame, event, argument):
        if event == "call" and private.is_dispatch(frame):
            launches.append(frame.f_code)

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        f(X).block_until_ready()
    finally:
        sys.setprofile(before)
    assert len(launches) == 1


def test_the_frames_of_a_custom_vjp(jax, private):
    stacks = {}

    def note(name, x):
        stacks[name] = frames.current()
        return x

    def backward(_, cotangent):
        return (note("backward", cotangent),)

    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (note("forward", x), None), backward)
    jax.grad(f)(1.0)
    assert private.calls_custom_vjp(stacks["forward"])
    assert not private.calls_custom_vjp(frames.current())
    called = [code.co_name for code, _ in private.inside_backward_pass(stacks["backward"])]
    assert "backward" in called
    assert "test_the_frames_of_a_custom_vjp" not in called
    assert not private.inside_backward_pass(stacks["forward"])


def test_an_equation_has_its_stack_and_a_jaxpr_its_file(jax, private, equations):
    def f(x):
        return jax.lax.sin(x)

    stack = private.frames_of(equations(f)["sin"].source_info)
    span = next(frames.position(*at) for at in stack if at[0].co_filename == __file__)
    assert (span.function, span.lineno) == ("f", f.__code__.co_firstlineno + 1)
    assert private.defining_file(jax.make_jaxpr(f)(X).jaxpr) == __file__


def test_the_name_stack_gives_the_pass_and_the_scope(jax, private, equations):
    def f(x):
        with jax.named_scope("block"), jax.named_scope("attn"):
            return jax.numpy.einsum("i,i->", jax.lax.sin(x), X)

    def names(f, op):
        return str(equations(f)[op].source_info.name_stack)

    assert private.parse_name_stack(names(f, "dot_general")) == (False, False, "block/attn")
    assert private.parse_name_stack(names(jax.grad(f), "sin")) == (False, True, "block/attn")
    assert private.parse_name_stack(names(jax.grad(f), "mul")) == (True, True, "block/attn")
    assert private.is_transposed(names(jax.grad(f), "mul"))
    assert not private.is_transposed(names(jax.grad(f), "sin"))
    remat = jax.grad(jax.checkpoint(f))
    repeated = f"{names(remat, 'remat2')}/{names(remat, 'cos')}"
    assert private.is_transposed(repeated)
    assert private.parse_name_stack(repeated) == (False, True, "block/attn")


def test_an_equation_can_be_bound_again(jax, private, equations):
    double = jax.custom_jvp(lambda x: x * 2)
    double.defjvps(lambda tangent, *_: tangent * 2)
    with jax.threefry_partitionable(False):
        eqn = equations(double)["custom_jvp_call"]
    with jax.threefry_partitionable(True), private.settings_of(eqn):
        assert not jax.config.jax_threefry_partitionable
        (y,) = eqn.primitive.bind(X, **private.params_for_bind(eqn.primitive, eqn.params))
    assert y.tolist() == [2] * 4


def test_the_functions_of_jax_random_are_known_by_their_file(jax, private):
    def is_random(function, *args):
        program = jax.make_jaxpr(function)(*args).eqns[-1].params["jaxpr"]
        return private.is_in_random_module(getattr(program, "jaxpr", program))

    assert is_random(jax.random.normal, jax.random.key(0))
    assert not is_random(jax.numpy.var, X)


def test_the_layout_of_a_scan(jax, private, equations):
    def f(x):
        return jax.lax.scan(lambda c, v: ((c[1] + x, c[0] * v), None), (x, x), x)

    assert private.scan_layout(equations(f)["scan"].params) == (1, 2)


def test_a_sharding_constrains_a_call(jax, private, equations):
    device = jax.numpy.ones(1).sharding
    for options in ({}, {"in_shardings": device}, {"out_shardings": device}):
        params = equations(jax.jit(jax.lax.sin, **options))["jit"].params
        assert private.is_unconstrained(params) == (not options)
        assert {"in_layouts", "out_layouts", "compiler_options_kvs"} <= params.keys()


def test_refs_and_their_effects(jax, private):
    def effects(f):
        return jax.make_jaxpr(f)(ref).effects

    ref, x = jax.new_ref(X), jax.numpy.asarray(X)
    assert [private.is_ref(a) for a in (ref, jax.typeof(ref))] == [True, True]
    assert [private.is_ref(a) for a in (x, jax.typeof(x))] == [False, False]
    for write in (jax.ref.set, jax.ref.addupdate):
        assert any(map(private.is_write_effect, effects(lambda r, w=write: w(r, ..., X))))
    assert not any(map(private.is_write_effect, effects(lambda r: r[...])))


@pytest.mark.parametrize("ordered", [False, True])
def test_the_effect_of_an_io_callback(jax, private, ordered):
    from jax.experimental import io_callback

    (effect,) = jax.make_jaxpr(lambda: io_callback(print, None, ordered=ordered))().effects
    (printing,) = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=ordered))().effects
    assert (private.is_io_effect(effect), private.is_io_effect(printing)) == (True, False)


def test_what_a_lowering_rule_is_told_of_the_devices(jax, core, private):
    from jax.interpreters import mlir

    def lower(ctx, x):
        seen.append((private.device_count(ctx), private.is_in_shard_map(ctx)))
        assert private.platforms(ctx) == ("cpu",)
        return [x]

    seen, primitive, devices = [], core.Primitive("canary"), jax.devices("cpu")[:2]
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower)
    mesh = jax.sharding.Mesh(devices, "i")
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))
    mapped = jax.shard_map(primitive.bind, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    jax.jit(primitive.bind).lower(jax.device_put(X, devices[0]))
    jax.jit(primitive.bind).lower(sharded)
    jax.jit(mapped).lower(sharded)
    assert seen == [(1, False), (2, False), (None, True)]


def test_a_new_equation_takes_the_source_and_settings_of_its_neighbor(jax, private, equations):
    with jax.threefry_partitionable(False):
        sin = equations(jax.lax.sin)["sin"]
    with jax.threefry_partitionable(True):
        cos = private.equation_beside(sin, sin.invars, sin.outvars, jax.lax.cos_p, {}, sin.effects)
        with private.settings_of(cos):
            assert not jax.config.jax_threefry_partitionable
    assert cos.primitive.name == "cos"
    assert private.frames_of(cos.source_info) == private.frames_of(sin.source_info)


def test_the_outputs_of_a_shard_map_can_be_replaced(jax, core, private):
    class Doubling(private.TransparentTrace):
        def stage_value(self, value):
            return value

        def process_shard_map(self, primitive, function, operands, **params):
            with core.set_current_trace(self.parent):
                outputs = primitive.bind(*operands, subfuns=(function,), **params)
                return private.with_leaves(outputs, [y * 2 for y in outputs])

    mesh, x = jax.sharding.Mesh(jax.devices("cpu")[:1], "i"), jax.numpy.asarray(X)
    mapped = jax.shard_map(lambda x: {"y": x}, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with core.take_current_trace() as parent, core.set_current_trace(Doubling(parent)):
        result = mapped(x)
    assert result["y"].tolist() == [2] * 4


def test_the_function_of_a_pure_callback(jax, private):
    def f(x):
        return jax.pure_callback(lambda pair: {"sum": pair[0] + pair[1]}, {"sum": X}, (x, x))

    [eqn] = jax.make_jaxpr(f)(X).eqns
    [output] = private.function_of_callback(eqn.params)(X, 2 * X)
    np.testing.assert_array_equal(output, 3 * X)


def test_whether_a_jitted_function_may_donate(jax, private):
    asked = [{}, {"donate_argnums": 0}, {"donate_argnames": "x"}]
    found = [private.may_donate(jax.jit(lambda x: x, **options)) for options in asked]
    assert found == [False, True, True]
