"""Any process: the rules file, which gives settings to tests whose own files stay unedited."""

import contextlib
import difflib
import fnmatch
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from .._compat import MarkExpression
from .._model.settings import selector
from . import keywords, values

_PARSERS = keywords.OF_ISOLATED | keywords.OF_SPAWN | keywords.OF_RULES_ALONE

Names = tuple[str, ...]  # that lead to a test within its file


class _Rule(NamedTuple):
    """One ``[[rule]]``."""

    pattern: re.Pattern[str]
    files: re.Pattern[str]  # the same, without what follows '::'
    keywords: dict[str, Any]
    is_for_all: bool
    marks: MarkExpression | None

    def allows(self, item: pytest.Item | None) -> bool:
        """Whether the rule's marks fit. They never fit a file or a class as a whole."""
        return self.marks is None or (item is not None and self.marks.selects(item))

    def may_allow_one_in(self, file: Path) -> bool:
        """Whether the marks may fit a test in the file's text, even one that was not defined."""
        if self.marks is None or self.marks.selects(None) or file.is_dir():
            return True
        with contextlib.suppress(OSError):
            return not self.marks.names.isdisjoint(re.findall(r"\w+", file.read_text("latin-1")))
        return False


class Rules:
    """The rules of one file, in order. Their paths are relative to that file."""

    def __init__(self, path: str, check_paths: bool) -> None:
        """Read the file. Raises UsageError."""
        self._path = path
        self._directory = os.path.dirname(path)
        self._check_paths = check_paths
        self._rules: list[_Rule] = []
        self._of_tests: list[tuple[int, str]] = []  # the globs with '::', by their rule's number
        self._spellings: dict[Path, set[str]] = {}
        where = f"--xla-rules: {path}"
        try:
            for number, table in enumerate(_read(path), start=1):
                where = f"--xla-rules: {path}, rule {number}"
                self._rules.append(self._parse(table))
        except (OSError, ValueError) as error:
            raise pytest.UsageError(f"{where}: {error}") from None

    def keywords_for(
        self, file: Path, *names: Names, item: pytest.Item | None = None
    ) -> dict[str, Any] | None:
        """The keywords of every rule that matches a test by any of its names, or a whole file.

        None if no rule does.
        """
        ids = ["::".join([path, *name]) for path in self._relative(file) for name in names or [()]]
        found = [
            rule for rule in self._rules if any(map(rule.pattern.match, ids)) and rule.allows(item)
        ]
        return {k: v for rule in found for k, v in rule.keywords.items()} if found else None

    def keywords_for_all(self) -> dict[str, Any]:
        """The keywords of the rules that match everything, without ``devices`` if rules differ."""
        given = {k: v for rule in self._rules if rule.is_for_all for k, v in rule.keywords.items()}
        if len({rule.keywords.get("devices", given.get("devices")) for rule in self._rules}) > 1:
            given.pop("devices", None)
        return given

    def may_match_in(self, file: Path) -> bool:
        return any(self._that_may_match_in(file))

    def values_by_marks(self, keyword: str, file: Path) -> Iterator[Any]:
        """The values of that keyword which rules with marks may give to tests of that file."""
        for rule in self._that_may_match_in(file):
            if rule.marks and (value := rule.keywords.get(keyword)):
                yield from values.each(value)

    def _that_may_match_in(self, file: Path) -> Iterator[_Rule]:
        for rule in self._rules:
            if any(map(rule.files.match, self._relative(file))) and rule.may_allow_one_in(file):
                yield rule

    def unknown_marks(self, known: Collection[str]) -> str | None:
        """The error for any names in a rule's ``marks`` that are not among ``known``."""
        lines = []
        for number, rule in enumerate(self._rules, start=1):
            for name in sorted(rule.marks.names.difference(known) if rule.marks else ()):
                close = difflib.get_close_matches(name, known, 1, 0.8)
                hint = f"the nearest is {close[0]!r}" if close else "add it to pytest's `markers`"
                lines.append(
                    f"--xla-rules: {self._path}, rule {number}: marks names {name!r}, which is"
                    f" neither registered nor on a collected test; {hint}"
                )
        return "\n".join(lines) or None

    def misspelt(
        self, whole: Mapping[Path, Collection[Names]], python_files: Sequence[str]
    ) -> str | None:
        """The error for globs that name no test, where ``whole`` has every file that they cover."""
        ids = {
            path: ["::".join([path, *names]) for names in tests]
            for file, tests in (whole.items() if self._of_tests else ())
            for path in self._relative(file)
        }
        lines = []
        for number, glob in self._of_tests:
            file = glob.partition("::")[0]
            covers, names = selector([file]).match, selector([glob]).match
            known = list(filter(covers, ids))
            tests = [test for path in known for test in ids[path]]
            unseen = (path for path in self._files_for(file) if covers(path) and path not in ids)
            if not known or any(map(names, tests)):
                continue
            if not any(_may_have_tests(path, python_files) for path in unseen):
                close = difflib.get_close_matches(glob, tests, 1, 0.8)
                hint = f"; the nearest is {close[0]!r}" if close else ""
                where = f"--xla-rules: {self._path}, rule {number}"
                lines.append(f"{where}: match = {glob!r} names no test{hint}")
        return "\n".join(lines) or None

    def _relative(self, file: Path) -> set[str]:
        if file not in self._spellings:  # either path may lead through a link
            self._spellings[file] = {
                os.path.relpath(resolve(file), resolve(self._directory))
                for resolve in (os.path.abspath, os.path.realpath)
            }
        return self._spellings[file]

    def _parse(self, table: dict[str, Any]) -> _Rule:
        given = dict(table)
        marks = _parse_marks(given.pop("marks")) if "marks" in given else None
        match = given.pop("match", "*" if marks else None)
        parsed = {name: _parse_keyword(name, value) for name, value in given.items()}
        globs = [match] if isinstance(match, str) else match
        if not (isinstance(globs, list) and globs and all(type(glob) is str for glob in globs)):
            raise ValueError(
                "it needs a match: a glob on the test's id, or a list of them. Or marks, as for -m"
            )
        if marks and (of_a_file := parsed.keys() & keywords.OF_RULES_ALONE):
            raise ValueError(f"{min(of_a_file)} is for a whole file, so it cannot go with marks")
        others = parsed.keys() - keywords.OF_SPAWN.keys() - keywords.OF_RULES_ALONE.keys()
        if "devices" in parsed and not keywords.ranks_take_devices(parsed):
            others.add("devices")
        if (spawning := parsed.keys() & keywords.MEAN_SPAWN) and others:
            raise ValueError(
                f"{max(spawning)} makes it xla_spawn, which does not take {min(others)}"
            )
        if parsed.get("script") and any("::" in glob for glob in globs):
            raise ValueError("a script is a whole file, so its match cannot have '::'")
        globs = list(map(self._checked, globs))
        self._of_tests += [(len(self._rules) + 1, glob) for glob in globs if "::" in glob]
        files = selector(glob.partition("::")[0] for glob in globs)
        is_for_all = not marks and bool({"*", "*.py"} & {*globs})
        return _Rule(selector(globs), files, parsed, is_for_all, marks)

    def _checked(self, glob: str) -> str:
        file, separator, test = glob.strip().partition("::")
        if file:
            file = os.path.relpath(os.path.join(self._directory, file), self._directory)
            file = "*" if file == os.curdir else file
        if self._check_paths and not any(map(selector([file]).match, self._files_for(file))):
            raise ValueError(f"match = {glob!r} names no file in {self._directory}")
        return file + separator + test

    def _files_for(self, glob: str) -> Iterator[str]:
        """The files that a glob could match."""
        fixed, *wild = re.split(r"[*?]", glob, maxsplit=1)
        start = os.path.join(self._directory, os.path.dirname(fixed) if wild else fixed)
        if os.path.isfile(start):
            yield fixed
        for directory, _, names in os.walk(start):
            relative = os.path.relpath(directory, self._directory)
            yield from (os.path.normpath(os.path.join(relative, name)) for name in names)


def _may_have_tests(path: str, python_files: Sequence[str]) -> bool:
    patterns = map(os.path.basename, python_files)
    return any(fnmatch.fnmatch(os.path.basename(path), pattern) for pattern in patterns)


def _read(path: str) -> list[dict[str, Any]]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    rules = document.pop("rule", [])
    if document:
        raise ValueError(f"unknown key {min(document)!r}: every setting belongs under [[rule]]")
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise ValueError("each rule begins with [[rule]], in double brackets")
    return rules


def _parse_marks(text: Any) -> MarkExpression:
    try:
        if not (isinstance(text, str) and text.strip()):
            raise ValueError('expected an expression as for -m, such as "big and not slow"')
        return MarkExpression(text)
    except ValueError as error:
        raise ValueError(f"marks = {text!r}: {error}") from None


def _parse_keyword(name: str, value: Any) -> Any:
    if name not in _PARSERS:
        raise ValueError(f"unknown key {name!r}; a rule takes match, marks, {', '.join(_PARSERS)}")
    try:
        return _PARSERS[name](_with_unsets(value) if name == "env" else value)
    except ValueError as error:
        raise ValueError(f"{name} = {value!r}: {error}") from None


def _with_unsets(env: Any) -> Any:
    """Turn ``false`` into None, which unsets a variable and which TOML lacks."""
    if isinstance(env, dict):
        return {name: None if value is False else value for name, value in env.items()}
    return list(map(_with_unsets, env)) if isinstance(env, list) else env
