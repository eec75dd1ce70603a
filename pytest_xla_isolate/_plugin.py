"""Any process: the hooks that are always on. The rest is loaded only for an isolated test."""

import sys
from collections.abc import Generator

import pytest

from . import _options
from ._fixtures import ISOLATED_HERE, xla_device, xla_rank, xla_world_size  # noqa: F401
from ._hazards import Hazards
from ._options import OPTIONS
from ._report.summary import Summary
from ._settings import Settings, SettingsError, is_marked, settings_for
from ._sizes import one_per_size

_HAZARDS = pytest.StashKey[Hazards]()
_REFUSAL = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    _options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "xla_isolated(**keywords): run the test in a process of its own.",
        "xla_spawn(nprocs, **keywords): run the test on each of nprocs ranks, one per device.",
    ):
        config.addinivalue_line("markers", line)
    config.stash[OPTIONS] = _options.read(config)
    config.stash[_HAZARDS] = Hazards()
    config.pluginmanager.register(Summary(), "xla-isolate-summary")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    hazards = collector.config.stash[_HAZARDS] if isinstance(collector, pytest.File) else None
    if hazards:
        hazards.check("a conftest.py or a plugin")
    report = yield
    if hazards:
        hazards.check(collector.nodeid)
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
    if not isolated:
        return (yield)
    if config.stash[OPTIONS].isolate == "off":
        from ._parent.in_process import InProcess

        config.pluginmanager.register(InProcess(isolated), "xla-isolate-off")
        return (yield)

    from ._parent.supervisor import supervise

    with supervise(session, isolated, config.stash[_HAZARDS].check("a conftest.py or a plugin")):
        return (yield)


def _read_settings(session: pytest.Session) -> dict[pytest.Item, Settings]:
    options = session.config.stash[OPTIONS]
    isolated = {}
    for item in session.items:
        if options.isolate == "all" or is_marked(item, options):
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
