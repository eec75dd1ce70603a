"""Any process: switches the cache on, and in the pytest process tidies and reports at the end."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from .. import _frameworks
from .._config import state
from .._frameworks.base import when_imported
from .._process import spawned_children
from . import processor
from .store import Store

_FROM_A_WORKER = "xla-isolate::cache"
_stores: list[Store] = []  # a test may run pytest in its own process


@functools.cache
def _watch_for_jax() -> None:
    when_imported("jax", functools.partial(_patch_jax, processor.of_this_host()))


def _patch_jax(cpu: str) -> None:
    jax = _frameworks.by_module("jax")
    try:
        from .jax_programs import JaxPrograms

        JaxPrograms(lambda: _stores[-1] if _stores else None, cpu)
    except Exception as error:  # raised here, it would fail the user's import
        jax.compiling[f"not used: it does not work with {jax.release()}: {error}"] += 1


def _use(store: Store) -> None:
    _stores.append(store)
    _watch_for_jax()


class Cache:
    """The plugin for ``--xla-cache``. Making it raises UsageError for an unusable directory."""

    def __init__(self, config: pytest.Config, directory: str) -> None:
        self._config = config
        self._store = store = Store(directory, config.stash[state.OPTIONS].cache_size)
        if not state.is_a_test_process(config):
            try:
                store.prepare()
            except OSError as error:
                raise pytest.UsageError(f"--xla-cache={directory}: {error}") from None
        _use(store)
        stack = contextlib.ExitStack()
        stack.callback(_stores.remove, store)
        stack.enter_context(spawned_children.calling("cache", _use, lambda: (store,)))
        config.add_cleanup(stack.close)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return str(collection_path) == self._store.folder or None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._tally.update(getattr(node, "workeroutput", {}).pop(_FROM_A_WORKER, {}))

    @property
    def _tally(self) -> Counter[str]:
        return self._config.stash.setdefault(state.COMPILING, Counter())

    def pytest_sessionfinish(self) -> None:
        if state.is_a_test_process(self._config):
            return
        own = dict(_frameworks.take_compiling())  # for the tests that are not isolated
        if state.is_an_xdist_worker(self._config):
            vars(self._config)["workeroutput"][_FROM_A_WORKER] = own
        else:
            self._tally.update(own)
            self._store.sweep()
            self._store.trim()

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        is_its_own = not (state.is_a_test_process(self._config) or self._config.option.collectonly)
        for line, stands_out in self._lines() if is_its_own else ():
            terminalreporter.write_line(f"xla-isolate: {line}", yellow=stands_out)

    def _lines(self) -> Iterator[tuple[str, bool]]:
        tally, directory = self._tally, self._store.directory
        yield (
            f"compile cache: {tally['hits']:,} hits, {tally['misses']:,} misses in {directory}",
            False,
        )
        for name, count in tally.most_common():
            kind, _, why = name.partition(": ")
            if kind == "not used":
                yield f"--xla-cache is not used: {why}", True
            elif why:
                yield f"compile cache: {count:,} {kind} ({why})", kind == "not written"
        if tally["torch_xla"]:
            yield "--xla-cache is not used for torch_xla: it keeps only JAX's programs", True
