"""Two gloo ranks under DDP and FSDP2. One job runs every case, since it is slow to start."""

import functools
import json
from pathlib import Path

import pytest

from support.process import run_gloo_job

pytestmark = pytest.mark.needs("torch")

JOB = """
import json, sys
sys.path.insert(0, sys.argv[1])
import arraycheck as ac
from support import training as kit
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

def make(kind):
    model, _ = kit.make()
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for part in (model.stem, model.gate, model):
            fully_shard(part, mesh=mesh)
    else:
        model = DDP(model, gradient_as_bucket_view=kind == "views", static_graph=kind == "static")
    return model, torch.optim.AdamW(model.parameters(), 1e-2)

def weights(model):
    whole = [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]
    return torch.cat([x.flatten() for x in whole]).tolist()

def describe(alert):
    line = alert.origin and alert.origin.lineno == kit.GATE_LINE and alert.origin.exact
    return [alert.step, alert.rank, alert.micro_batch, alert.rows, alert.name, line]

def loader(control=None, at=5):
    return kit.batches(8, [(at, [3], control)] if rank == 1 and control is not None else [], rank)

found = {}
for kind in ("ddp", "views", "static", "fsdp"):
    loop = {"accumulate": 1 if kind == "static" else 2, "clip": 0.5}
    job = make(kind)
    kit.train(*job, loader(), **loop)
    plain, job, logged = weights(job[0]), make(kind), []
    with ac.monitor(*job, log=lambda scalars, step: logged.append(scalars)) as monitor:
        collectives, gather = [], dist.all_gather
        dist.all_gather = lambda *a, **k: collectives.append(a[1].numel()) or gather(*a, **k)
        kit.train(*job, monitor.steps(loader()), **loop)
        dist.all_gather = gather
    found[kind] = {"same": weights(job[0]) == plain, "collectives": collectives, "logged": logged}
    for control in (kit.FORWARD, kit.BACKWARD):
        for with_steps in (False, True):
            for on_failure in ("raise", "skip"):
                job, text = make(kind), None
                with ac.monitor(*job, on_failure=on_failure) as monitor:
                    try:
                        batches = loader(control)
                        kit.train(*job, monitor.steps(batches) if with_steps else batches, **loop)
                    except ac.NonFiniteError as error:
                        text = [error.step, error.rank, str(error)]
                found[f"{kind} {control} {with_steps} {on_failure}"] = {
                    "alerts": [describe(alert) for alert in monitor.alerts],
                    "error": text,
                    "weights": weights(job[0]),
                    "updates": int(next(iter(job[1].state.values()))["step"]),
                }

model, optimizer = make("fsdp")
with ac.monitor(model, optimizer, on_failure="skip") as monitor:
    batches = loader()
    batches[1]["x"][6] = 3e38 * rank * model.stem.weight.full_tensor()[0].detach().sign()
    kit.train(model, optimizer, monitor.steps(batches[:2]))
found["weight"] = [[x.rank, x.rows, x.name, x.origin.op, x.origin.exact] for x in monitor.alerts]

model, optimizer = make("ddp")
with ac.monitor(model, optimizer, on_failure="skip") as monitor, Join([model]):
    kit.train(model, optimizer, monitor.steps(loader(kit.FORWARD, at=1)[: 3 + 2 * rank]))
found["join"] = [monitor.skipped, ac.all_finite(model)]

model, optimizer = make("ddp")
scaler = torch.amp.GradScaler("cpu")
with ac.monitor(model, optimizer, scaler=scaler) as monitor:
    batches = kit.batches(30, [(n, [3], kit.BACKWARD) for n in range(30) if rank == 1], rank)
    try:
        kit.train(model, optimizer, batches, scaler=scaler)
    except ac.NonFiniteError as error:
        found["scaler"] = [monitor.alerts[0].kind, error.step, error.rank]
print(json.dumps(found))
"""
KINDS = ["ddp", "views", "static", "fsdp"]


@functools.cache
def results():
    return [json.loads(done.stdout) for done in run_gloo_job(JOB, Path(__file__).parents[1])]


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_job_is_the_same_with_one_small_collective_in_each_step(kind):
    for found in results():
        assert found[kind]["same"]
        assert found[kind]["collectives"] == [6] * (8 if kind == "static" else 4)


@pytest.mark.parametrize("name", ["loss", "grad_norm"])
def test_every_rank_logs_the_figures_of_the_whole_job(name):
    curves = [
        [scalars[f"arraycheck/{name}"] for scalars in found[kind]["logged"]]
        for found in results()
        for kind in ("ddp", "fsdp")
    ]
    assert curves[:2] == curves[2:]
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)


@pytest.mark.parametrize("on_failure", ["raise", "skip"])
@pytest.mark.parametrize("with_steps", [False, True])
@pytest.mark.parametrize("control", [-1.0, 0.0], ids=["forward", "backward"])
@pytest.mark.parametrize("kind", KINDS)
def test_all_ranks_are_told_which_failed_first(kind, control, with_steps, on_failure):
    first, second = (found[f"{kind} {control} {with_steps} {on_failure}"] for found in results())
    assert first == second  # which a NaN in the weights would not be
    step, micro_batch, steps = (5, 0, 8) if kind == "static" else (2, 1, 4)
    [alert] = first["alerts"]
    assert alert[:3] == [step, 1, micro_batch]
    if with_steps or control:
        assert alert[3:] == [[3], "gate", True]
    else:
        assert alert[4] == "gate.gain"
    assert first["updates"] == (step if on_failure == "raise" else steps - 1)
    assert first["error"] is None if on_failure == "skip" else first["error"][:2] == [step, 1]


def test_an_operation_on_a_weight_that_fsdp_has_freed_since():
    assert [found["weight"] for found in results()] == [[[1, [6], "stem", "addmm", True]]] * 2


def test_ranks_with_uneven_inputs_do_not_wait_for_each_other():
    assert [found["join"] for found in results()] == [[1, True]] * 2


def test_a_scaler_s_ranks_are_told_too():
    assert [found["scaler"] for found in results()] == [["loss-scale", 18, 1]] * 2
