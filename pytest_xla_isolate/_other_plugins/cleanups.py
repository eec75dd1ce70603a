"""The pytest process under ``--xla-isolate=shared``: cleans up after the suite, before any test.

It loads the first conftest files, but none of their tests runs in it. At its exit, their cleanups
would overwrite the lasting process's results with empty ones, or choose the run's exit code.
"""

import atexit
import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from .._compat import mute
from .._fork_safety import descriptors
from . import copies, homes, refusals

_CLEANUPS = pytest.StashKey[contextlib.ExitStack]()
_UNCONFIGURED = pytest.StashKey[bool]()
_LEAVES = (
    "a pytest_unconfigure hook ends the process, which --xla-isolate=shared needs for the rest of"
    " the run. Remove its exit, or use --xla-isolate=all."
)


def note(config: pytest.Config) -> None:
    """Keep the suite's cleanups and exit handlers for ``unconfigure``."""
    if _CLEANUPS in config.stash:
        return
    cleanups = config.stash[_CLEANUPS] = contextlib.ExitStack()
    _note_exit_handlers(config, cleanups.enter_context(contextlib.ExitStack()))  # which come last
    _outlive_their_exits(config)

    def add_cleanup(func: Callable[[], None]) -> None:
        if copies.is_the_suites(_calling_module()):
            once = contextlib.ExitStack()
            once.callback(func)
            cleanups.callback(_call_early, func, once.close)
            func = once.close
        type(config).add_cleanup(config, func)

    vars(config)["add_cleanup"] = add_cleanup


def _calling_module() -> str:
    """The name of the module that has called the function which asks."""
    name: str = sys._getframe(2).f_globals.get("__name__", "")
    return name


def _call_early(func: object, call: Callable[[], object]) -> None:
    """A log stays open, since the terminal may write to it. A lock or a pipe would be awaited."""
    file = getattr(func, "__self__", None)
    with contextlib.suppress(OSError, ValueError):
        if type(file) is io.TextIOWrapper and func == file.close:
            mode = os.fstat(file.fileno()).st_mode
            if not descriptors.describe(file.fileno(), mode):
                return
    call()


class _ExitHandler:
    """An exit handler that runs once. ``atexit.unregister`` takes it for its function."""

    def __init__(self, func: Callable[..., object], call: Callable[[], object]) -> None:
        self._func = func
        self._calls = [call]

    def __call__(self) -> None:
        if self._calls:
            self._calls.pop()()

    def __eq__(self, other: object) -> bool:
        if is_unregistered := self._func == other:
            self._calls.clear()
        return is_unregistered


def _note_exit_handlers(config: pytest.Config, handlers: contextlib.ExitStack) -> None:
    real, patch = atexit.register, pytest.MonkeyPatch()

    def register(func: Any, /, *args: object, **kwargs: object) -> Any:
        if not copies.is_the_suites(_calling_module()):
            return real(func, *args, **kwargs)
        call: Any = sys.exit if func is os._exit else func  # the run must go on
        handler = real(_ExitHandler(func, lambda: call(*args, **kwargs)))
        handlers.callback(_call_early, func, handler)
        return func

    patch.setattr(atexit, "register", register)
    handlers.callback(patch.undo)
    config.add_cleanup(patch.undo)


def unconfigure(config: pytest.Config) -> None:
    """Unconfigure the plugins that go with the tests.

    A lasting process then finds their ports free, and its files are not overwritten later.
    """
    refusals.default_edits(config)
    config.stash[_UNCONFIGURED] = True
    atexit.register(setattr, os, "_exit", os._exit)  # for handlers from before ``note``
    report, patch = threading.excepthook, pytest.MonkeyPatch()
    patch.setattr(threading, "excepthook", lambda e: e.exc_type is _Outlived or report(e))
    config.add_cleanup(patch.undo)
    staying = homes.those_that_stay(config)
    try:
        config.pluginmanager.subset_hook_caller("pytest_unconfigure", staying)(config=config)
    except (SystemExit, pytest.exit.Exception):
        raise pytest.UsageError(_LEAVES) from None
    finally:
        mute(config, "pytest_unconfigure", lambda plugin: homes.goes_with_the_tests(config, plugin))
        del vars(config)["add_cleanup"]
        with contextlib.suppress(Exception, pytest.fail.Exception, SystemExit):  # no test ran here
            config.stash[_CLEANUPS].close()


class _Outlived(SystemExit):
    """What ``os._exit`` raises here. It is no error of its thread."""


def _outlive_their_exits(config: pytest.Config) -> None:
    """Have ``os._exit`` raise from ``unconfigure`` on. A hook or its watchdog would end the run."""
    pid, leave, patch = os.getpid(), os._exit, pytest.MonkeyPatch()

    def _exit(status: int) -> NoReturn:
        caller = copies.package_of(_calling_module())
        is_ours = os._exit is not leave and os.getpid() == pid and _UNCONFIGURED in config.stash
        if not is_ours or caller in (*homes.STAY, "execnet"):
            leave(status)
        raise _Outlived(status)

    patch.setattr(os, "_exit", _exit)  # already, since a conftest may import it by name
    config.add_cleanup(patch.undo)
