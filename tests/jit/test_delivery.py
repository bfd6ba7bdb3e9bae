"""How a failure, an option and a step cross the boundary of compiled code."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arraycheck as ac

from support.process import run_jax_job, run_python

pytestmark = pytest.mark.needs("jax")
GOOD, BAD = np.ones(4, np.float32), np.array([1, 1, -1, 1], np.float32)
MESSAGE = r"There are NAN or INF \(num_nan=1(.|\n)*first at \[2\](.|\n)*checked at .*test_delivery"


@pytest.fixture
def f(jax):
    return jax.jit(lambda x: ac.probe(jax.numpy.log(x), "y") + 1)


def test_on_one_device_the_result_raises_and_healthy_calls_work_again(jax, f):
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError, match=MESSAGE):
            f(BAD).block_until_ready()
        assert f(GOOD).tolist() == [1] * 4
        ac.flush()
        jax.effects_barrier()


def test_a_large_program_that_raised_at_its_call_is_not_raised_again(jax):
    # XLA runs the callback of such a program on a thread of its own.
    f = jax.jit(lambda x: (ac.probe(x @ x), jax.numpy.tanh(x @ x.T), jax.numpy.sin(x.T @ x)))
    bad = jax.numpy.full((700, 700), math.nan).block_until_ready()
    for _ in range(3):
        with pytest.raises(jax.errors.JaxRuntimeError, match="num_nan=490000"):
            f(bad)
        ac.flush()


@pytest.mark.parametrize("healthy_call_after", [False, True])
def test_a_queued_call_whose_result_is_dropped_still_fails(jax, f, healthy_call_after):
    slow = jax.jit(lambda m: BAD + 0 * (m @ m @ m @ m)[0, 0])
    big = jax.numpy.zeros((1500, 1500))
    f(slow(big) ** 2).block_until_ready()

    def run():
        f(slow(big))  # its input is not ready; JAX 0.10 then returns before the program runs
        if healthy_call_after:
            f(GOOD).block_until_ready()
        ac.flush()

    with pytest.raises((ac.NonFiniteError, jax.errors.JaxRuntimeError), match=MESSAGE):
        run()
    ac.flush()
    jax.effects_barrier()


@pytest.mark.parametrize("call", [ac.flush, ac.step, lambda: ac.check(1.0)])
def test_on_several_devices_the_next_call_raises_and_collectives_do_not_hang(jax, call, caplog):
    @jax.jit
    def f(x):
        for _ in range(3):
            x = ac.probe(jax.numpy.sqrt(x), "y") / x.sum()
        return x

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "i"), jax.P("i"))
    f(jax.device_put(BAD, sharding))
    with pytest.raises(ac.NonFiniteError, match="There are NAN or INF") as caught:
        call()
    assert caught.value.stats.name == "y"
    assert "2 more failed after it." in caught.value.__notes__
    assert caplog.text.count("There are NAN or INF") == 1
    f(jax.device_put(GOOD, sharding))
    call()


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("ac.flush()", 0)])
def test_a_process_that_never_saw_the_failure_exits_non_zero(tmp_path, ending, status):
    done = run_python(
        f"""
        import sys, arraycheck as ac, jax, numpy as np
        unclosed = open(sys.argv[1], "w")
        unclosed.write("kept")
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "i"), jax.P("i"))
        jax.jit(lambda x: ac.probe(x, "x"))(jax.device_put(np.full(4, np.nan), sharding))
        try:
            {ending or "pass"}
        except ac.NonFiniteError:
            pass
        """,
        tmp_path / "out",
        check=False,
    )
    assert done.returncode == status
    assert ("a failed check was never raised" in done.stderr) == bool(status)
    assert (tmp_path / "out").read_text() == "kept"


def test_options_reach_a_function_that_is_already_jitted(jax, f, tmp_path):
    f(GOOD)
    with ac.options(level="report", output_dir=tmp_path):
        f(BAD)
        with ThreadPoolExecutor() as pool, pytest.raises(jax.errors.JaxRuntimeError):
            pool.submit(lambda: f(BAD).block_until_ready()).result()
    ac.configure(level="all", output_dir=tmp_path)
    thread = threading.Thread(target=lambda: f(GOOD).block_until_ready())
    thread.start()
    thread.join()
    assert [r.ok for r in ac.read_log(tmp_path)] == [False, True]
    ac.configure(level="off")
    assert np.isnan(f(BAD)[2])


def test_at_off_a_probe_leaves_nothing_in_the_program(jax):
    def lowered(probe):
        return jax.jit(jax.grad(lambda x: probe(jax.numpy.log(x)).sum())).lower(GOOD).as_text()

    assert "callback" in lowered(ac.probe)
    with ac.options(level="off"):
        assert lowered(ac.probe) == lowered(lambda x: x)


@pytest.mark.parametrize("imports", ["arraycheck as ac, jax", "jax, arraycheck as ac"])
def test_a_function_is_compiled_once(imports):
    done = run_python(f"""
        import {imports}
        f = jax.jit(lambda x: print("traced") or ac.probe(x))
        for _ in range(3):
            f(1.0)
            ac.step()
    """)
    assert done.stdout == "traced\n"


def test_the_step_and_its_window_are_the_hosts_at_run_time(f, tmp_path):
    ac.configure(level="report", output_dir=tmp_path, steps=(2, 4))
    for _ in range(6):
        f(BAD)
        ac.step()
    assert [r.step for r in ac.read_log(tmp_path)] == [2, 3]


@pytest.mark.parametrize("level", ["report", "all"])
def test_the_offending_array_is_dumped_from_compiled_code(jax, tmp_path, level):
    f = jax.jit(lambda tree: ac.check(tree).ok)
    bad = np.array([[0x7FC1, 1], [0x8000, 0]], np.uint16).view(jax.numpy.bfloat16)
    ac.configure(level=level, dump_dir=tmp_path)
    assert f({"a": GOOD, "b": np.zeros_like(bad)})
    assert not f({"a": GOOD, "b": bad})
    ac.flush()
    (file,) = tmp_path.iterdir()
    assert {path: x.tobytes() for path, x in ac.load(file).items()} == {"b": bad.tobytes()}


def test_a_tracer_cannot_be_dumped(jax, tmp_path):
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(lambda x: ac.dump(x, tmp_path / "x.npy"))(GOOD)


def test_each_process_of_a_jax_job_has_its_own_file(tmp_path):
    program = """
        import arraycheck as ac
        ac.configure(level="all", output_dir=sys.argv[1])
        jax.jit(ac.probe)(1.0)
    """
    run_jax_job(program, tmp_path)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["worker_cpu.rank0", "worker_cpu.rank1"]


def test_blocks_of_tasks_that_end_out_of_order_leave_nothing_behind(jax, f):
    async def job():
        with ac.options(allow="-inf"):
            await asyncio.sleep(0.01)

    async def main():
        with ac.options(level="off"):
            task = asyncio.create_task(job())
            await asyncio.sleep(0)
        await task

    asyncio.run(main())
    with pytest.raises(jax.errors.JaxRuntimeError, match=MESSAGE):
        f(BAD).block_until_ready()


def test_flush_waits_for_what_another_thread_launched(jax):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "i"), jax.P("i"))
    big = jax.device_put(np.ones((1600, 1600), np.float32), sharding)
    slow = jax.jit(lambda m: ac.probe(jax.numpy.log(-(m @ m @ m)), "late"))
    with ThreadPoolExecutor() as pool:
        pool.submit(slow, big).result()
    with pytest.raises(ac.NonFiniteError, match="tensor=late"):
        ac.flush()


def test_a_forked_child_that_never_saw_the_failure_exits_non_zero():
    done = run_python("""
        import multiprocessing
        def work():
            import arraycheck as ac, jax, numpy as np
            sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "i"), jax.P("i"))
            jax.jit(ac.probe)(jax.device_put(np.full(4, np.nan), sharding))
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        print(child.exitcode)
    """)
    assert done.stdout == "1\n"
    assert "never raised" in done.stderr
