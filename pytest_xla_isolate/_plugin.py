"""Any process: the hooks that are always on. The rest is loaded only for an isolated test."""

import functools
from collections.abc import Generator, Sequence

import pytest

from . import _frameworks, _role
from ._devices import discovery, hosts
from ._fixtures import xla_device, xla_rank, xla_world_size  # noqa: F401
from ._hazards import HAZARDS, Hazards
from ._report.facts import Facts
from ._report.whole_run import WholeRun
from ._settings.lost_tests import would_have_held_one
from ._settings.markers import note_that_the_plugin_is_loaded
from ._settings.options import OPTIONS, declare_options, read_options
from ._settings.per_test import is_marked
from ._settings.selection import Refusals, meets_other_hosts, select
from ._settings.sizes import one_per_size


def pytest_addoption(parser: pytest.Parser) -> None:
    declare_options(parser)
    note_that_the_plugin_is_loaded()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest.py may ask for the host, or import a framework.
    _apply_options(early_config, early_config.known_args_namespace)


def _apply_options(config: pytest.Config, command_line: object) -> None:
    options = config.stash[OPTIONS] = read_options(config, command_line)
    if _role.is_a_test_process(config):
        return  # told by the pytest process
    previous = discovery.settled()  # a test may run pytest in its own process
    discovery.settle(hosts.simulate(options.simulate) if options.simulate else None)
    config.add_cleanup(functools.partial(discovery.settle, previous))
    if options.simulate:  # also where there is a real TPU
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in _frameworks.cpu_variables(None).items():
            patch.setenv(name, value)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return _header() if config.stash[OPTIONS].any_for_this_run else []


def pytest_report_collectionfinish(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[str]:
    options = config.stash[OPTIONS]
    if config.option.verbose < 0 or pytest_report_header(config):
        return []
    return _header() if any(is_marked(item, options) for item in items) else []


def _header() -> list[str]:
    return [f"xla-isolate: the host is {discovery.host()}"]


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "xla_isolated(**keywords): run the test in a process of its own.",
        "xla_spawn(nprocs, **keywords): run the test on each of nprocs ranks, one per device.",
    ):
        config.addinivalue_line("markers", line)
    _apply_options(config, config.option)
    config.stash[HAZARDS] = Hazards()


def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.pluginmanager.register(WholeRun(session), "xla-isolate-run")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    hazards = collector.config.stash[HAZARDS] if isinstance(collector, pytest.File) else None
    if hazards:
        hazards.check()
    report = yield
    if hazards:
        hazards.check(collector.nodeid, collector.path)
    options = collector.config.stash[OPTIONS]
    if report.skipped and would_have_held_one(collector, options):
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        Facts(lost_module=str(reason).removeprefix("Skipped: ")).attach(report)
    report.result[:] = one_per_size(report.result)  # here, so that their ids can be selected
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, object, object]:
    result = yield
    items[:] = one_per_size(items)  # for the markers that hooks have added
    return result


# The innermost wrapper: the template must inherit what the others set up, such as live logs.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    if _role.is_a_test_process(config) or config.option.collectonly:
        return (yield)
    isolated, refused = select(session)
    if refused:
        config.pluginmanager.register(Refusals(refused), "xla-isolate-refusals")
    if not isolated and not meets_other_hosts(config, isolated):
        _prove_in_process(config)
        return (yield)
    hazards = config.stash[HAZARDS]
    hazards.check()
    if config.stash[OPTIONS].isolate == "off":
        from ._parent.unisolated import run_unisolated as take_over
    else:
        from ._parent.supervisor import supervise as take_over
    with take_over(session, isolated, hazards):
        _prove_in_process(config)  # after the fork: a test's process has its own proof
        return (yield)


def _prove_in_process(config: pytest.Config) -> None:
    if config.stash[OPTIONS].strict:
        from ._proof.in_process import InProcessProof

        config.pluginmanager.register(InProcessProof(), "xla-isolate-proof")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    options = item.config.stash[OPTIONS]
    if _role.is_a_test_process(item.config) or options.isolate == "off":
        return
    if is_marked(item, options):
        pytest.fail(
            f"{item.nodeid} is marked for isolation, but was about to run in the pytest process."
            " Add the marker by the end of collection: a fixture is too late.",
            pytrace=False,
        )
