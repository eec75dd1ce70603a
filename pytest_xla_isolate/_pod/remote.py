"""The pytest process: the other hosts of a pod, as one more participant of a job.

Each host runs its own pytest, and its own processes. They meet three times for a job: once all have
their leases; once all ranks are done, so that none leaves before; and once all have an outcome.
Host 0 then combines those, and words the report.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import itertools
import math
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .._controller.allocator import Allocation
from .._controller.context import Context
from .._controller.group import TO_SKIP_ALIKE, Participant
from .._controller.peers import NotStartedElsewhere, Peers
from .._devices import confinement, discovery
from .._diagnostics import diagnosis
from .._diagnostics.report import Style, failure_text
from .._model import events
from .._model.attempt import Attempt
from .._model.causes import Agreed, Failed, Skipped
from .._model.job import Job, Quit
from .._model.outcome import Finding, Kind, Outcome, Verdict, combine, decide
from .connections import Message
from .rounds import Pod, PodBroken, Slice

_MAX_TEXT = 100_000
_WORLD = "pod-world-"
_IN_FULL = 2  # of the hosts that failed differently
_NAMED = 16
# Of a host that is no cause of the failure.
_FATES = {
    Verdict.PASSED: "Passed",
    Verdict.SKIPPED: "Skipped",
    Verdict.XFAILED: "Failed as expected",
    Verdict.FAILED: "Stopped",
}

Name = Callable[[int], str]  # of a host


class CannotMeet(Exception):
    """This host cannot take part in the pod at all."""


class RemoteHosts(Peers):
    """A pod. As a participant it passes on that a job is given up, in both directions."""

    def __init__(self, context: Context, jobs: Sequence[Job]) -> None:
        """Opens the connections, and waits for none."""
        options = context.options
        assert options.pod_index is not None
        self.slice = Slice(options.pod, options.pod_index, options.pod_port, options.pod_timeout)
        self._context = context
        self._tests = [job.nodeid for job in jobs]
        # A host may have to wait that long for its own device.
        self._patience = options.lock_timeout + self.slice.arrival_limit
        self._world: str | None = None
        self._grace: float | None = None  # the shortest that the present job has been told of
        try:
            self._pod = Pod(self.slice)
        except OSError as error:
            where = f"{options.pod[0]}, port {options.pod_port}"
            raise CannotMeet(f"host 0 cannot listen on {where} (--xla-pod-port): {error}") from None

    def compare(self, collection_errors: bool) -> str | None:
        """Wait for the other hosts. Return the problem, if they differ or do not come."""
        host = f"one of {len(self.slice.hosts)} hosts, a {discovery.host()}"
        host += ", with collection errors" * collection_errors
        try:
            self._pod.exchange(
                {"tests": self._tests, "slice": host, "version": _version()},
                lambda said, _: compare_selections(said, self.slice.name),
                self._patience,
            )
        except PodBroken as error:
            return str(error)
        return None

    def close(self, why: str) -> None:
        self._pod.close(f"has left the run: {why}" if why else "has left the run")

    def meet(
        self, job: Job, allocation: Allocation, reusing: bool
    ) -> tuple[Allocation, Sequence[Participant]]:
        self.spans_hosts = allocation.plan.hosts > 1
        if not self.spans_hosts:
            return allocation, ()
        self._grace = None
        if self.slice.index == 0 and not reusing:
            if self._world:
                shutil.rmtree(self._world, ignore_errors=True)
            self._world = tempfile.mkdtemp(prefix=_WORLD, dir=self._context.directories.scratch())
        ready = [allocation.variables[0]["MASTER_PORT"], self._world]
        try:
            answer = self._round(job, ready=ready, reusing=reusing)
        except PodBroken:
            raise NotStartedElsewhere from None
        match answer:
            case {"go": [str(port), str(world)]} if os.path.basename(world).startswith(_WORLD):
                if allocation.host.kind == "CPU" and not os.path.isdir(world):
                    raise OSError("without TPUs, the hosts of a pod must be runs on one machine")
                master = confinement.master(
                    allocation.host, allocation.plan, self.slice.hosts[0], port
                )
                variables = [own | master for own in allocation.variables]
                return dataclasses.replace(allocation, variables=variables, directory=world), [self]
        raise NotStartedElsewhere

    def finish(self, job: Job, could_stay: bool, watch: Callable[[], None]) -> bool | None:
        if not self.spans_hosts:
            return could_stay
        try:
            answer = self._round(job, job.settings.timeout or math.inf, watch, done=could_stay)
        except PodBroken:
            return None
        return bool(answer["stay"]) if "stay" in answer else None

    def send(self, command: Quit) -> None:
        if command.grace is not None:
            self._pod.raise_alarm(command.grace)

    def receive(self) -> events.Log:
        grace = self._pod.alarm()
        if grace is None or grace == self._grace:
            return []
        self._grace = grace
        return [(events.ELSEWHERE, events.CalledOff(grace))]

    def agree(self, attempt: Attempt, busy: bool) -> Attempt | None:
        if busy and not self.spans_hosts:
            return None
        job, own = attempt.job, attempt.outcome.verdict
        if own is not Verdict.PASSED:
            self._pod.raise_alarm(_grace_after(attempt))
        result = describe(attempt, self._context.style)
        answer: Message = {"goes_on": True}
        try:
            while answer.get("goes_on"):  # once more if others were at an earlier meeting
                answer = self._round(job, job.settings.timeout or math.inf, busy=busy, **result)
        except PodBroken as error:
            answer = {"verdict": "failed", "text": str(error)}
        if "retry" in answer:
            return None
        if answer["verdict"] == own.value and own is not Verdict.FAILED:
            return attempt
        agreed = Agreed(str(answer.get("text")))
        if answer["verdict"] == Verdict.XFAILED.value:
            finding = Finding(Kind.XFAIL, agreed, xfail=agreed.text)
        else:
            finding = Finding(Kind.FAILURE, agreed)
        facts = attempt.facts._replace(skip=None, idle=False, hung=bool(answer.get("hung")))
        return dataclasses.replace(attempt, outcome=decide([finding]), facts=facts)

    def _round(
        self,
        job: Job,
        patience: float = 0,
        meanwhile: Callable[[], None] = lambda: None,
        **said: object,
    ) -> Message:
        return self._pod.exchange(
            {"test": job.nodeid, **said},
            lambda everyone, alarms: next_step(everyone, alarms, self.slice.name),
            self._patience + patience,
            meanwhile,
        )


def _version() -> str:
    """The plugin's version and a digest of its source, since checkouts may share a number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return f"{importlib.metadata.version('pytest-xla-isolate')} ({digest})"
    return digest


def _grace_after(attempt: Attempt) -> float:
    """How long the other hosts' ranks may go on, after this host's have fallen short of a pass."""
    kinds = {finding.kind for finding in attempt.outcome.findings}
    if attempt.outcome.verdict is Verdict.SKIPPED:
        return TO_SKIP_ALIKE
    # These fail the test only if no other host has an expected failure.
    may_be_accounted_for = {Kind.XFAIL, Kind.XPASS, Kind.SECONDARY, Kind.UNFINISHED}
    return math.inf if attempt.log and kinds <= may_be_accounted_for else 0


# What is said in the rounds. Pure functions.


class _HostReport(NamedTuple):
    """One host's account of its failures."""

    text: str
    hung: bool
    likeness: str  # equal for hosts that failed in the same way


def describe(attempt: Attempt, style: Style) -> Message:
    """A host's outcome, as it is sent."""
    outcome = attempt.outcome
    report = _HostReport("", False, "")
    if outcome.failures:
        digest = hashlib.sha256(_likeness(attempt).encode(errors="replace")).hexdigest()
        report = _HostReport(failure_text(attempt, style), attempt.facts.hung, digest)
    elif outcome.causes and isinstance(cause := outcome.causes[0].cause, Skipped):
        report = _HostReport(f"skipped, while other hosts did not: {cause.reason}", False, "skip")
    return {
        "size": outcome.size,
        "findings": [
            (finding.kind.value, finding.participant, finding.xfail) for finding in outcome.findings
        ],
        "report": report._replace(text=report.text[:_MAX_TEXT]),
    }


def _likeness(attempt: Attempt) -> str:
    failures = attempt.outcome.failures
    places = {repr(diagnosis.likeness(finding, attempt)) for finding in failures}
    errors = {
        finding.cause.report.message for finding in failures if isinstance(finding.cause, Failed)
    }
    return repr(sorted(places | errors))


def compare_selections(said: list[Message], name: Name) -> Message:
    ours = said[0]["tests"]
    for host, other in enumerate(said):
        if other["version"] != said[0]["version"]:
            versions = f"{other['version']}, but {name(0)} has {said[0]['version']}"
            return {"broken": f"{name(host)} has another version of the plugin: {versions}"}
        if other["slice"] != said[0]["slice"]:
            return {
                "broken": f"{name(host)} is {other['slice']}, but {name(0)} is {said[0]['slice']}"
            }
        theirs = other["tests"]
        if theirs == ours:
            continue
        lines = [
            f"  only on {name(where)}: {test}"
            for where, has, lacks in ((0, ours, set(theirs)), (host, theirs, set(ours)))
            for test in [test for test in has if test not in lacks][:10]
        ]
        if not lines:
            first, second = next(
                pair for pair in itertools.zip_longest(ours, theirs) if pair[0] != pair[1]
            )
            lines = [f"  the order differs: {name(0)} has {first} where {name(host)} has {second}"]
        return {"broken": "\n".join(["the hosts selected different xla_spawn tests:", *lines])}
    return {"agreed": True}


def next_step(said: list[Message], alarms: list[int], name: Name) -> Message:
    """Host 0's answer. Each host has said that it is ready, is done, or has its result."""
    for host, other in enumerate(said):
        if other["test"] != said[0]["test"]:
            return {
                "broken": f"{name(host)} is at {other['test']}, but {name(0)} at {said[0]['test']}"
            }
    if all("ready" in message for message in said):
        if len({message["reusing"] for message in said}) > 1:
            return {"broken": f"only some hosts have kept their processes for {said[0]['test']}"}
        return {"go": said[0]["ready"]}
    if all("done" in message for message in said):
        return {"stay": all(message["done"] for message in said), "goes_on": True}
    if not all("findings" in message for message in said):
        return {"called_off": True, "goes_on": True}
    followed = {Kind.SECONDARY.value, Kind.UNFINISHED.value}
    if any(message["busy"] for message in said) and all(
        message["busy"] or {kind for kind, *_ in message["findings"]} <= followed
        for message in said
    ):
        return {"retry": True}
    return _conclude(said, alarms, name)


def _conclude(results: list[Message], alarms: list[int], name: Name) -> Message:
    """The hosts' findings are in the order in which they raised their alarms."""
    outcomes: dict[int, Outcome[_HostReport]] = {}
    for order, host in enumerate(dict.fromkeys([*alarms, *range(len(results))])):
        report = _HostReport(*results[host]["report"])
        findings = [
            Finding(Kind(kind), report, participant, order, host, xfail)
            for kind, participant, xfail in results[host]["findings"]
        ]
        outcomes[host] = decide(findings, results[host]["size"])
    outcome = combine(outcomes.values())
    if outcome.verdict is not Verdict.FAILED:
        reason = next((finding.xfail for finding in outcome.causes), None)
        return {"verdict": outcome.verdict.value, "text": reason}
    blocks = _failures_by_host(outcome, name)
    fates: dict[str, list[str]] = {}
    for host in sorted(outcomes.keys() - {finding.host for finding in outcome.causes}):
        fates.setdefault(_FATES[outcomes[host].verdict], []).append(str(host))
    blocks += [f"{fate}: host {', '.join(who)}." for fate, who in sorted(fates.items())]
    hung = any(finding.cause.hung for finding in outcome.causes)
    return {"verdict": outcome.verdict.value, "text": "\n\n".join(blocks), "hung": hung}


def _failures_by_host(outcome: Outcome[_HostReport], name: Name) -> list[str]:
    first_of: dict[int, Finding[_HostReport]] = {}
    for finding in outcome.causes:
        first_of.setdefault(finding.host, finding)
    alike = Counter(finding.cause.likeness for finding in first_of.values())

    def order(finding: Finding[_HostReport]) -> tuple[int, int]:
        report, later = finding.cause, {Kind.SKIP: 1, Kind.SECONDARY: 2}.get(finding.kind, 0)
        # Hosts that hang together are waiting for the odd one out.
        return later, alike[report.likeness] if report.hung else 0

    blocks: list[str] = []
    shown: set[str] = set()
    for finding in sorted(first_of.values(), key=order)[:_NAMED]:
        text, _, likeness = finding.cause
        is_new = likeness not in shown and finding.kind is not Kind.SECONDARY
        if not (is_new and len(shown) < _IN_FULL):
            text = text.partition("\n")[0]
        blocks.append(f"{name(finding.host)}: {text}")
        shown.add(likeness)
    return blocks
