"""What `monitor` costs a training step, beside the other ways to watch one, and its memory."""

import gc
import resource
import statistics
import subprocess
import sys
import time
import warnings

from timing import machine, race, row, section
from tracing import jax_step

import arraycheck as ac

EVERY = 10  # the default


def gpt2():
    """Time distilgpt2 on 4 sequences of 128 tokens."""
    import torch
    import transformers
    from transformers.debug_utils import DebugUnderflowOverflow

    transformers.logging.set_verbosity_error()
    tokens = torch.randint(50_000, (4, 128), generator=torch.manual_seed(0))

    def job(clips):
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

        def step(batch=tokens):
            model(batch, labels=batch, use_cache=False).loss.backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return model, optimizer, step

    for clips in (False, True):
        model, optimizer, step = job(clips)
        step()
        plain, monitored, state = [], [], ac.monitor().state_dict()
        # One model serves both, a step each in turn, so that they have the same memory.
        for _ in range(3 * EVERY):
            plain.append(seconds_of(step))
            with ac.monitor(model, optimizer) as monitor:
                monitor.load_state_dict(state)
                if clips:  # a new monitor has to see it once
                    monitor._training._recorder.changes_gradients = True
                batches = iter(monitor.steps([tokens]))
                monitored.append(seconds_of(lambda: step(next(batches))))  # noqa: B023
                state = monitor.state_dict()
        ratios = [a / b for a, b in zip(monitored, plain, strict=True)]
        usual = statistics.median(r for n, r in enumerate(ratios) if n % EVERY)
        sampled = statistics.median(ratios[::EVERY])
        what = "with clipping" if clips else "with no clipping"
        section(
            f"A distilgpt2 step of {statistics.median(plain):.2f} s, {what}.",
            "times the plain step",
        )
        row("`monitor`", (usual * (EVERY - 1) + sampled) / EVERY, 1.03)
        row("its every tenth step alone", sampled)

    def anomaly():
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
            step()

    other, _, debugged = job(True)
    DebugUnderflowOverflow(other)
    seconds = race({"plain": step, "anomaly": anomaly, "debugged": debugged}, 7)
    row("`detect_anomaly`", seconds["anomaly"] / seconds["plain"])
    row("`DebugUnderflowOverflow`", seconds["debugged"] / seconds["plain"])


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def host_time():
    """Time GPT-2's 148 tensors at a width at which only Python's share is left, as on a GPU."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)

    def ten_steps(is_monitored):
        config = transformers.GPT2Config(n_embd=4, n_head=1, vocab_size=8, n_positions=4)
        model, tokens = transformers.GPT2LMHeadModel(config), torch.ones(1, 4, dtype=int)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
        batches = [tokens] * EVERY
        loader = ac.monitor(model, optimizer).steps(batches) if is_monitored else batches

        def call():
            for batch in loader:
                model(batch, labels=batch, use_cache=False).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()

        return call

    # An open monitor looks at every backward pass, so the plain one is timed before it is made.
    plain = race({"plain": ten_steps(False)}, 31)["plain"]
    monitored = race({"monitored": ten_steps(True)}, 31)["monitored"]
    section("GPT-2's modules with almost no values, with clipping.", "ms a step")
    row("the step", plain / EVERY * 1e3)
    row("added by `monitor`", (monitored - plain) / EVERY * 1e3)


def in_jax():
    import jax

    step, start, tokens = jax_step()
    step = jax.jit(step)

    def ten_steps(observe):
        def call():
            state = start
            for _ in range(EVERY):
                state, loss = step(state, tokens)
                observe(loss, state[0])
            jax.block_until_ready(state)
            monitor.flush()

        return call

    monitor = ac.monitor()
    seconds = race(
        {
            "plain": ten_steps(lambda loss, params: None),
            "loss": ten_steps(lambda loss, params: monitor.observe(loss=loss)),
            "both": ten_steps(lambda loss, params: monitor.observe(loss=loss, params=params)),
        },
        21,
    )
    plain = seconds["plain"]
    section(f"A JAX transformer step of {plain / EVERY * 1e3:.0f} ms.", "times the plain step")
    row("`observe` of the loss", seconds["loss"] / plain)
    row("and of the weights", seconds["both"] / plain)


def memory():
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    monitor, sizes = ac.monitor(model, optimizer), []
    for steps in (10_000, 90_000):
        for x in monitor.steps(torch.randn(8, 4) for _ in range(steps)):
            (model(x) - x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        sizes.append((sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    section("From step 10,000 to step 100,000 of a tiny model.", "growth")
    row("Python's allocated blocks", sizes[1][0] - sizes[0][0])
    row("peak memory, kB", sizes[1][1] - sizes[0][1])


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]]()
        sys.exit()
    print(machine(), flush=True)
    for part in ("gpt2", "host_time", "in_jax", "memory"):
        subprocess.run([sys.executable, __file__, part], check=True)
