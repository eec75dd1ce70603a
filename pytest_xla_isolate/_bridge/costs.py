"""The pytest process, or xdist's controller: the baseline's file, and the costs in the summary."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

import pytest

from .._config import state
from .._model import baseline
from .._model.baseline import Baseline, Records
from .._model.costs import Costs
from .._model.facts import Facts


def load_baseline(config: pytest.Config) -> None:
    """Read the baseline, or raise UsageError. An update checks the file too, before any test."""
    options = config.stash[state.OPTIONS]
    if options.baseline is None:
        return
    if options.isolate == "off":
        raise pytest.UsageError("--xla-baseline needs isolated tests, but --xla-isolate is off")
    records = _read(Path(options.baseline), may_be_new=options.baseline_update)
    if not options.baseline_update:
        shown = os.path.relpath(options.baseline, config.invocation_params.dir)
        config.stash[state.BASELINE] = Baseline(shown, records)


def _read(path: Path, may_be_new: bool) -> Records:
    try:
        return baseline.parse(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        if may_be_new and path.parent.is_dir():
            return {}
        cause = (
            "no such directory" if may_be_new else "no such file; --xla-baseline-update makes it"
        )
    except (OSError, ValueError) as error:
        cause = str(error)
    raise pytest.UsageError(f"--xla-baseline={path}: {cause}")


def _update(path: Path, passed: list[tuple[str, str, Costs]]) -> int:
    """Write those tests' counts into the file, and return how many records were removed.

    It locks the directory, since other runs may be changing the file too.
    """
    import fcntl  # Windows lacks it, and must be able to load the plugin

    directory = os.open(path.parent, os.O_RDONLY)
    draft = path.with_name(f".{path.name}.new")
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        records = _read(path, may_be_new=True)
        removed = 0
        for runtime, test, costs in passed:
            if costs.compiles is not None:
                records.setdefault(runtime, {})[test] = costs
            else:  # no record could hold it
                for table in baseline.tables(records, runtime):
                    removed += table.pop(test, None) is not None
        records = {runtime: table for runtime, table in records.items() if table}
        with draft.open("w", encoding="utf-8") as file:
            file.write(baseline.dump(records))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
        return removed
    finally:
        draft.unlink(missing_ok=True)
        os.close(directory)


class RunCosts:
    """The counts of the tests so far."""

    def __init__(self, config: pytest.Config) -> None:
        self._options = config.stash[state.OPTIONS]
        self._baseline = config.stash.get(state.BASELINE, None)
        self._tests: dict[str, Facts] = {}
        self._written: int | None = None
        self._removed = 0
        self._unguarded: list[str] = []

    def add(self, nodeid: str, facts: Facts) -> None:
        self._tests.pop(nodeid, None)  # only a test's last attempt counts
        if facts.runtime:
            self._tests[nodeid] = facts

    def add_unisolated(self, nodeid: str) -> None:
        if self._baseline and self._baseline.record("", nodeid):
            self._unguarded.append(nodeid)

    def save(self) -> None:
        """Write the baseline, if the run is to update it. Raises OSError or UsageError."""
        if self._options.baseline and self._options.baseline_update:
            self._removed = _update(Path(self._options.baseline).resolve(), [*self._passed()])
            self._written = len(self._recordable())

    def _recordable(self) -> list[tuple[str, str, Costs]]:
        return [entry for entry in self._passed() if entry[2].compiles is not None]

    def _passed(self) -> Iterator[tuple[str, str, Costs]]:
        """The runtime, id and counts of the tests that an update is about."""
        for facts in self._tests.values():
            if facts.recordable:
                yield facts.runtime, facts.recordable, Costs(*facts.costs)

    def lists(self) -> Iterator[tuple[str, list[str]]]:
        """The summary's lists of tests that differ from the baseline, each with its heading."""
        if self._baseline is None:
            return
        new, better = [], []
        for runtime, test, costs in sorted(self._recordable(), key=lambda row: row[1]):
            if (record := self._baseline.record(runtime, test)) is None:
                new.append(f"{test} ({runtime})")
            elif lower := baseline.undercut(costs, record):
                changes = (f"{n} {getattr(record, n)} -> {getattr(costs, n)}" for n in lower)
                better.append(f"{test}: {', '.join(changes)}")
        file = self._baseline.file
        yield f"without a record in {file} (--xla-baseline-update adds them)", new
        yield f"cheaper than in {file} (--xla-baseline-update lowers them)", better
        yield f"not held to their record in {file}, since they are not isolated", self._unguarded

    def lines(self) -> Iterator[str]:
        if self._written is not None:
            count = f"{self._written} record{'s' * (self._written != 1)}"
            removed = f", and removed {self._removed}" if self._removed else ""
            yield f"xla-isolate: wrote {count} to {self._options.baseline}{removed}"
        if self._options.costs is not None:
            yield "xla-isolate: the tests that compile most"
            yield "  ".join(f"{name:>9}" for name in Costs._fields)
            rows = sorted(self._tests.items(), key=lambda row: (-(row[1].costs[0] or 0), row[0]))
            for nodeid, facts in rows[: self._options.costs or None]:
                counts = (f"{'?' if n is None else n:>9}" for n in facts.costs)
                yield "  ".join([*counts, nodeid])
