"""The pytest process: finds each test a template that is safe to fork for it.

The usual one is a fork of this process. Tests with ``env=``, and all tests once that one is
unsafe or lost, get a template that began as a new interpreter and collected only their files.
If that turns out unsafe too, each file gets its own, so a file that starts the runtime at import
slows down only itself.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from .._child.forks import prepare_template
from .._compat import terminal_descriptors
from .._hazards import Hazards
from .._process import forking
from .._process.handle import CannotFork, ForkServer
from .._settings.options import OPTIONS
from .._settings.per_test import Settings
from .interpreters import Interpreters

_MOST_LIVE = 4  # that began as interpreters; each holds a torch of its own
_LEAST_PATIENCE, _MOST_PATIENCE = 60.0, 180.0  # for one to start; between them, the deadline

_Key = tuple[object, tuple[Path, ...]]  # an env=, and files


class Templates:
    def __init__(
        self,
        session: pytest.Session,
        isolated: dict[pytest.Item, Settings],
        hazards: Hazards,
        for_ranks: bool,
    ) -> None:
        """Call this before any test has run: it forks the first template."""
        self._config = session.config
        self.interpreters = Interpreters(session.config, for_ranks)
        self.notes: dict[str, None] = {}
        self._scratch = ""
        # Two, in turn: while one's fork runs a test, the other forks for the next.
        self._twins: list[ForkServer] = []
        self._executor: ForkServer | None = None
        self._others: dict[_Key, ForkServer] = {}  # the least recently used first
        self._unfit: dict[_Key, str] = {}
        start = session.config.stash[OPTIONS].start
        self._forks = start != "fresh" and sys.platform == "linux"
        self._culprits = hazards.by_file if start == "auto" else {}
        files: dict[object, dict[Path, None]] = {}
        for item, settings in isolated.items():
            if not settings.fresh and item.path not in self._culprits:
                files.setdefault(settings.env, {})[item.path] = None
        self._files = {env: tuple(paths) for env, paths in files.items()}
        for hazard in self._culprits.values():
            self._note(f"the pytest process cannot be forked, which costs an import: {hazard}")
        forks = sum(
            not (each.env or each.fresh) and each.scope == "function" for each in isolated.values()
        )
        if self._forks and not self._culprits and () in self._files:
            prepare = functools.partial(prepare_template, session, for_ranks)
            inherited = forking.prepare(many_forks=forks >= forking.MANY)
            with contextlib.suppress(OSError):  # each test tries again, and fails with the cause
                for _ in range(2 if forks > 1 else 1):
                    self._twins.append(ForkServer.forked(self.scratch(), prepare, inherited))

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def scratch(self) -> str:
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="xla-isolate-")
        os.makedirs(self._scratch, 0o700, exist_ok=True)  # a test may have emptied $TMPDIR
        return self._scratch

    def to_fork(self, item: pytest.Item, settings: Settings) -> ForkServer | None:
        """None if the test needs a new interpreter. Raises OSError."""
        if not self._forks or settings.fresh:
            return None
        if not settings.env and (twin := self.twin()):
            return twin
        reason = self._culprits.get(None) or self._culprits.get(item.path)
        for files in () if reason else (self._files[settings.env], (item.path,)):
            key = settings.env, files
            if key not in self._unfit:
                try:
                    return self._other(key, settings)
                except CannotFork as error:
                    self._unfit[key] = str(error)
            reason = self._unfit[key]
        self._note(f"some tests start in new interpreters, which is much slower: {reason}")
        return None

    def twin(self, other_than: ForkServer | None = None) -> ForkServer | None:
        """An idle fork of this process as collection left it."""
        return next(
            (each for each in self._twins if each is not other_than and each.is_alive()), None
        )

    def is_twin(self, template: ForkServer) -> bool:
        return template in self._twins

    def to_execute(self) -> ForkServer:
        """One that can start a new interpreter. Raises OSError."""
        if self._executor is None or not self._executor.is_alive():
            if self._executor is not None:
                self._executor.close()
            # By now this process has run tests, so a copy of it is good for nothing more.
            self._executor = ForkServer.forked(
                self.scratch(), None, forking.prepare(many_forks=False)
            )
        return self._executor

    def _other(self, key: _Key, settings: Settings) -> ForkServer:
        template = self._others.pop(key, None)
        if template is None or not template.is_alive():
            if template is not None:
                template.close()
            if len(self._others) >= _MOST_LIVE:
                self._others.pop(next(iter(self._others))).close()
            template = ForkServer.executed(
                self.scratch(),
                self.interpreters.command(self.scratch(), key[1], as_template=True),
                self.interpreters.changes() | dict(settings.env),
                terminal_descriptors(self._config),
                min(max(settings.timeout or _MOST_PATIENCE, _LEAST_PATIENCE), _MOST_PATIENCE),
            )
        self._others[key] = template
        return template

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._scratch:
                stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            for template in filter(None, [*self._twins, self._executor, *self._others.values()]):
                stack.callback(template.close)
