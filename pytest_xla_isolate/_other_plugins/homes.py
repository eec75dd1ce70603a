"""Any process: where each plugin does its work with ``--xla-isolate=shared``.

A plugin whose hooks ran in two processes would count twice, or overwrite its results with empty
ones. So plugins and conftest files work in the lasting process, where the tests are. Only those
that tell or steer the whole run stay in the pytest process, which sees every crash.
"""

import types
from collections.abc import Generator

import pytest

from .._compat import module_of, mute
from . import copies, gathered, snapshots

_XDIST = ("xdist", "__channelexec__")  # the second is its name in its workers
STAY = {
    "_pytest",
    copies.package_of(__name__),
    "pytest_cov",
    "pytest_html",
    "pytest_reportlog",
    "pytest_rerunfailures",
    *_XDIST,
}
SELECTORS = ("lfplugin", "stepwiseplugin")  # pytest's own, which say what they have left out
_END_HOOKS = (  # what the process that finishes the session calls
    "pytest_cmdline_main",
    "pytest_runtest_logreport",
    "pytest_runtestloop",
    "pytest_sessionfinish",
    "pytest_terminal_summary",
    "pytest_unconfigure",
)
_OWN_LOOP = (
    "its pytest_runtestloop replaces pytest's loop, which a lasting process cannot follow."
    " Use --xla-isolate=all, without scope='session'."
)
_OF_A_SESSION = (
    "pytest_collect",
    "pytest_deselected",
    "pytest_keyboard_interrupt",
    "pytest_report_collectionfinish",
    "pytest_report_header",
    "pytest_runtest",
    "pytest_session",
    "pytest_terminal_summary",
    "pytest_warning_recorded",
)


def goes_with_the_tests(config: pytest.Config, plugin: object) -> bool:
    if plugin is config.pluginmanager.get_plugin("terminalreporter"):  # whoever has replaced it
        return False
    return _package(plugin) not in STAY


def must_outlive_a_crash(item: pytest.Item) -> bool:
    """Whether what plugins gather in this test is sent at once, though that takes time.

    Otherwise a later crash would drop new snapshots, or hide that a benchmark has got slower.
    """
    return snapshots.is_updating(item.config) or "benchmark" in getattr(item, "fixturenames", ())


def with_end_hooks(config: pytest.Config) -> list[str]:
    """The plugins that go with the tests and act at the end, by names that hold in any process."""
    impls = (impl for hook in _END_HOOKS for impl in getattr(config.hook, hook).get_hookimpls())
    return sorted({_name(i.plugin) for i in impls if goes_with_the_tests(config, i.plugin)})


def finishers(config: pytest.Config) -> list[str]:
    """The same as ``with_end_hooks``, and the suite's code that has added a cleanup by now."""
    return sorted({*with_end_hooks(config), *map(_name, gathered.owners_of_cleanups(config))})


def _name(plugin: object) -> str:
    if isinstance(plugin, types.ModuleType):  # every conftest.py may have the same name
        return str(vars(plugin).get("__file__") or plugin.__name__)
    return f"{module_of(plugin)}.{type(plugin).__qualname__}"


class _NoTests:
    """A plugin that keeps another's loop from running a test unwatched."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        raise pytest.UsageError(_OWN_LOOP)
        yield


def call_the_other_loops(session: pytest.Session) -> None:
    """Call other plugins' ``pytest_runtestloop``, which may prepare or stop the run.

    Raises UsageError if one would take the place of ours.
    """
    config, manager = session.config, session.config.pluginmanager
    impls = config.hook.pytest_runtestloop.get_hookimpls()
    loops = [impl.plugin for impl in impls if not (impl.wrapper or impl.hookwrapper)]
    loops = [plugin for plugin in loops if goes_with_the_tests(config, plugin)]
    manager.register(guard := _NoTests())
    for plugin in loops[::-1]:
        hook = manager.subset_hook_caller("pytest_runtestloop", manager.get_plugins() - {plugin})
        try:
            if hook(session=session) is not None:
                raise pytest.UsageError(_OWN_LOOP)
        except pytest.UsageError as error:
            raise pytest.UsageError(f"{_name(plugin)}: {error}") from None
    manager.unregister(guard)
    mute(config, "pytest_runtestloop", lambda plugin: plugin in loops)


def _package(plugin: object) -> str:
    return copies.package_of(module_of(plugin))


def those_that_stay(config: pytest.Config) -> list[object]:
    plugins = config.pluginmanager.get_plugins()
    return [plugin for plugin in plugins if not goes_with_the_tests(config, plugin)]


def send_away(config: pytest.Config) -> None:
    """In the pytest process: mute the session's hooks of the plugins that go with the tests."""
    for hook in [name for name in dir(config.hook) if name.startswith(_OF_A_SESSION)]:
        mute(config, hook, lambda plugin: goes_with_the_tests(config, plugin))
    # pytest's own choose among real items too. Only xdist has yet to add its groups to the ids.
    mute(config, "pytest_collection_modifyitems", lambda plugin: _package(plugin) not in _XDIST)
    name = config.pluginmanager.get_name
    mute(config, "pytest_report_collectionfinish", lambda plugin: name(plugin) in SELECTORS)
    mute(config, "pytest_sessionfinish", lambda plugin: name(plugin) == "nfplugin")
