"""The pytest process: what an attempt proves, and whether the run's options accept that."""

import dataclasses

from .. import _events
from .._devices.hosts import Host
from .._settings.options import OPTIONS, Options
from .._settings.per_test import Settings
from .attempt import Attempt
from .causes import Hung, Refused
from .facts import Facts
from .rules import skip_is_allowed
from .verdict import Verdict

_IDLE = (
    "the test never used the device: it passed without running a computation\n\n"
    "Look for an early return or a guard in its body. If that is as meant, give it idle_ok=True."
)


def facts(attempt: Attempt, settings: Settings, host: Host) -> Facts:
    events = [event for _, event in attempt.log]
    reports = [e for e in events if isinstance(e, _events.Report) and not e.subtest]
    verdict, used = attempt.verdict, usage(attempt)
    clean = not verdict.causes and verdict.xfail is None
    skips = [
        e for e in events if isinstance(e, _events.Report) and e.outcome == "skipped" and clean
    ]
    reasons = [verdict.skip] if verdict.skip is not None else [_reason(each) for each in skips]
    options = attempt.item.config.stash[OPTIONS]
    # Subtests may have several. One that is forbidden must not hide behind one that is allowed.
    skip = min(reasons, key=lambda reason: skip_is_allowed(reason, options), default=None)
    passed = (
        clean
        and any(report.when == "call" for report in reports)
        and all(report.outcome == "passed" for report in reports)
    )
    doubts = [event.doubt for event in events if isinstance(event, _events.Entered)]
    # Off a TPU, a test that imports no framework was plainly never about the device.
    meant_to = used.imported or host.kind == "TPU"
    return Facts(
        host=str(host),
        ran=bool(doubts) and all(each.subtest for each in skips),
        skip=skip,
        hung=verdict.xfail is None and any(isinstance(cause, Hung) for _, cause in verdict.causes),
        idle=passed
        and meant_to
        and used.computed is False
        and settings.marked
        and not settings.idle_ok
        and settings.exitcode is None,
        doubt=next(filter(None, doubts), None),
    )


def _reason(report: _events.Report) -> str:
    longrepr = report.data["longrepr"]
    return str(longrepr[2] if isinstance(longrepr, tuple) else longrepr).removeprefix("Skipped: ")


def usage(attempt: Attempt) -> _events.Used:
    return _events.Used.combine([e for _, e in attempt.log if isinstance(e, _events.Used)])


def enforce(attempt: Attempt, found: Facts, options: Options) -> Attempt:
    backends = set(usage(attempt).backends)
    if options.require and backends - {options.require} and not attempt.verdict.causes:
        reason = (
            f"--xla-require={options.require}, but the test ran on {', '.join(sorted(backends))}"
        )
    elif found.skip is not None and not skip_is_allowed(found.skip, options):
        reason = (
            f"skipped, which --xla-strict forbids: {found.skip}\n\nxla_allow_skip can allow it."
        )
    elif found.idle and options.strict:
        reason = _IDLE
    else:
        return attempt
    return dataclasses.replace(attempt, verdict=Verdict(((0, Refused(reason)),)))


def properties(attempt: Attempt, host: Host) -> list[tuple[str, object]]:
    """For junit XML."""
    codes = sorted((i, e.code) for i, e in attempt.log if isinstance(e, _events.Exited))
    return [
        ("xla_host", str(host)),
        ("xla_backend", ",".join(usage(attempt).backends) or "none"),
        ("xla_ranks", attempt.names.count if attempt.log else 0),
        ("xla_exit_codes", ",".join(str(code) for _, code in codes)),
    ]
