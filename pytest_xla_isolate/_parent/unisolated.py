"""The pytest process: marked tests under ``--xla-isolate=off``."""

import contextlib
from collections.abc import Generator, Iterator

import pytest

from .._devices import leases, topology
from .._hazards import Hazards
from .._settings.per_test import Settings
from .devices import Devices

_NO_LEASE = pytest.StashKey[str]()


@contextlib.contextmanager
def run_unisolated(
    session: pytest.Session, isolated: dict[pytest.Item, Settings], hazards: Hazards
) -> Iterator[None]:
    plugin = Unisolated(isolated, Devices(session.config, hazards))
    session.config.pluginmanager.register(plugin, "xla-isolate-off")
    session.config.add_cleanup(plugin.release)
    yield


class Unisolated:
    def __init__(self, marked: dict[pytest.Item, Settings], devices: Devices) -> None:
        self._marked = marked
        self._devices = devices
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
        host = self._devices.host
        if self._lease is None and not _needs_a_process(settings):
            plan = topology.plan_isolated(host, None, settings.resets_tpu or settings.spawn)
            try:
                self._lease = self._devices.lease(item, host, plan)
            except leases.LeaseError as error:
                item.stash[_NO_LEASE] = str(error)
        try:
            # Too late for what is read at import, but the best that one process can do.
            with pytest.MonkeyPatch.context() as patch:
                for name, value in settings.env:
                    if value is None:
                        patch.delenv(name, raising=False)
                    else:
                        patch.setenv(name, value)
                return (yield)
        finally:
            if not host.is_exclusive:  # a TPU stays ours until this process exits
                self.release()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if need := _needs_a_process(self._marked.get(item, Settings())):
            pytest.skip(f"{need}, and --xla-isolate=off gives none")
        if reason := item.stash.get(_NO_LEASE, None):
            pytest.fail(reason, pytrace=False)


def _needs_a_process(settings: Settings) -> str | None:
    if settings.exitcode is not None:
        return "exitcode= needs a process of its own"
    if settings.spawn and settings.nprocs != 1:
        return "xla_spawn needs a process per rank"
    return None
