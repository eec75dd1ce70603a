"""The pytest process: what a report adds to its causes: hints, memory and other ranks' fates."""

import signal
from collections.abc import Iterator

from .. import _events
from .._errors import NO_PDB
from . import known_errors, native
from .attempt import Attempt
from .causes import Broken, Died, Failed, Hung, OutOfMemory, Refused
from .excerpts import without_noise
from .headlines import describe_size


def follows_a_crash(cause: Failed, attempt: Attempt) -> bool:
    crashed = any(dump.fault for evidence in attempt.evidence for dump in evidence.workers)
    return (
        crashed and cause.raised is not None and cause.raised.classes[0][1] == "BrokenProcessPool"
    )


def hints(attempt: Attempt) -> list[str]:
    """Never from the output of a test that only failed an assertion: it may quote anything."""
    texts = []
    for index, cause in attempt.verdict.causes:
        evidence = attempt.evidence[index]
        crashed = [dump for dump in evidence.workers if dump.fault]
        if isinstance(cause, Failed) and cause.raised and not cause.knock_on:
            if known_errors.is_from_a_runtime(cause.raised) and not follows_a_crash(cause, attempt):
                texts.append(known_errors.describe(cause.raised))
        elif isinstance(cause, Broken):
            texts.append(cause.reason)
        elif isinstance(cause, Died):
            crashed.append(evidence.own)
        elif isinstance(cause, Hung):
            # The test's own process may merely be busy in OpenMP. A fork of it is stuck there.
            for dump in evidence.workers:
                texts += native.show(native.of_a_hang(dump), full=False)
        for dump in crashed:
            texts += native.show(native.of_a_crash(dump, evidence.stderr), full=True)
        if crashed or isinstance(cause, Hung):
            texts.append(without_noise(evidence.stderr))
    return known_errors.hints(texts)


def peaks(attempt: Attempt) -> list[str]:
    causes = [cause for _, cause in attempt.verdict.causes]
    if any(isinstance(cause, OutOfMemory) and cause.limit for cause in causes):
        title = "Peak memory added"
        sizes = {i: event.added for i, event in attempt.log if isinstance(event, _events.OverLimit)}
    elif any(isinstance(event, _events.KernelKilled) for _, event in attempt.log):
        title = "Peak resident memory, with shared pages"
        if not any(isinstance(cause, OutOfMemory) for cause in causes):
            title = f"The kernel killed a process for memory during this test.\n{title}"
        sizes = {i: event.peak for i, event in attempt.log if isinstance(event, _events.Exited)}
    else:
        return []
    each = [
        f"{attempt.names([i])} {describe_size(size)}".strip() for i, size in sorted(sizes.items())
    ]
    together = (
        f"; together {describe_size(sum(sizes.values()))}"
        if len(sizes) > 1 and "added" in title
        else ""
    )
    return [f"{title}: {'; '.join(each)}{together}."]


def remarks(attempt: Attempt) -> Iterator[str]:
    causes = attempt.verdict.causes
    if attempt.may_be_an_earlier_tests_doing:
        yield f"Earlier tests in the same process: {attempt.earlier}. Any of them may be the cause."
    if any(isinstance(cause, Hung) for _, cause in causes):
        dumps = [dump for each in attempt.evidence for dump in (each.own, *each.workers)]
        yield from filter(None, [native.how_to_get_more(dumps)])
    if any(isinstance(cause, Died) and cause.code == -signal.SIGKILL for _, cause in causes):
        yield "The kernel counted no kill for memory, so another process probably sent the SIGKILL."
    if len(attempt.evidence) > 1 and not isinstance(causes[0][1], Refused):
        if fates := [
            f"{fate}: {attempt.names(who)}." for fate, who in _fates(attempt).items() if who
        ]:
            yield " ".join(fates)
        if attempt.item.config.getoption("usepdb", False):
            yield f"--pdb was given, but {NO_PDB}"


def _fates(attempt: Attempt) -> dict[str, set[int]]:
    def reported(when: str, *outcomes: str) -> set[int]:
        return {
            index
            for index, event in attempt.log
            if isinstance(event, _events.Report)
            and event.when == when
            and not event.subtest
            and (not outcomes or event.outcome in outcomes)
        }

    def having(event: _events.Event) -> set[int]:
        return {index for index, each in attempt.log if each == event}

    explained = {index for index, _ in attempt.verdict.causes}
    ended = {index for index, cause in attempt.verdict.causes if isinstance(cause, Died | Hung)}
    passed, stopped = reported("call", "passed"), having(_events.Stopped())
    return {
        "Passed": passed - explained,
        "Stopped": stopped - passed - explained,
        "Teardown cut short": (stopped & having(_events.Phase("teardown")))
        - reported("teardown")
        - ended,
    }
