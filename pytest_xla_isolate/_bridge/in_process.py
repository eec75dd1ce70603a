"""The pytest process: what we do for the tests that run here, and not in a process of their own."""

import contextlib
import functools
import sys
from collections.abc import Generator, Iterator

import pytest

from .. import _frameworks
from .._compat import failure_repr
from .._config import state
from .._controller.allocator import Allocator
from .._devices import leases, topology
from .._errors import NEVER_RAN
from .._model.facts import Facts
from .._model.settings import Settings
from .._process.loop import Loop
from .._worker.entry import EntryCheck
from . import summary

_CHECK = pytest.StashKey[EntryCheck]()
_NO_LEASE = pytest.StashKey[str]()


class InProcessProof:
    """A plugin for ``--xla-strict``: a test that is not isolated must also enter its body."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        check = EntryCheck(item)
        try:
            with check.watching():
                return (yield)
        finally:
            item.stash[_CHECK] = check  # only now: a subtest's report must not find it

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (check := item.stash.get(_CHECK, None)) is None:
            return report
        del item.stash[_CHECK]
        if report.passed and check.applies and not check.entered:
            refusal: str | None = NEVER_RAN
            if check.doubt:
                summary.attach(Facts(doubt=check.doubt), report)
                refusal = item.config.stash[state.OPTIONS].refuse_unproved(item.nodeid, check.doubt)
            if refusal:
                vars(report).pop("wasxfail", None)
                report.outcome, report.longrepr = "failed", failure_repr(item, refusal)
        return report


@contextlib.contextmanager
def run_unisolated(
    session: pytest.Session, isolated: dict[pytest.Item, Settings]
) -> Iterator[None]:
    config = session.config
    notify = functools.partial(summary.say, config)
    allocator = Allocator(config.stash[state.OPTIONS], config.stash[state.FORK_SAFETY], notify)
    plugin = Unisolated(isolated, allocator)
    config.pluginmanager.register(plugin, "xla-isolate-off")
    config.add_cleanup(plugin.release)
    yield


class Unisolated:
    """A plugin for ``--xla-isolate=off``: a marked test still gets its lease and its ``env``."""

    def __init__(self, marked: dict[pytest.Item, Settings], allocator: Allocator) -> None:
        self._marked = marked
        self._allocator = allocator
        self._lease: leases.Lease | None = None

    def release(self) -> None:
        if self._lease is not None:
            self._lease.release()
            self._lease = None

    # Outside pytest-timeout's wrapper, whose timer must not count the wait for the device.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if (settings := self._marked.get(item)) is None:
            return (yield)
        host, had_a_lease = self._allocator.host, self._lease is not None
        if not host.is_exclusive:  # a runtime that one test starts serves the later ones too
            host = self._allocator.host_for(settings)
        fixed = self._allocator.fixed_variables(settings, host)
        # No other system has a TPU to share.
        if sys.platform == "linux" and not had_a_lease and not _needs_a_process(settings):
            plan = topology.plan_isolated(host, None, settings.resets_tpu or settings.spawn)
            try:
                self._lease = Loop().run(self._allocator.lease(item.nodeid, host, plan))
            except leases.LeaseError as error:
                item.stash[_NO_LEASE] = str(error)
        try:
            # Too late for what is read at import, but the best that one process can do.
            with pytest.MonkeyPatch.context() as patch:
                for name, value in (*settings.env, *fixed.items()):
                    if value is None:
                        patch.delenv(name, raising=False)
                    else:
                        patch.setenv(name, value)
                for framework in _frameworks.ALL:
                    framework.follow(fixed)
                return (yield)
        finally:
            if not (host.is_exclusive or had_a_lease):  # a TPU stays ours until this process exits
                self.release()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if need := _needs_a_process(self._marked.get(item, Settings())):
            pytest.skip(f"{need}, and --xla-isolate=off gives none")
        if reason := item.stash.get(_NO_LEASE, None):
            pytest.fail(reason, pytrace=False)


def _needs_a_process(settings: Settings) -> str | None:
    if settings.script:
        return "a script needs a process of its own"
    if settings.exitcode is not None:
        return "exitcode= needs a process of its own"
    if settings.spawn and settings.nprocs != 1:
        return "xla_spawn needs a process per rank"
    return None
