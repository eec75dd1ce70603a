"""The pytest process: this host's part in the tests that span a pod."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable

import pytest

from .. import _events
from .._devices import discovery
from .._pod import decisions
from .._pod.line import Message
from .._pod.pod import Broken, Pod, Slice
from .._report import known_errors, reports
from .._report.attempt import Attempt
from .._report.causes import Failed, Hung, Unfinished
from .._report.facts import Facts
from .._report.verdict import Verdict
from .._settings.options import OPTIONS
from .._settings.per_test import Settings
from .devices import Allotment
from .watch import TO_SKIP_ALIKE

_MAX_TEXT = 100_000
_WORLD = "pod-world-"


class CalledOff(Exception):
    """Another host cannot start this test."""


class PodMember:
    def __init__(
        self,
        config: pytest.Config,
        isolated: dict[pytest.Item, Settings],
        scratch: Callable[[], str],
    ) -> None:
        """Opens the lines to the other hosts, and waits for none."""
        options = config.stash[OPTIONS]
        assert options.pod_index is not None
        self.slice = Slice(options.pod, options.pod_index, options.pod_port, options.pod_timeout)
        # A host may have to wait that long for its own device.
        self._patience = options.lock_timeout + self.slice.arrival_limit
        self._scratch = scratch
        self._world: str | None = None
        self.problem: str | None = None
        try:
            self.pod = Pod(self.slice)
        except ImportError as error:
            raise pytest.UsageError(
                f"the hosts of a pod meet on torch's TCPStore: {error}"
            ) from None
        except (OSError, RuntimeError) as error:
            where = f"{options.pod[0]}, port {options.pod_port}"
            raise pytest.UsageError(
                f"host 0 cannot listen on {where} (--xla-pod-port): {error}"
            ) from None
        self._selection = {
            "tests": [item.nodeid for item, settings in isolated.items() if settings.spawn],
            "slice": f"one of {len(options.pod)} hosts, a {discovery.host()}",
        }

    def agree(self, session: pytest.Session) -> None:
        """Wait for the other hosts, and compare selections. ``problem`` says what went wrong."""
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(
                f"xla-isolate: {self.slice.name(self.slice.index)} is waiting for the others"
            )
            terminal.flush()
        if session.testsfailed:
            self._selection["slice"] = f"{self._selection['slice']}, with collection errors"
        try:
            self.pod.exchange(
                self._selection,
                lambda said, _: decisions.compare_selections(said, self.slice.name),
                self._patience,
            )
        except Broken as error:
            self.problem = str(error)

    def _step(self, item: pytest.Item, patience: float = 0, **said: object) -> Message:
        def decide(all_said: list[Message], alarms: list[int]) -> Message:
            return decisions.next_step(all_said, alarms, self.slice.name)

        return self.pod.exchange({"test": item.nodeid, **said}, decide, self._patience + patience)

    def start(self, item: pytest.Item, allotment: Allotment) -> Allotment:
        """Wait until every host has its lease, and learn where the ranks meet."""
        port = allotment.variables[0]["MASTER_PORT"]
        self._world = (
            tempfile.mkdtemp(prefix=_WORLD, dir=self._scratch()) if self.slice.index == 0 else None
        )
        try:
            answer = self._step(item, ready=[port, self._world])
        except Broken:
            raise CalledOff from None
        match answer:
            case {"go": [str(port), str(world)]} if os.path.basename(world).startswith(_WORLD):
                if allotment.host.kind == "CPU" and not os.path.isdir(world):
                    raise OSError("without TPUs, the hosts of a pod must be runs on one machine")
                master = {"MASTER_ADDR": self.slice.hosts[0], "MASTER_PORT": port}
                variables = [own | master for own in allotment.variables]
                return dataclasses.replace(allotment, variables=variables, directory=world)
        raise CalledOff

    def conclude(self, attempt: Attempt, facts: Facts, timeout: float) -> tuple[Attempt, Facts]:
        """Swap this host's verdict for the one that all hosts report."""
        result = _result(attempt, facts)
        if result["outcome"] != "passed":
            self.pod.raise_alarm(TO_SKIP_ALIKE if result["outcome"] == "skipped" else 0)
        answer: Message = {}
        try:
            while "outcome" not in answer:  # once more if others were ready, and are called off
                answer = self._step(attempt.item, timeout, **result)
        except Broken as error:
            answer = {"outcome": "failed", "text": str(error)}
        if self._world:
            shutil.rmtree(self._world, ignore_errors=True)
        if answer["outcome"] == result["outcome"] != "failed":
            return attempt, facts
        text = str(answer.get("text"))
        verdict = (
            Verdict((), xfail=text) if answer["outcome"] == "xfailed" else Verdict((), text=text)
        )
        facts = facts._replace(skip=None, idle=False, hung=bool(answer.get("hung")))
        return dataclasses.replace(attempt, verdict=verdict), facts

    def close(self, session: pytest.Session) -> None:
        why = session.shouldfail or session.shouldstop
        self.pod.close(f"has left the run: {why}" if why else "has left the run")


def _result(attempt: Attempt, facts: Facts) -> Message:
    causes = [cause for _, cause in attempt.verdict.causes]
    text = attempt.verdict.xfail
    if text is None and not causes:
        sent = (event for _, event in attempt.log if isinstance(event, _events.Report))
        text = next(
            (e.data["wasxfail"] for e in sent if e.outcome == "xfailed" and not e.subtest), None
        )
    if text is not None:
        outcome = "xfailed"
    elif not causes:
        outcome, text = ("passed", "") if facts.ran else ("skipped", facts.skip or "it did not run")
    elif all(isinstance(cause, Unfinished) for cause in causes):
        outcome, text = "stopped", ""
    else:
        follows = all(
            isinstance(cause, Failed) and cause.raised and known_errors.is_knock_on(cause.raised)
            for cause in causes
        )
        outcome, text = "knock-on" if follows else "failed", reports.failure_text(attempt)
    return {
        "outcome": outcome,
        "text": text[:_MAX_TEXT],
        "hung": any(isinstance(c, Hung) for c in causes),
    }
