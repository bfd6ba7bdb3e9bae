"""A real model through the fused kernel with no CuPy: what a step asks of the emulated GPU."""

import copy
import math

import pytest

import arraycheck as ac

from support import oracle
from support.accelerators import gpt2
from support.origins import expect, failure

pytestmark = pytest.mark.needs("bindings")


def train(model, optimizer, tokens):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def test_a_model_is_one_launch_and_one_wait(torch, posing, emulator):
    model, _, _ = gpt2(torch)
    ac.check(model)
    emulator.calls.clear()
    s = ac.check(model)
    assert [call.what for call in emulator.calls] == ["upload", "launch", "wait"]
    assert (s.kernel, s.device, len(s.leaves)) == ("cuda", "gpu:0", 28)
    for path, weight in model.named_parameters():
        oracle.assert_matches(s.leaves[path], weight.detach().numpy())
    model.transformer.h[1].mlp.c_fc.weight.data[3, 9] = math.nan
    assert "h.1.mlp.c_fc.weight: float32[16, 64] gpu:0 | 1 NaN, first at [3, 9]" in str(
        failure(ac.check, model)
    )


def test_a_guarded_step_is_one_launch_and_names_the_line(torch, posing, emulator):
    model, optimizer, tokens = gpt2(torch, layers=1)

    @ac.guard
    def gradients(tokens, temperature):
        logits = model(tokens).logits / temperature  # ORIGIN
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        return loss.detach(), [weight.grad for weight in model.parameters()]

    for _ in range(2):
        optimizer.zero_grad()
        emulator.calls.clear()
        gradients(tokens, 1.0)
        optimizer.step()
    assert [call.what for call in emulator.calls] == ["upload", "launch", "wait"]
    assert posing.copies_to_host == 0
    optimizer.zero_grad()
    error = failure(gradients, tokens, 0.0)
    assert (error.stats.kernel, expect(error.origin).op) == ("cuda", "div")


@pytest.mark.parametrize("options", [{"level": "report"}, {"wait": False}], ids=str)
def test_a_watched_step_waits_once_at_its_end(torch, posing, emulator, tmp_path, options):
    model, optimizer, tokens = gpt2(torch, layers=1)
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    ac.stats(torch.ones(1))
    emulator.calls.clear()
    ac.configure(output_dir=tmp_path / "logs", **options)
    torch.manual_seed(1)
    with ac.watch() as watch:
        train(model, optimizer, tokens)
        ac.step()
        assert emulator.count("wait") == 0
    assert (emulator.count("wait"), posing.copies_to_host) == (1, 0)
    assert 100 < emulator.count("launch") < watch.op_counts.total()
    assert not (tmp_path / "logs").exists()
    torch.manual_seed(1)
    train(twin, twins_optimizer, tokens)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


@pytest.mark.parametrize("level", ["abort", "report"])
def test_masked_attention_scores_stay_on_the_device(torch, posing, level):
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    x, mask = torch.randn(2, 5, 8), torch.nn.Transformer.generate_square_subsequent_mask(5)
    with ac.watch(level=level) as watch:
        layer(x, x, x, attn_mask=mask)[0].sum().backward()
    assert (watch.op_counts["baddbmm", "float32"], posing.copies_to_host) == (1, 0)


def test_a_batch_of_operations_is_one_launch_and_one_wait_at_abort(torch, posing, emulator):
    tensors = [torch.ones(3) for _ in range(50)]
    ac.stats(tensors)
    emulator.calls.clear()
    with ac.watch():
        torch._foreach_mul_(tensors, 2)
    assert (emulator.count("launch"), emulator.count("wait")) == (1, 1)


def test_results_are_acted_on_as_they_arrive(torch, posing, emulator, tmp_path):
    ac.stats(torch.ones(1))
    emulator.calls.clear()
    ac.configure(level="report", output_dir=tmp_path)
    for _ in range(3000):  # more than one workspace holds
        ac.probe(torch.ones(1))
    ac.probe(torch.zeros(1).log())
    assert not list(tmp_path.iterdir())
    emulator.catch_up()
    ac.step()
    assert (len(list(tmp_path.iterdir())), emulator.count("wait")) == (1, 0)
    assert emulator.count("malloc") <= 4


@pytest.mark.parametrize("level", ["abort", "report"])
def test_a_copy_to_the_host_is_not_read_before_it_arrives(
    torch, posing, monkeypatch, tmp_path, level
):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Stream(TorchDispatchMode):
        """It holds a non-blocking copy back until it is synchronized."""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.copy_.default:
                return function(*args, **(kwargs or {}))
            self.synchronize = lambda: args[0].copy_(args[1])
            return args[0]

    host, x = posing.on_host(torch.full((3,), math.nan, dtype=torch.float16)), torch.ones(3)
    with Stream() as stream, ac.options(level=level, output_dir=tmp_path):
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: stream)
        with ac.watch():
            host.copy_(x, non_blocking=True)
        assert not list(tmp_path.iterdir())
        host.fill_(math.nan)
        origin = ac.locate(lambda x: host.copy_(x * 1e6, non_blocking=True))(x)
        assert (origin.op, "overflow" in origin.reason) == ("copy_", True)
        with ac.watch(level="report"):
            host.copy_(x * 1e6, non_blocking=True)
    assert [(record.op, record.num_inf) for record in ac.read_log(tmp_path)] == [("copy_", 3)]


def test_the_shards_of_fsdp_are_not_waited_for(torch, posing, emulator, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = torch.distributed
    job.init_process_group("gloo", store=job.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        assert ac.check(model).kernel == "cuda"
        emulator.calls.clear()
        with ac.options(level="report", output_dir=tmp_path), ac.watch():
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            assert (emulator.count("wait"), emulator.count("launch") > 10) == (0, True)
    finally:
        job.destroy_process_group()
    assert not list(tmp_path.iterdir())


def test_a_monitored_step_has_a_fixed_number_of_launches_and_one_wait(torch, posing, emulator):
    def calls(layers):
        model, optimizer, tokens = gpt2(torch, layers)
        found = []
        with ac.monitor(model, optimizer, every=2):
            for _ in range(2):
                emulator.calls.clear()
                train(model, optimizer, tokens)
                found.append([call.what for call in emulator.calls if call.what != "upload"])
            model.lm_head.weight.grad[1, 2] = math.nan
            assert failure(optimizer.step).stats.kernel == "cuda"
        return found

    calls(1)  # the kernel tests itself
    sampled, usual = calls(1)
    assert calls(2) == [sampled, usual]
    assert (usual, sampled) == (["launch"] * 2 + ["wait"], ["launch"] * 5 + ["wait"])
