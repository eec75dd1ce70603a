"""Any process: the hooks that are always on. The rest is loaded only for an isolated test."""

import sys
from collections.abc import Generator, Sequence

import pytest

from . import _frameworks, _options
from ._devices import hosts
from ._fixtures import ISOLATED_HERE, xla_device, xla_rank, xla_world_size  # noqa: F401
from ._hazards import HAZARDS, Hazards
from ._lost_tests import misspellings, would_have_held_one
from ._markers import note_that_the_plugin_is_loaded
from ._options import OPTIONS, Options
from ._report.facts import Facts
from ._report.summary import Summary
from ._settings import Settings, SettingsError, is_marked, meets_other_hosts, settings_for
from ._sizes import one_per_size

_REFUSAL = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    _options.declare(parser)
    note_that_the_plugin_is_loaded()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest.py may ask for the host, or import a framework.
    _read_options(early_config, early_config.known_args_namespace)


def _read_options(config: pytest.Config, command_line: object) -> None:
    options = config.stash[OPTIONS] = _options.read(config, command_line)
    if ISOLATED_HERE in config.stash:
        return  # told by the pytest process
    previous = hosts.settle(hosts.simulate(options.simulate) if options.simulate else None)
    config.add_cleanup(lambda: hosts.settle(previous) and None)
    if options.simulate:  # also where there is a real TPU
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in _frameworks.cpu_variables(None).items():
            patch.setenv(name, value)


def pytest_report_header(config: pytest.Config) -> list[str]:
    # These may be set for a whole machine, so they do not show that there is work.
    return (
        _header()
        if config.stash[OPTIONS]._replace(lock_dir=None, pod=(), pod_index=None) != Options()
        else []
    )


def pytest_report_collectionfinish(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[str]:
    options = config.stash[OPTIONS]
    if config.option.verbose < 0 or pytest_report_header(config):
        return []
    return _header() if any(is_marked(item, options) for item in items) else []


def _header() -> list[str]:
    return [f"xla-isolate: the host is {hosts.host()}"]


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "xla_isolated(**keywords): run the test in a process of its own.",
        "xla_spawn(nprocs, **keywords): run the test on each of nprocs ranks, one per device.",
    ):
        config.addinivalue_line("markers", line)
    _read_options(config, config.option)
    config.stash[HAZARDS] = Hazards()
    config.pluginmanager.register(Summary(config), "xla-isolate-summary")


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
    if ISOLATED_HERE in config.stash or config.option.collectonly:
        return (yield)
    isolated = _read_settings(session)
    if not isolated and not meets_other_hosts(config, isolated):
        _prove_in_process(config)
        return (yield)
    hazards = config.stash[HAZARDS]
    hazards.check()
    if config.stash[OPTIONS].isolate == "off":
        from ._parent.in_process import run_in_process as take_over
    else:
        from ._parent.supervisor import supervise as take_over
    with take_over(session, isolated, hazards):
        _prove_in_process(config)  # after the fork: a test's process has its own proof
        return (yield)


def _prove_in_process(config: pytest.Config) -> None:
    if config.stash[OPTIONS].strict:
        from ._proof.in_process import InProcessProof

        config.pluginmanager.register(InProcessProof(), "xla-isolate-proof")


def _read_settings(session: pytest.Session) -> dict[pytest.Item, Settings]:
    options = session.config.stash[OPTIONS]
    isolated = {}
    names = {item: {mark.name for mark in item.iter_markers()} for item in session.items}
    misspelt = misspellings(set().union(*names.values()), session.config)
    for item, own in names.items():
        if wrong := sorted(own & misspelt.keys()):
            hint = f"there is no marker {wrong[0]}: it is spelt {misspelt[wrong[0]]}"
            item.stash[_REFUSAL] = f"{item.nodeid}: {hint}"
        elif options.isolate == "all" or (own and is_marked(item, options)):
            try:
                if sys.platform == "win32" and options.isolate != "off":
                    raise SettingsError(f"{item.nodeid}: tests cannot be isolated on Windows")
                isolated[item] = settings_for(item, options)
            except SettingsError as error:
                item.stash[_REFUSAL] = str(error)
    return isolated


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if refusal := item.stash.get(_REFUSAL, None):
        pytest.fail(refusal, pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    options = item.config.stash[OPTIONS]
    if ISOLATED_HERE in item.config.stash or options.isolate == "off":
        return
    if is_marked(item, options):
        pytest.fail(
            f"{item.nodeid} is marked for isolation, but was about to run in the pytest process."
            " Add the marker by the end of collection: a fixture is too late.",
            pytrace=False,
        )
