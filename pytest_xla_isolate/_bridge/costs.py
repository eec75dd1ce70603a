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
    """Raises UsageError. An update checks the file too, before any test has run."""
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


def _update(path: Path, new: Records) -> None:
    """Other runs may have changed it since we began, or be about to."""
    import filelock  # slow to import, and most runs never get here

    directory = os.open(path.parent, os.O_RDONLY)
    draft = path.with_name(f".{path.name}.new")
    try:
        filelock.lock_descriptor(directory)
        records = _read(path, may_be_new=True)
        for runtime, tests in new.items():
            records.setdefault(runtime, {}).update(tests)
        with draft.open("w", encoding="utf-8") as file:
            file.write(baseline.dump(records))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
        os.close(directory)


class RunCosts:
    """The counts of the tests so far, if an option wants them."""

    def __init__(self, config: pytest.Config) -> None:
        self._options = config.stash[state.OPTIONS]
        self._baseline = config.stash.get(state.BASELINE, None)
        self._tests: dict[str, Facts] = {}
        self._written: int | None = None
        self._unguarded: list[str] = []

    def add(self, nodeid: str, facts: Facts) -> None:
        self._tests.pop(nodeid, None)  # only a test's last attempt counts
        if facts.runtime and (self._options.baseline or self._options.costs is not None):
            self._tests[nodeid] = facts

    def add_unisolated(self, nodeid: str) -> None:
        if self._baseline and self._baseline.record("", nodeid):
            self._unguarded.append(nodeid)

    def save(self) -> None:
        """Raises OSError or UsageError."""
        if self._options.baseline and self._options.baseline_update:
            new: Records = {}
            for runtime, test, costs in self._recordable():
                new.setdefault(runtime, {})[test] = costs
            _update(Path(self._options.baseline).resolve(), new)
            self._written = sum(map(len, new.values()))

    def _recordable(self) -> Iterator[tuple[str, str, Costs]]:
        for facts in self._tests.values():
            if facts.recordable:
                yield facts.runtime, facts.recordable, Costs(*facts.costs)

    def lists(self) -> Iterator[tuple[str, list[str]]]:
        """Each with its heading."""
        if self._baseline is None:
            return
        new, better = [], []
        for runtime, test, costs in sorted(self._recordable(), key=lambda each: each[1]):
            if (record := self._baseline.record(runtime, test)) is None:
                new.append(f"{test} ({runtime})")
            elif lower := record.above(costs):
                changes = (f"{n} {getattr(record, n)} -> {getattr(costs, n)}" for n in lower)
                better.append(f"{test}: {', '.join(changes)}")
        file = self._baseline.file
        yield f"without a record in {file} (--xla-baseline-update adds them)", new
        yield f"cheaper than in {file} (--xla-baseline-update lowers them)", better
        yield f"not held to their record in {file}, since they are not isolated", self._unguarded

    def lines(self) -> Iterator[str]:
        if self._written is not None:
            count = f"{self._written} record{'s' * (self._written != 1)}"
            yield f"xla-isolate: wrote {count} to {self._options.baseline}"
        if self._options.costs is not None:
            yield "xla-isolate: the tests that compile most"
            yield "  ".join(f"{name:>9}" for name in Costs._fields)
            rows = sorted(self._tests.items(), key=lambda each: (-(each[1].costs[0] or 0), each[0]))
            for nodeid, facts in rows[: self._options.costs or None]:
                counts = (f"{'?' if n is None else n:>9}" for n in facts.costs)
                yield "  ".join([*counts, nodeid])
