"""A test's process: sees the closures of ``xm.add_step_closure`` through to their end."""

import functools
import sys
from collections.abc import Callable
from typing import Any

__tracebackhide__ = True

_ASYNC = "This was raised in an asynchronous step closure."
_LATE = "This step closure was added after the last sync, so it ran as the test ended."
_ROUNDS = 4  # a closure may add another, or itself
_CHECK = 0.002  # seconds; the queue's own join() never returns after an error


def watch() -> None:
    """Keep what ``pytest.fail`` raises in an asynchronous closure, which torch_xla drops."""
    kind: Any = getattr(sys.modules.get("torch_xla.utils.closures"), "AsyncClosureHandler", None)
    if not isinstance(kind, type):
        return
    original = vars(kind)["run"]

    def call(handler: Any, closure: Callable[[], object]) -> None:
        try:
            closure()
        except Exception:
            raise
        except BaseException as error:
            _outcomes(handler).append(error)

    @functools.wraps(original)
    def run(handler: Any, closure: Callable[[], object]) -> Any:
        return original(handler, functools.partial(call, handler, closure))

    setattr(kind, "run", run)  # noqa: B010


def finish(device: str | None, give_up: bool) -> tuple[BaseException, str] | None:
    """Finish a device's closures, or all. Return the first error, with a note on its origin.

    No closure is left over for a later test. With ``give_up``, which is for a test that has failed,
    none is awaited or run.
    """
    contexts = getattr(sys.modules.get("torch_xla.core.xla_model"), "_DEVICE_CONTEXTS", None)
    found = None
    for name, context in list(contexts.items()) if isinstance(contexts, dict) else ():
        if device in (None, name):
            lost = _finish_one(context, give_up or found is not None)
            found = found or lost
    return found


def _finish_one(context: Any, give_up: bool) -> tuple[BaseException, str] | None:
    error = _finish_thread(context, give_up)
    found = None if error is None else (error, _ASYNC)
    # Without a sync, which would also run the collectives that no closure reads.
    for _ in range(_ROUNDS):
        late = _take_late(context)
        try:
            for closure in () if give_up or found else late:
                _run_alone(closure)
        except BaseException as raised:
            found = raised, _LATE
    _take_late(context)
    return found


def _run_alone(closure: Callable[[], object]) -> None:
    """Run a closure, unless it could hang by waiting for ranks that have no such closure."""
    from . import pending

    if not pending.could_wait_for_ranks(closure):
        closure()


def _finish_thread(context: Any, give_up: bool) -> BaseException | None:
    if (handler := getattr(context, "async_closure_handler", None)) is None:
        return None
    thread, waiting = handler._closure_event_loop, handler._closure_queue
    while not give_up and thread and thread.is_alive() and waiting.unfinished_tasks:
        thread.join(_CHECK)
    errors = [*_outcomes(handler), *handler._closure_exception.queue]
    if errors or waiting.unfinished_tasks:
        context.async_closure_handler = None  # the next sync makes another
        with waiting.mutex:
            left = list(waiting.queue)
            waiting.queue.clear()
        if not (errors or give_up) and len(left) == waiting.unfinished_tasks:
            # None has failed: they were queued just as the idle thread was leaving.
            try:
                for closure in left:
                    closure()
            except Exception as error:
                return error
            errors = _outcomes(handler)
    return errors[0] if errors else None


def _outcomes(handler: Any) -> list[BaseException]:
    outcomes: list[BaseException] = vars(handler).setdefault("_xla_isolate_outcomes", [])
    return outcomes


def _take_late(context: Any) -> list[Callable[[], object]]:
    taken = []
    for name in ("async_step_closures", "step_closures"):
        if waiting := getattr(context, name, None):
            taken += waiting
            setattr(context, name, [])
    return taken
