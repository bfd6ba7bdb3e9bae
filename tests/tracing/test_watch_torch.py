"""`watch` on PyTorch."""

import copy

import pytest

import arraycheck as ac

from support.origins import failure, logged, marked_line

pytestmark = pytest.mark.needs("torch")


@pytest.mark.parametrize("mask", ["boolean", "additive", "by hand"])
def test_a_causal_transformer_trains_unchanged(torch, mask):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.register_buffer("mask", torch.nn.Transformer.generate_square_subsequent_mask(5))

        def forward(self, x):
            if mask == "by hand":
                scores = x @ x.mT
                scores.masked_fill_(self.mask < 0, float("-inf"))
                scores += torch.full((5, 5), float("-inf")).triu(1)
                scores /= 2
                return self.layer(scores.log_softmax(-1).exp() @ x)
            return self.layer(x, self.mask if mask == "additive" else self.mask < 0)

    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.randn(2, 5, 8)).square().mean().backward()
            optimizer.step()
        return [*model.parameters(), *(p.grad for p in model.parameters())]

    model = Model()
    plain = train(copy.deepcopy(model))
    with ac.watch() as w:
        watched = train(model)
    assert all(map(torch.equal, plain, watched))
    assert w.op_counts["addcdiv_", "float32"] == 2 * len(list(model.parameters()))


def test_phases_modules_and_lines(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.nn.Tanh())

    def step(x):
        loss = model(x).sum()  # FORWARD
        loss.backward()
        torch.optim.SGD(model.parameters()).step()  # STEP

    records = logged(tmp_path, step, torch.ones(1, 2), level="all")
    seen = {(r.op, r.name, r.phase, r.lineno) for r in records}
    forward = marked_line("FORWARD")
    assert seen >= {
        ("addmm", "0.0", "forward", forward),
        ("tanh_backward", "1", "backward", forward),
        ("mm", "0.0", "backward", forward),
        ("add_", "optimizer", "forward", marked_line("STEP")),
    }


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "0"}, {"0.0", "0.1"}),
        ({"include": "Tanh"}, {"0.1"}),
        ({"include": "aten.addmm", "exclude": "0.*"}, {"head"}),
    ],
)
def test_modules_are_selected_by_path_or_class(torch, tmp_path, options, names):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()))
    model.add_module("head", torch.nn.Linear(2, 2))
    records = logged(tmp_path, model, torch.ones(1, 2), level="all", **options)
    assert {record.name for record in records} == names


def test_a_failure_in_the_backward_pass_and_after_it(torch):
    x = torch.zeros(1, requires_grad=True)
    watch = ac.watch().start()
    y = x.sqrt()  # ORIGIN
    error = failure(y.backward)
    watch.stop()
    assert f"backward pass), checked at {__file__}:{marked_line()}" in str(error)
    assert (x / x).isnan()  # no longer watched


def test_uninitialised_memory_and_views_raise_no_alarm(torch, tmp_path):
    def f(x, poisoned):
        poisoned.T[1:].unsqueeze(0)
        torch.use_deterministic_algorithms(True)  # which fills it with NaN
        try:
            out = torch.empty(3, 2).to(torch.float64)
        finally:
            torch.use_deterministic_algorithms(False)
        out[0] = x
        out[[1]] = x.double()
        out.index_copy_(0, torch.tensor([2]), x[None].double())
        return out * 2

    poisoned = torch.full((2, 2), float("nan"))
    assert logged(tmp_path, f, torch.ones(2), poisoned) == []
    assert logged(tmp_path, f, poisoned[0], poisoned)[0].lineno > f.__code__.co_firstlineno + 6


def test_scratch_outputs_raise_no_alarm(torch):
    torch.manual_seed(0)
    logits = torch.randn(6, 2, 4, requires_grad=True)
    with ac.watch():
        targets = torch.tensor([[1, 2], [3, 3]])
        torch.nn.functional.ctc_loss(logits.log_softmax(2), targets, [6, 5], [2, 1]).backward()
    assert logits.grad.isfinite().all()


def test_of_a_batch_of_operations_only_the_failing_ones_operands_are_dumped(torch, tmp_path):
    ones = torch.ones(1)
    with ac.options(dump_dir=tmp_path):
        failure(ac.watch(torch._foreach_div), [ones, ones * 3], [ones, ones * 0])
    saved = {name: x.tolist() for name, x in ac.load(next(tmp_path.glob("dump-*"))).items()}
    assert saved == {"output": [float("inf")], "input.0": [3], "input.1": [0]}


def test_an_operand_that_is_overwritten_is_dumped_as_it_was(torch, tmp_path):
    with ac.options(dump_dir=tmp_path):
        failure(ac.watch(torch.Tensor.log_), torch.tensor([-2.0]))
    assert ac.load(next(tmp_path.glob("dump-*")))["input.0"].tolist() == [-2]


def test_options_that_are_set_inside_apply(torch, tmp_path):
    with ac.watch(), ac.options(level="report", output_dir=tmp_path):
        torch.zeros(1).log()
    assert len(ac.read_log(tmp_path)) == 1


def test_what_has_no_values_is_a_warning(torch):
    with pytest.warns(RuntimeWarning, match="meta tensors have no values"), ac.watch():
        torch.ones(2, device="meta")


def test_checks_and_probes_inside(torch):
    x = torch.ones(2, requires_grad=True)
    with ac.watch():
        ac.probe(x * 2).sum().backward()
        assert ac.check(x.grad).max == 2


def test_a_model_that_is_made_inside_is_checked_as_any_other(torch):
    def step():
        model = torch.nn.Linear(2, 1)
        (model(torch.ones(2)).sum() * 1e30).backward()
        torch.optim.SGD(model.parameters(), 1e30).step()

    assert "tensor=optimizer" in str(failure(ac.watch(step)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_higher_derivatives_and_torchscript(torch):
    def second(x):
        (first,) = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
        return torch.autograd.grad((first * x).sum(), x)[0]

    x = torch.tensor([1.0, -2.0], requires_grad=True)
    assert ac.watch(second)(x).tolist() == [1, -1]
    assert ac.locate(torch.func.jacfwd(lambda x: x * 2))(x) is None
    script = torch.jit.trace(lambda x: x.log(), torch.ones(2))
    assert "op=log" in str(failure(ac.watch(script), x))
