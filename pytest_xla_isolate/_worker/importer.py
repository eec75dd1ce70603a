"""A test's process that collects its own file, alone: to list its tests, or to run one.

The hooks that change the list of items run in the pytest process, which has the whole list. What
they did to an item is sent along, and repeated here.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from .. import _frameworks
from .._compat import PLAIN_CLASSES, callspec_fields, crash_message, mute
from .._config import state
from .._config.prefork import fixtures_of
from .._config.variants import renamed
from .._model import events, listing
from .._model.job import Run
from .._model.settings import Environment
from .._process import wire
from .._process.fork_server import Changes
from .._process.traces import STOP_SIGNAL
from .finder import Finder, NotFound
from .preload import Preloaded
from .reporter import Stop
from .script import start_as_a_program

Send = Callable[[events.Sent], None]


class Importer(Finder):
    """A finder that has no items until it is asked for one, and a plugin for that collection."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self.preloaded: Preloaded | None = None
        self._config = config
        self._file: Path | None = None
        self._has_collected = False
        self._reports: dict[pytest.Collector, pytest.CollectReport] = {}
        config.pluginmanager.register(self, "xla-isolate-importer")

    def begin(self, send: Send, changes: Changes) -> None:
        pid = os.getpid()

        def give_up(variables: Environment) -> None:
            send(events.SetEarly(variables))
            if os.getpid() != pid or not self._has_collected:
                os._exit(1)
            signal.raise_signal(STOP_SIGNAL)  # as the pytest process is about to, for teardown
            raise Stop("the test is to be started again")

        super().begin(send, changes)
        if self._file is None:
            safety = self._config.stash[state.FORK_SAFETY]
            safety.set_generators("")
            if self.preloaded:
                self.preloaded.hide()
            safety.watch()
        if self.preloaded:
            self.preloaded.expect(changes, give_up)

    def collect(self, session: pytest.Session, file: str, args: tuple[str, ...] | None) -> None:
        """With ``args``, as a program is started. Raises NotFound if the import exits."""
        self._file = Path(file)
        sys.argv[:] = [os.path.relpath(file)]
        if args is not None:
            start_as_a_program(file, args)
        # pytest takes a bracket in an argument for the start of parameters, so let it search.
        self._config.args = [os.path.dirname(file.partition("[")[0]) if "[" in file else file]
        try:
            self._config.hook.pytest_collection(session=session)
        except SystemExit as error:
            code = error.code if isinstance(error.code, int) else int(error.code is not None)
            said = "" if isinstance(error.code, int | None) else f"\n\n{error.code}"
            raise NotFound(f"exit code {code}: the module called sys.exit{said}") from None
        # absltest.main() would parse them, and its cases cannot make files until somebody has.
        flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
        if args is not None and flags is not None and not flags.is_parsed():
            flags(sys.argv, known_only=True)
        self._config.stash[state.FORK_SAFETY].finish()
        self._has_collected = True

    def item_for(self, session: pytest.Session, command: Run, send: Send) -> pytest.Item | None:
        _, file, names, _ = command.test
        if self._file is None:
            send(events.Phase("import"))
            self.collect(session, file, command.args)
        if not names:
            send(events.Listed(listing.dump(self._listing(), PLAIN_CLASSES)))
            return None
        item = self.find(command.test)
        return _edited(item, **pickle.loads(command.edits)) if command.edits else item

    def pytest_plugin_registered(self, plugin: object) -> None:
        if os.path.basename(getattr(plugin, "__dict__", {}).get("__file__") or "") == "conftest.py":
            mute(self._config, "pytest_collection_modifyitems", lambda each: each is plugin)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        return not (self._file and self._file.is_relative_to(collection_path))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        self._reports[collector] = yield
        return self._reports[collector]

    def _listing(self) -> listing.Listing:
        files = [each for each in self._reports if isinstance(each, pytest.File)]
        # A conftest.py on the way may have failed here, though it did not in the pytest process.
        files = files or [each for each, report in self._reports.items() if not report.passed]  # type: ignore[misc]
        hazards = self._config.stash[state.FORK_SAFETY].by_file.values()
        return listing.Listing(
            collectors=[self._describe(each) for each in files],
            sections=wire.plain([part for each in files for part in self._reports[each].sections]),
            framework=next((each.module for each in _frameworks.imported()), None),
            hazard=next(iter(hazards), None),
        )

    def _describe(self, node: pytest.Item | pytest.Collector) -> listing.Node:
        inherited = node.parent.keywords if node.parent else ()
        described = listing.Node(
            name=wire.text(node.name),
            kind=type(node).__name__,
            role=_role(node),
            marks=list(node.own_markers),
            keywords=[wire.text(each) for each in node.keywords if each not in inherited],
            extra_keywords=list(map(wire.text, node.extra_keyword_matches)),
            attributes={},
        )
        if isinstance(node, pytest.Item):
            return described._replace(
                attributes=_attributes(node), fingerprint=self.values_of(node)
            )
        report = self._reports[node]
        if report.skipped and isinstance(report.longrepr, tuple):
            return described._replace(skip=wire.plain(report.longrepr))
        if not report.passed:
            error = wire.text(report.longreprtext)
            return described._replace(error=error, message=wire.plain(crash_message(report)))
        return described._replace(
            attributes={"obj": node.obj} if isinstance(node, pytest.Module | pytest.Class) else {},
            children=[self._describe(each) for each in report.result],
        )


def _role(node: pytest.Item | pytest.Collector) -> Any:
    roles = {
        "function": pytest.Function,
        "item": pytest.Item,
        "module": pytest.Module,
        "class": pytest.Class,
    }
    return next((role for role, kind in roles.items() if isinstance(node, kind)), "collector")


def _attributes(item: pytest.Item) -> dict[str, Any]:
    path, line, domain = item.reportinfo()
    found = {
        "reportinfo": (os.fspath(path), line, wire.text(domain)),
        "user_properties": wire.plain(item.user_properties),
        "callspec": callspec_fields(item),
        "xla_prefork": [*map(tuple, fixtures_of(item))],
    }
    if isinstance(item, pytest.Function):
        names = ("obj", "function", "module", "cls", "originalname", "fixturenames")
        found |= {name: getattr(item, name) for name in names}
    return found


def _edited(
    item: pytest.Item,
    name: str,
    marks: listing.Edit,
    fixturenames: listing.Edit,
    user_properties: list[tuple[str, object]],
) -> pytest.Item:
    own = marks.applied_to(listing.by_name(item.own_markers))
    fixtures = fixturenames.applied_to({each: each for each in getattr(item, "fixturenames", ())})
    if name != item.name:
        item = renamed(item, name) or item
    item.own_markers[:] = own
    item.keywords.update({mark.name: mark for mark in own})
    item.user_properties = user_properties
    if fixtures or hasattr(item, "fixturenames"):
        vars(item)["fixturenames"] = fixtures
    return item
