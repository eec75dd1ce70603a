"""A test's process: pdb, which among ranks goes to the first that asks for it."""

import contextlib
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from .._compat import allow_pdb_only_if
from .._model import events
from .fixtures import RUNTIME, THREAD
from .phases import COMMAND
from .reporter import EventReporter, Stop


class Debugger:
    """A plugin that lifts the deadlines at a prompt, and keeps two ranks from sharing one."""

    def __init__(self, config: pytest.Config, reporter: EventReporter) -> None:
        self._config = config
        self._reporter = reporter
        self._directory: str | None = None
        self._test = 0
        self._held: dict[int, int | None] = {}  # by test: the rank, where the process has several
        self._post_mortem: Any = None  # pytest's plugin for --pdb

    def share_the_terminal(self, directory: str) -> None:
        """Let only one rank have a prompt. ``directory`` is one that all ranks share."""
        self._directory = directory
        allow_pdb_only_if(self._claim_or_say_why_not)
        if self._config.pluginmanager.has_plugin("pdbinvoke"):
            self._post_mortem = self._config.pluginmanager.unregister(name="pdbinvoke")

    def _claim(self) -> bool:
        """Return whether this rank has the terminal. The first to ask keeps it for the test."""
        rank = getattr(THREAD, "rank", None)  # the main thread serves all of its process's
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{self._directory}/terminal-{self._test}")
            self._held[self._test] = rank
        if self._test not in self._held:
            return False
        if self._held[self._test] is None:
            self._held[self._test] = rank
        return rank in (None, self._held[self._test])

    def _claim_or_say_why_not(self) -> bool:
        if not (claimed := self._claim()):
            print(
                "xla-isolate: another rank has the debugger, so this one goes on", file=sys.stderr
            )
        return claimed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._test = item.stash[COMMAND].test[0]

    def pytest_enter_pdb(self, pdb: Any) -> None:
        interaction = pdb.interaction

        def announced(*arguments: Any) -> Any:  # also at a breakpoint that was set at the prompt
            self._reporter.send(events.Debugging())
            return interaction(*arguments)

        pdb.interaction = announced
        if self._directory is not None:
            rank = getattr(THREAD, "rank", self._config.stash[RUNTIME].ranks[0])
            pdb.prompt = f"rank {rank} {pdb.prompt}"

    def pytest_leave_pdb(self) -> None:
        self._reporter.send(events.Debugging(at_the_prompt=False))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and self._wants_a_post_mortem(call):
            self._reporter.send(events.Debugging())  # before the report has the ranks stopped
        return report

    def pytest_exception_interact(
        self, node: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        if self._wants_a_post_mortem(call):
            self._post_mortem.pytest_exception_interact(node, call, report)

    def _wants_a_post_mortem(self, call: pytest.CallInfo[None]) -> bool:
        if self._post_mortem is None or call.excinfo is None:
            return False
        return not isinstance(call.excinfo.value, Stop) and self._claim()
