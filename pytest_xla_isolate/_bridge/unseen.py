"""The pytest process: finds the tests that exist only under the ``env`` that they ask for.

It collects under its own environment, so it would never run them, and nobody would miss them.
Each process that collects under an ``env`` says which tests it has. Where no test leads to such a
process, the file is listed for that purpose. Of those tests, only the ones count that the run asks
for, and that have not run in the place of another case of their function. The same holds
for a test's own ``devices``.

Under ``--xla-isolate=shared`` the plugin works in the lasting process that collects the run, which
sends its survey.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .._config import state
from .._config.markers import environments_of, merged_keywords, names_in_file, original_names
from .._config.values import SettingsError, each
from .._config.written import written_in
from .._devices import discovery
from .._model.cases import Cases, Names, Survey, function_of, paired
from .._model.listing import Written
from .._model.settings import Environment

if TYPE_CHECKING:
    from .._model.events import Collected

PLUGIN = "xla-isolate-unseen"
_COMPUTED = (
    "The import did not define this test, and nothing tells whether env={} would. Write its env"
    " as a literal or a name, or always define the test, with skipif where it cannot run."
)


class Unseen:
    """A plugin that notes what was collected, and what the run asks for."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._config = config = session.config
        self._started: dict[str, list[pytest.Collector]] = defaultdict(list)  # by id
        self._roots: dict[Path, pytest.Collector] = {}
        self._items: dict[Path, list[pytest.Item]] = defaultdict(list)  # selected or not
        self._cases: dict[Path, dict[Names, Cases]] = {}
        self._whole: set[Path] = set()
        self._skipped: set[Path] = set()
        self._failed: set[Path] = set()
        is_a_rerun = config.getoption("lf", False)
        self._last_failed = set(config.cache.get("cache/lastfailed", {}) if is_a_rerun else ())
        # Not cached_property: pytest 8 reads every attribute of a plugin as it is registered.
        for name in ("_searched", "to_list", "under_unknown_envs"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if not isinstance(collector, pytest.Session | pytest.Directory):
            self._started[collector.nodeid].append(collector)

    @pytest.hookimpl(wrapper=True, trylast=True)  # before --lf leaves tests out
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        for node in report.result:
            if isinstance(node, pytest.Item):
                self._items[node.path].append(node)
        if _is_a_root(collector):
            self._roots[collector.path] = collector
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Note how each file ended. pytest reports no file that it only searched for a node id."""
        for collector in self._started.get(report.nodeid, ()):
            if report.failed:
                self._failed.add(collector.path)
            if report.skipped:
                self._skipped.add(collector.path)
            if _is_a_root(collector):
                self._whole.add(collector.path)

    def cases_beside(self, item: pytest.Item) -> Cases | None:
        """All the collected cases of that test's function, or None if it has no parameters."""
        if not hasattr(item, "callspec"):
            return None
        return self._cases_in(item.path).get(function_of(_listed_names(item)))

    def _cases_in(self, path: Path) -> dict[Names, Cases]:
        if path not in self._cases:
            from .._config.fingerprints import Fingerprints, cases_of

            take = Fingerprints().of
            self._cases[path] = cases_of(
                self._items[path],
                _listed_names,
                lambda item: vars(item)["fingerprint"] if "node" in vars(item) else take(item),
            )
        return self._cases[path]

    def _asked_for(self) -> dict[Path, list[Names]]:
        """By file: the tests, functions and classes that the run is for. No names mean all."""
        config = self._config
        asked: dict[Path, list[Names]] = {path: [()] for path in self._whole}
        for argument in config.args:
            file, names = _split(argument)
            module = f"/{file.replace('.', '/')}.py"  # with --pyargs
            given = Path(os.path.abspath(config.invocation_params.dir / file))
            for path in self._roots if names else ():
                if path == given or (config.option.pyargs and str(path).endswith(module)):
                    asked.setdefault(path, []).append(names)
        failed: dict[Path, list[Names]] = defaultdict(list)
        for file, names in map(_split, self._last_failed):
            failed[config.rootpath / file].append(names)
        # --lf runs everything, unless it has collected a test that failed.
        collected = config.stash.get(state.COLLECTED, []) if failed else []
        if any(_is_among(names_in_file(item), failed[item.path]) for item in collected):
            asked = {
                path: [names for names in failed[path] if _is_among(names, own)]
                + [names for names in own if _is_among(names, failed[path])]
                for path, own in asked.items()
            }
        return {path: own for path, own in asked.items() if own and path not in self._failed}

    def _searched(self) -> dict[pytest.Collector, list[Written]]:
        """The files in which to look for hidden tests, with the keywords of those asked for."""
        config, found = self._config, {}
        if config.stash[state.OPTIONS].isolate == "off" or not sys.platform.startswith("linux"):
            return {}
        deselected = tuple(config.getoption("deselect", None) or ())
        for path, asked in self._asked_for().items():
            if not f"{(file := self._roots[path]).nodeid}::".startswith(deselected):
                written = vars(file).get("listed_keywords")  # a stand-in's
                if written is None:
                    written = written_in(config, path, path in self._skipped)
                outermost = {function_of(names)[:1] for names in asked if names}
                found[file] = [one for one in written if () in asked or one.names[:1] in outermost]
        return found

    def _missing(self, file: pytest.Collector) -> list[Written]:
        """The conditional tests that were not collected, and their keywords.

        An expression that a collected test also has is left out, since its value is known.
        """
        written = self._searched()[file]
        tests = map(function_of, map(_listed_names, self._items[file.path] if written else ()))
        present = {names[:n] for names in tests for n in range(1, len(names) + 1)}
        known = {one.computed for one in written if one.names in present} - {None}
        missing = (one for one in written if one.is_conditional and one.names not in present)
        return [one for one in missing if one.computed not in known]

    def without_a_test(
        self, keyword: str, or_missing: bool = False
    ) -> Iterator[tuple[pytest.Collector, Any]]:
        """Each value of that keyword which a file is given, and none of its collected tests has.

        ``or_missing`` adds those that a conditional test which was not collected can have. Other
        tests with such a value may be deselected, or run in a fork that imports nothing again.
        """
        collectors = defaultdict(list)
        for collector in itertools.chain(*self._started.values()):
            collectors[collector.path].append(collector)
        rules = self._config.stash.get(state.RULES, None)
        for file, written in self._searched().items():
            inherited = [
                *_values(keyword, collectors[file.path]),
                *(rules.values_by_marks(keyword, file.path) if rules else ()),
            ]
            if any(given := [*inherited, *_written(keyword, written)]):
                seen = {*_values(keyword, self._items[file.path])}
                if or_missing and (missing := self._missing(file)):
                    seen -= {*inherited, *_written(keyword, missing)}
                yield from ((file, v) for v in dict.fromkeys(given) if v and v not in seen)

    def to_list(self) -> list[tuple[pytest.Collector, Environment, int | None]]:
        """The files that may have more tests under an env, or with a number of devices."""
        if getattr(self._config, "workerinput", {}).get("workerid", "gw0") != "gw0":
            return []  # one of xdist's workers is enough
        mode = self._config.stash[state.OPTIONS].isolate
        found: list[tuple[pytest.Collector, Environment, int | None]] = [
            (file, env, None)
            for file, env in self.without_a_test("env", or_missing=True)
            if not (mode in ("imports", "shared") and env in environments_of(file))
        ]
        # Shared collects the run again for them. On an exclusive host, an import has all devices.
        if mode != "shared" and not discovery.host().is_exclusive:
            for file, count in self.without_a_test("devices", or_missing=True):
                found += [(file, env, count) for env in environments_of(file)]
        return found

    def under_unknown_envs(self) -> list["Collected"]:
        """An error for each test that was not defined, and whose env only its definition tells."""
        found = []
        for file in self._searched():
            missing = (one for one in self._missing(file) if one.keyword == "env" and one.computed)
            errors = {one.names: _COMPUTED.format(one.computed) for one in missing}
            if errors and file.path not in self._skipped:  # or the run's summary shows that
                from .._model.events import Collected

                found.append(Collected(str(file.path), (), {}, errors))
        return found

    def survey(self, files: Iterable[Path]) -> Survey:
        """What this collection has found, with the parametrized cases of those files."""
        known = set()
        for item in itertools.chain(self._session.items, *self._items.values()):
            known |= {(item.path, original_names(item)), (item.path, _listed_names(item))}
        running = {(item.path, _listed_names(item)) for item in self._session.items}
        cases = {path: self._cases_in(path) for path in files}
        return Survey(self._asked_for(), known, running, cases)


def failures(
    surveys: Sequence[Survey], collected: Sequence["Collected"], directory: Path
) -> list[str]:
    """The texts of the run's failure, if an environment has tests that no survey has."""
    survey = Survey({}, set(), set(), {})
    for other in surveys:
        survey.asked.update(other.asked)
        survey.known.update(other.known)
        survey.running.update(other.running)
        survey.cases.update(other.cases)

    def if_asked_for(file: str, tests: Iterable[Names]) -> dict[str, Names]:
        asked, path = survey.asked.get(Path(file), []), os.path.relpath(file, directory)
        return {"::".join((path, *names)): names for names in tests if _is_among(names, asked)}

    errors = {
        name: f"{name} could not be collected under an env of its file:\n\n{found.errors[names]}"
        for found in collected
        for name, names in if_asked_for(found.file, found.errors).items()
    }
    unseen = {
        name: None
        for file, tests in _unknown(survey, collected)
        for name in if_asked_for(file, tests)
    }
    if not unseen:
        return [*errors.values()]
    lines = "".join(f"\n  {name}" for name in unseen)
    return [
        *errors.values(),
        f"these tests exist only under their env, so they were never collected:{lines}"
        "\n\nGive their file that env in a rule, and run with --xla-isolate=imports or shared. Or"
        " define them under every environment, with skipif where they cannot run. If it is their"
        " devices that they need, shared takes those from a rule for all files, and imports from"
        " a rule for their file.",
    ]


def _unknown(survey: Survey, collected: Sequence["Collected"]) -> Iterator[tuple[str, list[Names]]]:
    """By file: the tests that were not collected, and have not run in the place of another."""
    orders = defaultdict(set)
    for found in collected:
        for function, cases in found.cases.items():
            orders[found.file, function, frozenset(cases)].add(tuple(cases))
    for found in collected:
        path, stood_in = Path(found.file), set()
        for function, cases in found.cases.items():
            listed = survey.cases.get(path, {}).get(function)
            # Where processes order the same cases differently, one may have run for another.
            if listed and len(orders[found.file, function, frozenset(cases)]) == 1:
                for name, own in paired(listed, cases).items():
                    if (path, (*function[:-1], name)) in survey.running:
                        stood_in.add((*function[:-1], own))
        unknown = (names for names in found.tests if (path, names) not in survey.known)
        yield found.file, [names for names in unknown if names not in stood_in]


def _is_a_root(collector: pytest.Collector) -> bool:
    above = pytest.Session | pytest.Directory
    return isinstance(collector.parent, above) and not isinstance(collector, above)


def _listed_names(item: pytest.Item) -> Names:
    """The names that lead to a test in its file, before any hook renamed its stand-in."""
    *parents, name = original_names(item)
    return (*parents, getattr(getattr(item, "node", None), "name", name))


def _split(nodeid: str) -> tuple[str, Names]:
    """Split a node id into its file and its names. Parameters may hold any character."""
    head, bracket, parameters = nodeid.partition("[")
    file, *names = head.split("::")
    return file, (*names[:-1], names[-1] + bracket + parameters) if names else ()


def _is_among(names: Names, wanted: Sequence[Names]) -> bool:
    forms = (names, function_of(names)) if names else (names,)
    return any(form[: len(start)] == start for start in wanted for form in forms)


def _written(keyword: str, written: Iterable[Written]) -> Iterator[Any]:
    return (value for one in written if one.keyword == keyword for value in one.values)


def _values(keyword: str, nodes: Iterable[pytest.Item | pytest.Collector]) -> Iterator[Any]:
    """The values that markers and rules give to that keyword on those nodes."""
    for node in nodes:
        with contextlib.suppress(SettingsError):  # its tests fail with that
            yield from each(merged_keywords(node).get(keyword))
