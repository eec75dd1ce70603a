"""What an outcome proves, and whether the test's marks and the run's options accept it."""

from dataclasses import replace

from . import events
from .baseline import Baseline, exceeded
from .causes import Broken, Cause, Died, Failed, Hung, OutOfMemory, Refused, Skipped
from .costs import Costs, counted
from .facts import Facts
from .hosts import Host
from .job import Job
from .outcome import Finding, Kind, Outcome, Verdict, decide
from .settings import Options, Settings, selector

_IDLE = (
    "the test never used the device: it passed without running a computation\n\n"
    "Look for an early return or a guard in its body. If that is as meant, give it idle_ok=True."
)
_MAYBE_IDLE = (
    "not proved to have used the device, which --xla-strict forbids: {}\n\n"
    "No computation or copy was seen. Look for an early return or a guard in its body. If it only"
    " reads an array, use jax.device_get. If it needs no device, give it idle_ok=True."
)
_UNCOUNTED = "has unknown counts, so a baseline cannot record it"
_WHY_UNKNOWN = (
    "\n\nA process ended before it could tell its counts: by os._exit, or killed, as the workers of"
    " a Pool are unless it is closed and joined."
    " If that is as meant, run with --xla-baseline-update, which removes the record."
)
_LOST = (
    "ended a shared process, so the teardown and exit of its earlier tests went unchecked."
    " --xla-strict forbids that. scope='function' gives it a process of its own."
)


def apply_policy(
    judged: Outcome[Cause],
    log: events.Log,
    job: Job,
    options: Options,
    host: Host,
    baseline: Baseline = Baseline(),  # noqa: B008
    earlier: int = 0,
) -> tuple[Outcome[Cause], Facts]:
    """Return the outcome to report, with its facts.

    ``earlier`` is the number of tests that the same processes ran before this one.
    """
    facts = _facts(judged, log, job.settings, options, host)
    if earlier:
        facts = _after_earlier_tests(facts, judged, log, job, options)
    if judged.verdict is not Verdict.FAILED:
        refusal = _refusal(job.nodeid, facts, usage(log), options) or unleased(usage(log), host)
        if refusal is None and facts.doubt and judged.verdict is Verdict.PASSED:
            refusal = options.refuse_unproved(job.nodeid, facts.doubt)
        if refusal is None and judged.verdict is Verdict.PASSED and job.in_baseline:
            used = usage(log)
            costs = Costs(*used.costs)
            refusal = _excess(used, _runtime(used, host), baseline, job.in_baseline)
            if refusal is None:
                facts = facts._replace(recordable=job.in_baseline)
            if refusal is None and costs.compiles is None and options.baseline:
                facts = facts._replace(notes=[*facts.notes, f"{job.nodeid} {_UNCOUNTED}"])
        if refusal is None:
            return judged, facts
        return decide([Finding(Kind.FAILURE, Refused(refusal))], judged.size), facts
    if not facts.answers_for_earlier:
        expected = [
            finding if finding.xfail is None else replace(finding, kind=Kind.XFAIL)
            for finding in judged.findings
        ]
        outcome = decide(expected, judged.size)
        # A lone process's crash is worth showing beside its other failure. Another rank's is not.
        if outcome.verdict is Verdict.XFAILED or judged.size > 1:
            judged = outcome
    hung = any(isinstance(finding.cause, Hung) for finding in judged.failures)
    return judged, facts._replace(hung=hung)


def _after_earlier_tests(
    facts: Facts, judged: Outcome[Cause], log: events.Log, job: Job, options: Options
) -> Facts:
    """Hold this test responsible for a bad end of a shared process.

    The earlier tests of that process have already been reported as passed.
    """
    lost = _ended_badly(log) or any(
        isinstance(finding.cause, Died | Hung | OutOfMemory | Broken) for finding in judged.findings
    )
    if _failed_outside_the_test(judged) or (lost and options.strict):
        return facts._replace(answers_for_earlier=True)
    is_expected = any(finding.xfail is not None for finding in judged.findings)
    if lost and (is_expected or job.execution_count is not None):
        return facts._replace(notes=[*facts.notes, f"{job.nodeid} {_LOST}"])
    return facts


def _ended_badly(log: events.Log) -> bool:
    """Whether a process exited early or with an error, even one that we were stopping."""
    last = {i: event for i, event in log if isinstance(event, events.Phase | events.Finished)}
    exits = ((i, event.code) for i, event in log if isinstance(event, events.Exited))
    return any(code or last.get(i) != events.Finished() for i, code in exits)


def _failed_outside_the_test(outcome: Outcome[Cause]) -> bool:
    """Whether it failed in a phase that also runs earlier tests' fixtures or exit handlers."""
    return any(
        (isinstance(cause, Died | Hung | Broken) and cause.phase in ("start", "teardown", "exit"))
        or (isinstance(cause, Failed) and cause.report.when == "teardown")
        or (isinstance(cause, Failed) and cause.raised is not None and cause.raised.shared)
        for cause in (finding.cause for finding in outcome.failures)
    )


def usage(log: events.Log) -> events.Used:
    """Add up the processes' use of the device. It is unknown if one ended before it could tell."""
    entered = {index for index, event in log if isinstance(event, events.Entered)}
    told = {index for index, event in log if isinstance(event, events.Used)}
    unknown = [events.UNKNOWN_USE for _ in entered - told]
    return events.Used.total(events.of(events.Used, log) + unknown)


def _facts(
    judged: Outcome[Cause], log: events.Log, settings: Settings, options: Options, host: Host
) -> Facts:
    reports, entries = events.of(events.Report, log), events.of(events.Entered, log)
    skips, skipped = [], False
    if judged.verdict is not Verdict.FAILED:
        skips = [
            finding.cause.reason
            for finding in judged.findings
            if isinstance(finding.cause, Skipped)
        ]
        skipped = bool(skips)
        skips += [
            report.message for report in reports if report.status == "skipped"
        ]  # subtests too
    used = usage(log)
    called = any(report.when == "call" and report.subtest is None for report in reports)
    # Off a TPU, a test that imports no framework was plainly never about the device.
    meant_to_compute = (used.imported or host.kind == "TPU") and settings.marked
    excused = settings.idle_ok or settings.exitcode is not None
    must_compute = judged.verdict is Verdict.PASSED and called and meant_to_compute and not excused
    is_counted = used.computed is not False and (used.runtime or None in used.costs)
    runtime = _runtime(used, host) if is_counted else ""
    slow = {fixture.name: fixture.seconds for fixture in events.of(events.SlowFixture, log)}
    return Facts(
        host=str(host),
        ran=bool(entries) and not skipped,
        # One that is forbidden must not hide behind one that is allowed.
        skip=min(skips, key=options.allows_skip, default=None),
        idle=must_compute and used.computed is False,
        idle_body=must_compute and used.in_fixtures_only,
        maybe_idle=used.doubt if must_compute else None,
        doubt=next((entry.doubt for entry in entries if entry.doubt), None),
        runtime=runtime,
        slow_fixtures=tuple(slow.items()),
        costs=used.costs if runtime else (),
        compiling=used.compiling,
        notes=elsewhere(used, host),
    )


def elsewhere(used: events.Used, host: Host) -> list[str]:
    """A line for the summary, if no runtime of the test was on the host's kind of device."""
    if not used.backends or host.kind in used.backends:
        return []
    return [
        f"tests ran on {', '.join(used.backends)}, though the host is {host}."
        f" --xla-require={host.kind} fails each such test."
    ]


def unleased(used: events.Used, host: Host) -> str | None:
    if host.kind == "TPU" or "TPU" not in used.backends:
        return None
    return (
        f"the test took the TPU without its lock, since the host is {host}\n\n"
        "Its own code chose the TPU. Choose it before the run, or with env=."
    )


def _runtime(used: events.Used, host: Host) -> str:
    return used.runtime or host.kind


def _refusal(nodeid: str, facts: Facts, used: events.Used, options: Options) -> str | None:
    if options.require and set(used.backends) - {options.require}:
        return f"--xla-require={options.require}, but the test ran on {', '.join(used.backends)}"
    if facts.skip is not None and not options.allows_skip(facts.skip):
        return f"skipped, which --xla-strict forbids: {facts.skip}\n\nxla_allow_skip can allow it."
    if facts.answers_for_earlier:
        return f"the test failed as expected, but {_LOST}"
    if facts.idle and options.strict:
        return _IDLE
    if facts.maybe_idle and options.strict and not selector(options.allow_unproved).match(nodeid):
        return _MAYBE_IDLE.format(facts.maybe_idle)
    return None


def _ranks_above(used: events.Used, name: str, most: int) -> str:
    """List the ranks over a record, highest first, as in " (4 on rank 1, 3 on rank 0)"."""
    counts = {(getattr(Costs(*costs), name) or 0, rank) for rank, costs in used.costs_by_rank}
    ordered = sorted(counts, key=lambda pair: (-pair[0], pair[1]))
    above = [f"{count} on rank {rank}" for count, rank in ordered if count > most]
    if len(above) > 4:
        above[3:] = [f"and {len(above) - 3} more ranks"]
    return f" ({', '.join(above)})" if above else ""


def _excess(used: events.Used, runtime: str, baseline: Baseline, test: str) -> str | None:
    if (record := baseline.record(runtime, test)) is None:
        return None
    costs, lines = Costs(*used.costs), []
    for name in exceeded(costs, record):
        spent = getattr(costs, name)
        spent = f"an unknown number of {name}" if spent is None else counted(spent, name)
        most = getattr(record, name)
        allowed = f"{baseline.file} records {'null' if most is None else most}"
        lines.append(f"{spent}, but {allowed}{_ranks_above(used, name, most or 0)}")
    if not lines:
        return None
    if costs.compiles is None:
        return "\n".join(lines) + _WHY_UNKNOWN
    return "\n".join(lines) + (
        "\n\nTo see the lines that spend them, put the test under xla_budget."
        " If they are as meant, run with --xla-baseline-update."
    )
