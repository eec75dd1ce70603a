"""Any process: where each plugin does its work with ``--xla-isolate=shared``.

A plugin whose hooks ran in two processes would count twice, or overwrite its results with empty
ones. So plugins and conftest files work in the lasting process, where the tests are. Only those
that tell or steer the whole run stay in the pytest process, which sees every crash.
"""

import pytest

from .._compat import module_of, mute
from . import copies, refusals, snapshots

_XDIST = ("xdist", "__channelexec__")  # the second is its name in its workers
_STAY = {
    "_pytest",
    copies.package_of(__name__),
    "pytest_cov",
    "pytest_html",
    "pytest_reportlog",
    "pytest_rerunfailures",
    *_XDIST,
}
SELECTORS = ("lfplugin", "stepwiseplugin")  # pytest's own, which say what they have left out
END_HOOKS = (  # what the process that finishes the session calls
    "pytest_cmdline_main",
    "pytest_runtest_logreport",
    "pytest_runtestloop",
    "pytest_sessionfinish",
    "pytest_terminal_summary",
    "pytest_unconfigure",
)
_OF_A_SESSION = (
    "pytest_collect",
    "pytest_deselected",
    "pytest_keyboard_interrupt",
    "pytest_report_collectionfinish",
    "pytest_report_header",
    "pytest_runtest_",
    "pytest_session",
    "pytest_terminal_summary",
    "pytest_warning_recorded",
)


def goes_with_the_tests(config: pytest.Config, plugin: object) -> bool:
    if plugin is config.pluginmanager.get_plugin("terminalreporter"):  # whoever has replaced it
        return False
    return _package(plugin) not in _STAY


def must_outlive_a_crash(item: pytest.Item) -> bool:
    """Whether what plugins gather in this test is sent at once, though that takes time.

    Otherwise a later crash would drop new snapshots, or hide that a benchmark has got slower.
    """
    return snapshots.is_updating(item.config) or "benchmark" in getattr(item, "fixturenames", ())


def with_a_loop_of_their_own(config: pytest.Config) -> list[object]:
    """Plugins that may replace pytest's test loop. That steers the run, so it stays."""
    impls = config.hook.pytest_runtestloop.get_hookimpls()
    plugins = (impl.plugin for impl in impls if not (impl.wrapper or impl.hookwrapper))
    return [plugin for plugin in plugins if goes_with_the_tests(config, plugin)]


def _package(plugin: object) -> str:
    return copies.package_of(module_of(plugin))


def those_that_stay(config: pytest.Config) -> list[object]:
    plugins = config.pluginmanager.get_plugins()
    return [plugin for plugin in plugins if not goes_with_the_tests(config, plugin)]


def send_away(config: pytest.Config) -> None:
    """In the pytest process: those that go with the tests take no part in its session."""
    for hook in [name for name in dir(config.hook) if name.startswith(_OF_A_SESSION)]:
        mute(config, hook, lambda plugin: goes_with_the_tests(config, plugin))
    stay = [*those_that_stay(config), *with_a_loop_of_their_own(config)]
    mute(config, "pytest_runtestloop", lambda plugin: plugin not in stay)
    # pytest's own choose among real items too. Only xdist has yet to add its groups to the ids.
    mute(config, "pytest_collection_modifyitems", lambda plugin: _package(plugin) not in _XDIST)
    name = config.pluginmanager.get_name
    mute(config, "pytest_report_collectionfinish", lambda plugin: name(plugin) in SELECTORS)
    mute(config, "pytest_sessionfinish", lambda plugin: name(plugin) == "nfplugin")


def unconfigure(config: pytest.Config) -> None:
    """Now, so that a lasting process finds their ports free, and its files are not overwritten."""
    refusals.default_edits(config)
    manager = config.pluginmanager
    manager.subset_hook_caller("pytest_unconfigure", those_that_stay(config))(config=config)
    mute(config, "pytest_unconfigure", lambda plugin: goes_with_the_tests(config, plugin))
