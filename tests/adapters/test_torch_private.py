"""Canaries for `adapters/torch/private.py`, and that our own operations stay out of sight."""

import contextvars
import math
from pathlib import Path

import pytest

import arraycheck as ac

from support import backward_thread
from support.origins import failure

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def private():
    from arraycheck.adapters.torch import private

    return private


@pytest.fixture
def recorder():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.ops = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.ops.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    return Recorder


def test_modes_come_off_and_go_back_in_order(torch, private, recorder):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode() as fake, recorder() as outer, recorder() as inner:
        for tracers_too, modes in [(True, [inner, outer, fake]), (False, [inner, outer])]:
            popped = private.pop_modes(tracers_too=tracers_too)
            assert (popped, private.count_modes()) == (modes, 3 - len(modes))
            private.push_modes(popped)
        assert private.count_modes() == 3


def test_a_node_is_numbered_before_its_operation_is_dispatched(torch, private, recorder):
    class Numbers(recorder):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append((private.next_node_number(), private.running_node()))
            return function(*args, **(kwargs or {}))

    seen, x, first = [], torch.ones(2, requires_grad=True), private.next_node_number()
    with Numbers():
        y = torch.linalg.vector_norm(x)
    assert (seen[0], private.number_of(y.grad_fn)) == ((first + 1, None), first)
    assert private.forward_name(y.grad_fn) == "linalg_vector_norm"
    with Numbers():
        y.backward()
    assert y.grad_fn in [node for _, node in seen]


def test_the_callers_context_is_kept_for_a_backward_pass(torch, private, monkeypatch):
    backward_thread.require_context()
    monkeypatch.setattr(
        torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward
    )
    variable, seen = contextvars.ContextVar("canary"), []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.callers_context()[variable]))
    variable.set(7)
    x.sum().backward()
    assert (seen, private.callers_context()) == ([7], None)


def test_the_other_queries(torch, private):
    x = torch.tensor([1, -3.0])
    before = private.version(x)
    assert private.version(x.add_(0)) != before
    assert private.version_counter(x.detach()) == private.version(x)
    peaks = private.largest_magnitudes([x, x * math.nan])
    assert (peaks[0].item(), peaks[1].isnan().item()) == (3, True)

    def inside(y):
        with private.outside_transforms():
            assert (x * 2).data_ptr()
        return y.sum()

    torch.func.grad(inside)(x)


@pytest.mark.parametrize("kernel", ["auto", "torch", "array-api"])
@pytest.mark.parametrize("level", ["abort", "report", "all"])
def test_our_operations_are_invisible(torch, recorder, monkeypatch, tmp_path, kernel, level):
    if kernel == "array-api":
        monkeypatch.setattr("arraycheck.adapters.torch.ADAPTER.host_view", lambda x: None)
    monkeypatch.setenv("ARRAYCHECK_KERNEL", kernel)
    ac.configure(level=level, output_dir=tmp_path)
    large, mask = torch.ones(1 << 17), torch.tensor([[0, -math.inf], [0, 0]])
    odd = [torch.ones(2, dtype=torch.cfloat).conj(), torch.ones(2).to_sparse()]

    def program(probe, check):
        w = torch.ones(2, 2, requires_grad=True)
        scores = probe((probe(w) * 2).t()) + mask
        check(scores.T, allow="-inf"), check([large * 2, *odd]), check(mask, allow="-inf")
        scores.softmax(1).sum().backward()

    def checked(x, **options):
        repr(ac.check(x, **options)), ac.all_finite(x), ac.stats(x)

    def nothing(x, **options):
        return x

    with recorder() as plain:
        program(nothing, nothing)
    with ac.watch() as bare:
        program(nothing, nothing)
    with recorder() as outer, ac.watch() as watch, recorder() as inner:
        program(ac.probe, checked)
    assert outer.ops == inner.ops == plain.ops
    assert watch.op_counts == bare.op_counts


def test_the_search_and_the_dumps_are_invisible_too(torch, recorder, tmp_path):
    def f(x):
        return (x * 2).log_().sum()

    x = -torch.ones(2, 2).T
    with recorder() as seen, ac.options(dump_dir=tmp_path):
        assert ac.locate(f)(x).op == "log_"
        failure(ac.watch(f), x)
    assert seen.ops == ["mul", "log_", "sum", "mul", "log_"]


def test_a_tracer_keeps_track_of_a_probed_leaf(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda x: ac.probe(x) * 2)(torch.ones(2, requires_grad=True))
    assert traced(torch.full((2,), 4.0)).tolist() == [8, 8]


def test_a_mode_comes_off_from_the_middle(private, recorder):
    modes = [recorder() for _ in range(3)]
    private.push_modes(modes)
    private.remove_mode(modes[1])
    private.remove_mode(modes[1])
    assert private.pop_modes(tracers_too=True) == [modes[0], modes[2]]


def test_fake_tensors_are_noticed(private):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        assert private.is_working_out_shapes()
    assert not private.is_working_out_shapes()


def test_the_tensor_behind_the_wrappers_of_a_transform(torch, private):
    x, seen = torch.ones(2, 3), []

    def inside(y):
        seen.append([private.unwrapped(y).shape, private._unwrap(y).shape])
        return y.sum()

    torch.vmap(torch.func.grad(inside))(x)
    assert seen == [[x.shape, x.shape]]


def test_a_local_shard_is_had_without_an_operation(torch, private, recorder, monkeypatch):
    from torch.distributed import HashStore, destroy_process_group, init_process_group
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(torch.arange(2.0), init_device_mesh("cpu", (1,)), [Shard(0)])
        with recorder() as seen:
            shard = private.local_shard(x)
    finally:
        destroy_process_group()
    assert (type(shard), shard.tolist(), seen.ops) == (torch.Tensor, [0, 1], [])


def test_the_hooks_of_a_tensor_and_of_what_is_saved(torch, private):
    x = torch.ones(1, requires_grad=True)
    assert private.gradient_hooks(x) == []
    x.register_hook(abs), x.register_post_accumulate_grad_hook(print)
    assert [list(table.values()) for table in private.gradient_hooks(x)] == [[abs], [print]]
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensors_hooks()
    assert not private.has_saved_tensors_hooks()


def test_schemas_zeros_and_the_way_into_the_engine(torch, private):
    arguments = private.arguments_of(torch.ops.aten.add_.Tensor)
    assert [bool(a.alias_info and a.alias_info.is_write) for a in arguments] == [True, False, False]
    zeros = torch._efficientzerotensor(1), torch.zeros(1)
    assert list(map(private.is_zero_stand_in, zeros)) == [True, False]
    assert private.starts_backward(torch.autograd.graph._engine_run_backward.__code__)


def test_the_files_that_tell_what_is_being_traced_are_there(private):
    files = [*private._AOT_AUTOGRAD, *private._CONTROL_FLOW]
    absent = {Path(file).name for file in files if not Path(file).exists()}
    assert absent <= {"switch.py"}  # which only the newest releases have
    assert private.control_flow_being_traced() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_error_that_came_through_torchscript(torch, private):
    with pytest.raises(RuntimeError) as caught:
        torch.jit.trace(torch.dot, (torch.ones(1),) * 2)(torch.ones(1), torch.ones(2))
    assert private.is_from_torchscript(caught.value)
    assert not private.is_from_torchscript(RuntimeError("another"))


def test_the_names_of_autograd_s_nodes_for_views(torch, private):
    x = torch.ones(1, 2, requires_grad=True) * 1j
    reshapes = [torch.ops.aten.alias(x), x.squeeze(), x.unsqueeze(0), x.view(2)]
    others = [x.as_strided((1,), (1,)), x.conj(), x.expand(2, 2), x.permute(1, 0), x[0], x[:, :1]]
    others += [x.t(), x.transpose(0, 1), x.unfold(1, 1, 1), torch.view_as_real(x)]
    assert all(private.is_view_node(y.grad_fn) for y in reshapes + others)
    assert all(private.is_reshape_node(y.grad_fn) for y in reshapes)
    assert not any(private.is_reshape_node(y.grad_fn) for y in others)
    assert not private.is_view_node(x.grad_fn)
    assert not private.is_write_through_view(x.grad_fn)
    x[0].mul_(2)
    assert private.is_write_through_view(x.grad_fn)


def test_the_warning_of_a_compiled_module_about_global_hooks(torch, private):
    compiled = torch.compile(torch.nn.Identity(), backend="eager")
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None),
        torch.compiler.set_stance("force_eager"),
        pytest.warns(UserWarning, match=private.GLOBAL_HOOKS_WARNING),
    ):
        compiled(torch.ones(1))


def test_norms_and_copies_of_many_tensors(torch, private):
    tensors = [torch.full((4,), 6e4, dtype=torch.float16), torch.tensor([math.nan]).half()]
    first, second = private.norms(tensors, torch.float32)
    assert (first.item(), second.isnan().item()) == (12e4, True)
    targets = [torch.zeros(2), torch.zeros(1)]
    private.copy_each(targets, [torch.ones(2), torch.ones(1)])
    assert torch.cat(targets).tolist() == [1, 1, 1]


def test_callbacks_run_at_the_end_of_a_backward_pass_in_order(torch, private):
    x, events = torch.ones((), requires_grad=True), []
    y = x * 2
    for name in "ab":
        y.register_hook(lambda _, n=name: private.at_end_of_backward(lambda: events.append(n)))
    x.register_post_accumulate_grad_hook(lambda _: events.append("gradient"))
    y.exp().backward()
    assert events == ["gradient", "a", "b"]


def test_which_optimizers_a_scaler_calls_after_an_overflow(torch, private):
    made = [torch.optim.Adam([torch.ones(1)], fused=fused) for fused in (False, True)]
    assert list(map(private.takes_found_inf, made)) == [False, True]


def test_the_three_ways_to_compile_a_module(torch, private):
    plain, in_place, by_forward = (torch.nn.Identity() for _ in range(3))
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    modules = [plain, in_place, by_forward, torch.compile(torch.nn.Identity(), backend="eager")]
    assert list(map(private.has_compiled_forward, modules)) == [False, True, True, True]


def test_whether_ranks_may_have_uneven_inputs(torch, private):
    from torch.distributed.algorithms.join import Join, Joinable

    class Wrapper(Joinable):
        join_device = join_process_group = None

        def __init__(self):
            super().__init__()

        def join_hook(self):
            return None

    wrapper = Wrapper()
    assert not private.has_uneven_inputs(wrapper)
    with pytest.raises(ValueError, match="process group"):  # it marks its wrappers first
        Join([wrapper])
    assert private.has_uneven_inputs(wrapper)
