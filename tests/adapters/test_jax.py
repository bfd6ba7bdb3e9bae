import dataclasses
import functools
import math

import numpy as np
import pytest

import arraycheck as ac
from arraycheck.kernels import host

from support import oracle
from support.process import run_jax_job

pytestmark = pytest.mark.needs("jax")


@pytest.mark.parametrize(
    ("spec", "shards"), [(("a", "b"), 4), ((None, "b"), 2), ((("b", "a"),), 4), ((), 1)], ids=str
)
def test_a_sharded_array_is_read_in_place_and_each_piece_once(jax, monkeypatch, spec, shards):
    x = np.arange(48, dtype=np.float32).reshape(8, 6)
    x[5, 1], x[4, 4] = math.nan, math.inf
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
    array = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
    addresses, read = [], host.read
    monkeypatch.setattr(host, "read", lambda v, *a: addresses.append(v.ctypes.data) or read(v, *a))
    oracle.assert_matches(ac.stats(array), x)
    assert len(addresses) == shards
    assert set(addresses) <= {s.data.unsafe_buffer_pointer() for s in array.addressable_shards}


def test_a_result_that_is_still_being_computed(jax):
    slow = jax.jit(lambda x: jax.numpy.log(-abs(x @ x @ x)))
    assert ac.stats(slow(jax.numpy.ones((600, 600)))).num_nan == 360_000


def test_a_checked_array_can_be_donated_even_while_the_error_lives(jax):
    x = jax.numpy.full(1000, math.nan) + 1
    address = x.unsafe_buffer_pointer()
    with pytest.raises(ac.NonFiniteError) as caught:
        ac.check({"x": x})
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(x).unsafe_buffer_pointer() == address
    assert caught.value.stats.num_nan == 1000
    with pytest.raises(ValueError, match=r"cannot check 'x': .*deleted, or donated"):
        ac.stats({"x": x}, skip_unknown=True)


def test_keys_activations_and_integer_gradients_hold_nothing(jax):
    float0 = jax.grad(lambda i: 1.0, allow_int=True)(3)
    nothing = [jax.random.key(0), float0, jax.nn.relu, jax.nn.gelu, jax.numpy.add, jax.numpy.tanh]
    s = ac.stats({"w": jax.numpy.ones(2), "rest": nothing})
    assert (list(s.leaves), s.skipped) == (["w"], ())
    with pytest.raises(TypeError, match="holds no numbers"):
        ac.check(jax.random.key(0))


def test_pytrees_are_walked_as_jax_walks_them(jax):
    class Node:
        def __init__(self, *children):
            self.children = children

    @functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["extra"])
    @dataclasses.dataclass
    class Layer:
        w: object
        extra: object

    @dataclasses.dataclass
    class Unregistered:
        v: object

    tree = Node(Layer(Unregistered([1.0, math.nan]), object()), None, Node())
    with pytest.raises(TypeError, match="Node is not an array"):
        ac.stats(tree)
    jax.tree_util.register_pytree_node(Node, lambda n: (n.children, None), lambda _, c: Node(*c))
    assert {path: s.first_bad for path, s in ac.stats(tree).leaves.items()} == {"0.w.v": (1,)}
    tree.children = (tree,)
    with pytest.raises(ValueError, match="contains itself"):
        ac.stats(tree)


def test_each_process_of_a_job_reads_its_shards_and_lists_the_rest():
    program = """
        import numpy as np, arraycheck as ac
        x = np.array([1, 2, 3, np.nan], np.float32)
        mesh = jax.sharding.Mesh(jax.devices(), "i")
        for spec in (jax.P("i"), jax.P()):
            sharding = jax.NamedSharding(mesh, spec)
            array = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            s = ac.stats(array)
            try:
                verdict = ac.all_finite(array)
            except ValueError:
                verdict = "refused"
            print(s.size, s.first_bad, s.skipped, verdict)
    """
    ranks = run_jax_job(program, JAX_NUM_CPU_DEVICES=1, JAX_CPU_COLLECTIVES_IMPLEMENTATION="gloo")
    assert [done.stdout.splitlines()[-2:] for done in ranks] == [
        ["2 None ('shards on other processes',) refused", "4 (3,) () False"],
        ["2 (3,) ('shards on other processes',) False", "4 (3,) () False"],
    ]


def test_the_indices_of_a_sparse_array_are_not_values(jax):
    from jax.experimental import sparse

    x = sparse.BCOO.fromdense(jax.numpy.zeros((9, 9)).at[7, 8].set(0.5))
    assert {path: s.max for path, s in ac.stats(x).leaves.items()} == {"data": 0.5}
    assert jax.jit(ac.probe)(x).todense()[7, 8] == 0.5
