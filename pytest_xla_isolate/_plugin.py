"""Any process: the hooks that are always on. The rest is loaded only for an isolated test."""

import functools
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, cast

import pytest

from . import _frameworks
from ._bridge import cpu_only, summary, unseen
from ._bridge.selection import Refusals, meets_other_hosts, would_have_held_one
from ._compat import globals_of
from ._config import state
from ._config.markers import is_marked, note_that_the_plugin_is_loaded
from ._config.options import declare_options, read_options
from ._config.selection import refuse_other_systems, select
from ._config.state import FORK_SAFETY, OPTIONS
from ._config.variants import grouped_by_env, one_per_value
from ._devices import discovery
from ._fork_safety import ForkSafety
from ._model import hosts
from ._model.facts import Facts
from ._worker.fixtures import xla_device, xla_rank, xla_world_size  # noqa: F401


def pytest_addoption(parser: pytest.Parser) -> None:
    declare_options(parser)
    note_that_the_plugin_is_loaded()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    # A conftest.py may ask for the host, or import a framework.
    _apply_options(early_config, early_config.known_args_namespace)
    if early_config.stash[OPTIONS].doctor:
        # A conftest.py may start a runtime. Without it, the options that it adds would be errors.
        early_config.known_args_namespace.noconftest = True
        args.clear()
        return
    _watch_imports(early_config)
    _cache(early_config)
    _predict(early_config)


def _cache(config: pytest.Config) -> None:
    directory, name = config.stash[OPTIONS].cache, "xla-isolate-cache"
    if directory and not config.pluginmanager.has_plugin(name):
        from ._cache.plugin import Cache

        config.pluginmanager.register(Cache(config, directory), name)


def _predict(config: pytest.Config) -> None:
    names, name = config.stash[OPTIONS].predict, "xla-isolate-predict"
    if names and discovery.host().kind != "TPU" and not config.pluginmanager.has_plugin(name):
        from ._predict.in_the_test import InTheTest

        config.pluginmanager.register(plugin := InTheTest(names), name)
        plugin.start(config)


def _watch_imports(config: pytest.Config) -> None:
    if FORK_SAFETY not in config.stash:
        safety = config.stash[FORK_SAFETY] = ForkSafety()
        is_elsewhere = config.stash[OPTIONS].isolate in ("shared", "off")
        if not (is_elsewhere or state.is_a_test_process(config)) and discovery.host().is_exclusive:
            safety.runtime_start.watch()
            config.add_cleanup(safety.runtime_start.stop)


def pytest_plugin_registered(plugin_name: str, manager: pytest.PytestPluginManager) -> None:
    config: Any = manager.get_plugin("pytestconfig")
    if os.path.basename(plugin_name) == "conftest.py" and FORK_SAFETY in config.stash:
        name = os.path.relpath(plugin_name, config.invocation_params.dir)
        config.stash[FORK_SAFETY].check_the_runtime(name)


def pytest_collection_finish(session: pytest.Session) -> None:
    session.config.stash[FORK_SAFETY].runtime_start.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if OPTIONS not in config.stash:  # a conftest.py has loaded this plugin
        _apply_options(config, config.option)
    if (options := config.stash[OPTIONS]).doctor:
        from ._doctor.report import Examination

        refuse_other_systems(pytest.UsageError)
        found = Examination(discovery.host(), options, os.environ)
        print(found.text())
        return int(bool(found.obstacles))
    if FORK_SAFETY in config.stash:
        config.stash[FORK_SAFETY].check()  # after the first conftest.py files
    return None


@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_cmdline_main")
def pytest_cmdline_main_exit_code(config: pytest.Config) -> Generator[None, int, int]:
    chosen = yield
    run: summary.WholeRun | Any = config.pluginmanager.get_plugin("xla-isolate-run")
    return run.exit_code(chosen) if run else chosen


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    session.config.stash.setdefault(state.ENVIRONMENT, dict(os.environ))
    session.config.stash[FORK_SAFETY].excuse_descriptors()
    session.config.stash[FORK_SAFETY].check()
    session.config.stash[FORK_SAFETY].is_collecting = True


def _apply_options(config: pytest.Config, command_line: object) -> None:
    cpu_only.end()
    options = config.stash[OPTIONS] = read_options(config, command_line)
    if options.rules and state.RULES not in config.stash:
        from ._config.rules import Rules

        config.stash[state.RULES] = Rules(options.rules, not state.is_a_test_process(config))
    if state.is_a_test_process(config):
        return  # told by the pytest process
    previous = discovery.settled()  # a test may run pytest in its own process
    discovery.settle(hosts.simulate(options.simulate) if options.simulate else None)
    config.add_cleanup(functools.partial(discovery.settle, previous))
    if options.simulate:  # also where there is a real TPU
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in _frameworks.cpu_variables(None).items():
            patch.setenv(name, value)
    if options.isolate == "shared" and not options.doctor:
        from ._other_plugins import cleanups

        refuse_other_systems(pytest.UsageError)
        cpu_only.begin(config)
        cleanups.note(config)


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
    _watch_imports(config)  # where a conftest.py has loaded this plugin
    _cache(config)
    _predict(config)


def _leaves_the_collection_to_another(config: pytest.Config) -> bool:
    """Whether a lasting process collects the run in the place of this process.

    Not so for xdist's controller, which collects nothing, or for a run that shows fixtures.
    """
    option = vars(config.option)
    is_a_controller = (
        option.get("dist", "no") != "no" and option["tx"] and not option["collectonly"]
    )
    shows_fixtures = option["showfixtures"] or option["show_fixtures_per_test"]
    is_shared = config.stash[OPTIONS].isolate == "shared" and not state.is_a_test_process(config)
    return is_shared and not (is_a_controller or shows_fixtures)


@pytest.hookimpl(trylast=True, specname="pytest_configure")
def pytest_configure_last(config: pytest.Config) -> None:
    if _leaves_the_collection_to_another(config):
        from ._other_plugins import homes

        homes.send_away(config)


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    options = config.stash[OPTIONS]
    if options.trace and not state.is_a_test_process(config):
        from ._trace.plugin import Trace

        config.pluginmanager.register(Trace(config, options.trace), "xla-isolate-trace")
    run_costs = None
    if options.baseline or options.costs is not None:
        from ._bridge import costs

        if not state.is_a_test_process(config):
            costs.load_baseline(config)
        run_costs = costs.RunCosts(config)
    collects_for_the_run = (
        not state.is_a_test_process(config) or state.HAS_THE_PLUGINS in config.stash
    )
    if _leaves_the_collection_to_another(config):
        from ._bridge import shared

        config.pluginmanager.register(shared.SharedCollection(session), shared.PLUGIN)
    elif collects_for_the_run:
        config.pluginmanager.register(unseen.Unseen(session), unseen.PLUGIN)
    if state.RULES in config.stash and collects_for_the_run:
        from ._bridge.rule_check import RuleCheck

        config.pluginmanager.register(RuleCheck(), "xla-isolate-rules")
    config.pluginmanager.register(run := summary.WholeRun(session, run_costs), "xla-isolate-run")
    if (names := config.stash[OPTIONS].predict) and state.sees_the_whole_run(config):
        from ._predict.summary import Summary

        predicted = Summary(names, on_a_tpu=discovery.host().kind == "TPU")
        config.pluginmanager.register(predicted, "xla-isolate-predicted")
        run.checks.append(predicted.problem)
    if config.stash[OPTIONS].isolate == "imports" and not state.is_a_test_process(config):
        refuse_other_systems(pytest.UsageError)
        from ._bridge.collection import Listings

        if config.option.showfixtures or config.option.show_fixtures_per_test:
            raise pytest.UsageError(
                "a module's fixtures cannot be shown with --xla-isolate=imports, since it lives in"
                " another process. Add --xla-isolate=all."
            )

        config.pluginmanager.register(Listings(), "xla-isolate-listings")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    collectors = yield
    is_pytests = file_path.name in ("conftest.py", "__init__.py")
    if is_pytests or not state.ruled_for(parent.config, file_path).get("script"):
        return collectors
    from ._worker.script import ScriptFile

    return [ScriptFile.from_parent(parent, path=file_path)]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    safety = collector.config.stash[FORK_SAFETY]
    report = yield
    if isinstance(collector, pytest.File | pytest.Class):
        safety.check(collector.nodeid, str(collector.path))
    else:
        safety.check()  # a directory's conftest.py
    if isinstance(collector, pytest.Module) and (defined := globals_of(collector, report)):
        collector.config.stash.setdefault(state.GLOBALS, {})[collector.path] = defined
    options = collector.config.stash[OPTIONS]
    if report.skipped and would_have_held_one(collector, options):
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        summary.attach(Facts(lost_module=str(reason).removeprefix("Skipped: ")), report)
    for node in (collector, *report.result):
        node.stash[state.COLLECTED_MARKS] = list(node.own_markers)
    if not state.imports_alone(collector.config):
        report.result[:] = one_per_value(report.result)  # here, so that their ids can be selected
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, object, object]:
    config.stash[state.COLLECTED] = list(items)
    result = yield
    if not state.imports_alone(config):
        items[:] = grouped_by_env(one_per_value(items))  # also for markers that hooks have added
    return result


# The innermost wrapper: the fork server must inherit what the others set up, such as live logs.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    if state.is_a_test_process(config):
        return (yield)
    shared: Any = config.pluginmanager.get_plugin("xla-isolate-shared")
    if config.option.collectonly and not shared:
        return (yield)
    isolated, refused = shared.selection if shared else select(session)
    if refused:
        config.pluginmanager.register(Refusals(refused), "xla-isolate-refusals")
    files = cast(unseen.Unseen, config.pluginmanager.get_plugin(unseen.PLUGIN))
    has_work = shared or isolated or meets_other_hosts(config, isolated)
    if not (has_work or files.to_list() or files.under_unknown_envs()):
        _prove_in_process(config)
        return (yield)
    if config.stash[OPTIONS].isolate == "off":
        from ._bridge.in_process import run_unisolated as take_over
    else:
        from ._bridge.protocol import isolating as take_over
    with take_over(session, isolated):
        _prove_in_process(config)  # after the fork: a test's process has its own proof
        return (yield)


def _prove_in_process(config: pytest.Config) -> None:
    if config.stash[OPTIONS].strict:
        from ._bridge.in_process import InProcessProof

        config.pluginmanager.register(InProcessProof(), "xla-isolate-proof")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    options = item.config.stash[OPTIONS]
    if state.is_a_test_process(item.config) or options.isolate == "off":
        return
    if is_marked(item, options):
        pytest.fail(
            f"{item.nodeid} is marked for isolation, but was about to run in the pytest process."
            " Add the marker by the end of collection: a fixture is too late.",
            pytrace=False,
        )
