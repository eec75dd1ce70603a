"""A test's process: keeps the errors that would otherwise never reach the test's report.

torch_xla runs a dataset and a step closure on threads of its own, which die quietly. And an
``except RuntimeError`` catches our ``CollectiveError``, where a TPU would hang. Nothing here raises
in the middle of a test, which could catch that too. The errors wait until its phase is over.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._errors import CollectiveError, OutlivedItsTest, names_a_collective_error
from ..base import when_imported
from . import closures

__tracebackhide__ = True

_CAUGHT = "This error was caught, which only pytest.raises(CollectiveError) may do."
_IN_A_LOADER = "This was raised in the thread of torch_xla's loader, which ended the epoch early."
_LOADERS = "torch_xla.distributed.parallel_loader"


@dataclass(eq=False)
class _Kept:
    """An error that nobody has reported or expected yet."""

    error: BaseException
    note: str
    thread: int = field(default_factory=threading.get_ident)
    was_caught: bool = False  # unittest then removes its traceback

    @property
    def was_raised(self) -> bool:
        """Whether this rank raised the error. It also constructs those meant for other ranks."""
        return self.was_caught or self.error.__traceback__ is not None


_kept: list[_Kept] = []
_lock = threading.Lock()


@functools.cache
def watch() -> None:
    """Begin to keep lost errors. Call this once torch_xla has been imported."""
    CollectiveError.observers.append(_keep_a_collectives)
    when_imported("pytest", _watch_pytest)
    when_imported("unittest", _watch_unittest)
    when_imported(_LOADERS, _watch_loaders)
    closures.watch()


def collect_closures(device: str | None, error: BaseException | None) -> BaseException | None:
    """Finish the closures of that device, or of all, and return the error to report."""
    is_skip = type(error).__name__ in ("Skipped", "SkipTest")
    lost = closures.finish(device, give_up=error is not None and not is_skip)
    return error if lost is None else _in_place_of(error, *lost)


def collect(error: BaseException | None, of_all_threads: bool = True) -> BaseException | None:
    """Return the error to report: the first that was lost, since ``error`` may follow from it."""
    with _lock:
        mine = [k for k in _kept if of_all_threads or k.thread == threading.get_ident()]
        for kept in {*mine, *(k for k in _kept if k.error is error)}:
            _kept.remove(kept)
    for kept in mine:
        if kept.error is error:
            break
        if kept.was_raised and not _was_handling(kept.error, error):
            return _in_place_of(error, kept.error, kept.note)
    return error


def forget() -> None:
    """Drop the errors that a fork has inherited from its parent."""
    _kept.clear()


def _was_handling(later: BaseException, error: BaseException | None) -> bool:
    context = later.__context__
    while context is not None and context is not error:
        context = context.__context__
    return context is not None


def _in_place_of(error: BaseException | None, lost: BaseException, note: str) -> BaseException:
    if error is not None and error is not lost:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        note += f"\nAfter that came {summary}"
    if isinstance(lost, CollectiveError):  # whose report may be its message alone
        lost.args = (f"{lost}\n{note}",)
    else:
        vars(lost).setdefault("__notes__", []).append(note)
    return lost


def _keep_a_collectives(error: CollectiveError) -> None:
    if not isinstance(error, OutlivedItsTest):  # which is not the present test's
        _kept.append(_Kept(error, _CAUGHT))


def _watch_pytest() -> None:
    def expected(block: Any) -> object:
        return getattr(block, "expected_exceptions", None) or block.expected_exception  # before 8.4

    _watch_blocks(type(sys.modules["pytest"].raises(Exception)), expected)


def _watch_unittest() -> None:
    block = sys.modules["unittest"].TestCase().assertRaises(Exception)  # noqa: PT027
    _watch_blocks(type(block), lambda block: block.expected)


def _watch_blocks(kind: Any, expected: Callable[[Any], object]) -> None:
    """Patch a class such as that of ``pytest.raises``, to excuse the errors that it expects."""
    original = kind.__exit__

    @functools.wraps(original)
    def leave(block: Any, cls: object, error: BaseException | None, traceback: object) -> Any:
        caught = original(block, cls, error, traceback)
        if caught and isinstance(error, CollectiveError):
            # A TPU refuses a bad argument too, so a test for both can only name RuntimeError.
            is_excused = names_a_collective_error(expected(block), error) or not error.says_where
            with _lock:
                for kept in [k for k in _kept if k.error is error]:
                    kept.was_caught = True
                    if is_excused:
                        _kept.remove(kept)
        return caught

    kind.__exit__ = leave


class _Batches:
    """Wraps the user's loader, and keeps the error that it raises in torch_xla's thread."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.errors: list[BaseException] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            for batch in self._loader:  # noqa: UP028, which would close the user's generator
                yield batch
        except GeneratorExit:
            raise
        except BaseException as error:
            self.errors.append(error)
            raise


def _watch_loaders() -> None:
    kind = sys.modules[_LOADERS].ParallelLoader
    if not isinstance(kind, type):  # a suite's mock
        return
    begin, next_item = vars(kind)["__init__"], vars(kind)["next_item"]

    @functools.wraps(begin)
    def watched_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        if args:
            args = (batches := _Batches(args[0]), *args[1:])
        else:
            batches = _Batches(None)
            for name in kwargs.keys() & {"cpu_loader", "loader"}:
                batches = kwargs[name] = _Batches(kwargs[name])
        self._xla_isolate_errors = batches.errors
        begin(self, *args, **kwargs)

    @functools.wraps(next_item)
    def watched_next_item(self: Any, *args: Any, **kwargs: Any) -> Any:
        item = next_item(self, *args, **kwargs)
        # Only now: how far the thread has read ahead of a loop that breaks is a matter of chance.
        if item is None and (errors := getattr(self, "_xla_isolate_errors", None)):
            _kept.append(_Kept(errors.pop(), _IN_A_LOADER))
        return item

    for name, method in ("__init__", watched_begin), ("next_item", watched_next_item):
        setattr(kind, name, method)
