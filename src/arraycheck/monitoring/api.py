"""The public `monitor` and `Monitor`."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from ..adapters import libraries
from ..adapters.compilers import uncompiled
from ..reporting import steps
from ..reporting.errors import NonFiniteError
from ..reporting.options import resolve
from ..tracing.session import is_replaying
from . import alerts
from .alerts import Alert
from .observing import Observer, not_torch
from .outputs import Outputs, sink_of
from .run import Raised, Run

if TYPE_CHECKING:
    from .torch.training import Training

T = TypeVar("T")


def monitor(
    model: Any = None,
    optimizer: Any = None,
    *,
    scaler: Any = None,
    on_failure: Literal["raise", "skip"] = "raise",
    every: int = 10,
    log: Any = None,
) -> "Monitor":
    """Watch a training run: keep NaN and Inf out of its weights, and warn of trouble ahead.

    With a PyTorch model and optimizer, the loop needs no other change. For any other library, pass
    neither, and give each step's results to `Monitor.observe`. In a job of several processes, every
    rank must have a monitor.

    Parameters
    ----------
    model : torch.nn.Module, optional
        The model, or a list or dict of them. It may be wrapped by DDP, FSDP2 or `torch.compile`.
    optimizer : torch.optim.Optimizer, optional
        The optimizer, or a list of them. Any other that steps these parameters is attached too.
    scaler : torch.amp.GradScaler, optional
        The loss scaler, whose own overflows are then no failure. Accelerate's is found by itself.
    on_failure : str
        For a loss or gradient that is not finite: ``"raise"``, or ``"skip"`` to count the step and
        go on. The update is dropped in either case.
    every : int
        The steps between the costlier figures: those of each activation, weight and gradient.
    log : object or callable, optional
        Where each step's scalars go: an object with ``add_scalar``, such as TensorBoard's
        ``SummaryWriter``, or a function of ``(scalars, step)``, such as ``wandb.log``.

    Returns
    -------
    Monitor
        It is at work already. It stays so until it is closed, or neither it nor an optimizer of its
        own is referred to.

    Raises
    ------
    TypeError
        If `model`, `optimizer`, `scaler` or `log` is of another kind.
    ValueError
        If `on_failure` or `every` is not valid.

    Examples
    --------
    >>> import arraycheck as ac
    >>> monitor = ac.monitor()
    >>> monitor.observe(loss=0.7)
    >>> try:
    ...     monitor.observe(loss=float("nan"))
    ... except ac.NonFiniteError as error:
    ...     print(error.step)
    1
    """
    if on_failure not in ("raise", "skip"):
        msg = f"on_failure must be 'raise' or 'skip', not {on_failure!r}"
        raise ValueError(msg)
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        msg = f"every must be a positive number of steps, not {every!r}"
        raise ValueError(msg)
    run = Run(Outputs(sink_of(log)), raises=on_failure == "raise", every=operator.index(every))
    is_off, training = resolve(None).is_off, None
    if not (model is None and optimizer is None and scaler is None):
        given = next(x for x in (model, optimizer, scaler) if x is not None)
        if "torch" not in sys.modules:
            raise not_torch(given)
        if problem := libraries.too_old("torch"):
            raise RuntimeError(problem)
        from .torch.arguments import validate
        from .torch.training import Training

        arguments = validate(model, optimizer, scaler)
        training = None if is_off else Training(run, *arguments)
    return Monitor(run, training, is_off=is_off)


class Monitor:
    """The watchdog of one training run. `monitor` makes these; the constructor is not public.

    It is a context manager, which closes it at the end of the block.

    Examples
    --------
    >>> import arraycheck as ac
    >>> with ac.monitor(on_failure="skip") as monitor:
    ...     for loss in [0.9, float("inf"), 0.8]:
    ...         monitor.observe(loss=loss)
    >>> monitor.step, monitor.skipped
    (3, 1)
    """

    __module__ = "arraycheck"

    def __init__(self, run: Run, training: "Training | None", *, is_off: bool) -> None:
        self._run, self._training, self._is_off = run, training, is_off
        self._observer = Observer(run)
        self._is_closed = False

    @property
    def alerts(self) -> list[Alert]:
        """Every alert so far, oldest first. Reading it waits for the steps that were observed."""
        self._observer.wait()
        return list(self._run.alerts)

    @property
    def step(self) -> int:
        """The number of the step that is under way, or that comes next. It may be set."""
        return self._run.step

    @step.setter
    def step(self, number: int) -> None:
        self._run.step = operator.index(number)

    @property
    def skipped(self) -> int:
        """How many steps have failed. Those that a loss scaler skips are not among them."""
        self._observer.wait()
        return self._run.skipped

    def steps(self, loader: Iterable[T]) -> Iterable[T]:
        """Give the batches of a loader, so that a step that fails can be run again for its line.

        After a failure, the loop is given that step's batches a second time, and its body runs on
        a tape with no update. Schedulers, the scaler, buffers and the random state are put back
        afterwards. Anything else that the body does is done twice, and an `enumerate` around this
        counts the extra batches. Under ``"skip"``, use `track` if the loop cannot bear that.

        Parameters
        ----------
        loader : iterable
            The batches, or micro-batches.

        Returns
        -------
        iterable
            The same batches. It has the length and the attributes of `loader`, and can be gone
            through as often.

        Raises
        ------
        NonFiniteError
            From the loop, in place of the batch after a step that failed.

        Examples
        --------
        >>> import arraycheck as ac
        >>> list(ac.monitor().steps(["a", "b"]))
        ['a', 'b']
        """
        self._require_open()
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            msg = f"steps takes an iterable of batches, not a {type(loader).__name__}"
            raise TypeError(msg)
        kind = _SizedSteps if isinstance(loader, Sized) else _Steps
        return kind(self._each, loader)

    def _each(self, loader: Iterable[T]) -> Iterator[T]:
        if self._training is not None:
            yield from self._training.steps(loader)
            return
        for batch in loader:
            self._observer.batch = batch
            yield batch
        self._observer.batch = None
        self.flush()

    @uncompiled
    def track(self, batch: T, rerun: Callable[[T], object]) -> None:
        """Say which micro-batch is about to run, where the loop is not yours to give to `steps`.

        If its step fails, the next `flush` or `track` runs it again by `rerun`, and then reports.

        Parameters
        ----------
        batch : object
            The micro-batch.
        rerun : callable
            A function of the batch that runs its forward and its backward pass.

        Raises
        ------
        NonFiniteError
            If the step before has failed and has not been raised.
        TypeError
            If `rerun` is not callable, or the monitor has no PyTorch model or optimizer.

        Examples
        --------
        ```python
        monitor.track(batch, lambda batch: model(**batch).loss.backward())
        ```
        """
        self._require_open()
        if not callable(rerun):
            msg = f"rerun must be a function of the batch, not a {type(rerun).__name__}"
            raise TypeError(msg)
        if self._training is not None:
            self._training.track(batch, None, rerun)
        elif not self._is_off:
            msg = "track needs a monitor of a PyTorch model; elsewhere, guard finds the line"
            raise TypeError(msg)

    @uncompiled
    def observe(self, **named: Any) -> None:
        """Record one step of any library. With an optimizer, add to the current step instead.

        Everything that is passed is checked. JAX's arrays are not waited for, so their failure is
        raised by a later call, with the number of its own step.

        Parameters
        ----------
        **named : array or number or tree
            Such as ``loss=loss, grads=grads, params=params``. What is named like ``loss``,
            ``grads`` or ``grad_norm`` is watched for spikes, and every array for growth.

        Raises
        ------
        NonFiniteError
            With ``on_failure="raise"``, if this or an earlier step holds a NaN or Inf.
        TypeError
            If there is no array, or something does not hold numbers, or this is inside `jax.jit`.

        Examples
        --------
        >>> import arraycheck as ac, numpy as np
        >>> monitor = ac.monitor(log=print)
        >>> monitor.observe(loss=0.5, grads={"w": np.array([3.0, 4.0])})  # doctest: +ELLIPSIS
        {'arraycheck/loss': 0.5, 'arraycheck/grad_norm': 5.0, ...} 0
        """
        self._require_open()
        training = self._training
        if self._is_off or is_replaying.get():
            return
        if training is None:
            self._observer.observe(named)
        elif training.has_optimizer():
            training.observe(named)
        else:
            gradients = training.take_gradients()
            self._observer.observe({"grads": gradients} | named)

    @uncompiled
    def flush(self) -> None:
        """Wait for the steps that were observed, and report any failure that is outstanding.

        Raises
        ------
        NonFiniteError
            If a step has failed and has not been raised.

        Examples
        --------
        >>> import arraycheck as ac
        >>> monitor = ac.monitor()
        >>> monitor.observe(loss=0.5)
        >>> monitor.flush()  # all that has been observed is sound
        """
        self._observer.wait()
        if self._training is not None:
            self._training.flush()
        self._run.raise_held()

    def close(self) -> None:
        """Do as `flush` does, check the weights, and remove every hook. The alerts stay.

        Raises
        ------
        NonFiniteError
            If a step has failed and has not been raised.

        Examples
        --------
        >>> import arraycheck as ac
        >>> ac.monitor().close()
        """
        self._close(is_alone=False)

    def _close(self, *, is_alone: bool) -> None:
        training, self._training, self._is_closed = self._training, None, True
        if training is not None:
            training.close(is_alone=is_alone)
        self.flush()

    def state_dict(self) -> dict[str, Any]:
        """Return the counts and the history that the rules go by, to be saved with a checkpoint.

        Returns
        -------
        dict
            It has only the types that JSON has, and does not grow with the run.

        Examples
        --------
        >>> import arraycheck as ac
        >>> first, resumed = ac.monitor(), ac.monitor()
        >>> first.observe(loss=0.5)
        >>> resumed.load_state_dict(first.state_dict())
        >>> resumed.step
        1
        """
        self._observer.wait()
        return self._run.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint.

        Parameters
        ----------
        state : dict
            What `state_dict` returned.

        Raises
        ------
        ValueError
            If it is anything else. The monitor is then as it was.

        Examples
        --------
        >>> import arraycheck as ac
        >>> ac.monitor().load_state_dict(ac.monitor().state_dict())
        """
        self._observer.wait()
        self._run.restore(state)

    def _require_open(self) -> None:
        if self._is_closed:
            msg = "this monitor has been closed, and checks nothing; make another"
            raise ValueError(msg)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # An error may be this rank's alone, so after one there must be no collective.
            self._close(is_alone=error is not None)
        except NonFiniteError as earlier:
            if error is None or isinstance(error, Exception):
                raise  # the failure came first, and may well be the cause
            error.add_note(f"arraycheck: {earlier}")
        if isinstance(error, NonFiniteError) and error.step is None:  # from `guard` or a check
            error.step, error.rank = self.step, steps.rank()
            error.add_note(f"It was raised in step {self.step} of the monitored run.")
            what = f"{alerts.heading(self.step, error.rank)}: {str(error).splitlines()[0]}"
            name = error.origin.name if error.origin else None
            alert = Alert(alerts.NON_FINITE, self.step, name, error.rank, what, error.origin)
            self._run.add(alert, shown=False)

    def __repr__(self) -> str:
        counts = f"step={self.step}, skipped={self._run.skipped}, alerts={len(self._run.alerts)}"
        return f"Monitor({counts}{', closed' if self._is_closed else ''})"


class _Steps(Generic[T]):
    """What `Monitor.steps` returns."""

    def __init__(self, each: Callable[[Iterable[T]], Iterator[T]], loader: Any) -> None:
        self._each, self._loader = each, loader
        self._started: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return _Batches(self._each(self._loader))

    def __next__(self) -> T:
        self._started = self._started or iter(self)
        return next(self._started)

    def __getattr__(self, name: str) -> Any:
        """Give the loader's attributes, such as its sampler."""
        return getattr(vars(self).get("_loader"), name)


class _Batches(Iterator[T]):
    """One pass through a loader, which can go on after it has raised a failure."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items

    def __next__(self) -> T:
        item = next(self._items)
        if isinstance(item, Raised):
            del self  # or the traceback would keep the loader's workers alive
            raise item.error
        return item


class _SizedSteps(_Steps[T]):
    def __len__(self) -> int:
        return len(self._loader)
