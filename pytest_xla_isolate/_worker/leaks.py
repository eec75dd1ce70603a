"""A shared process: tells which settings a test has left changed.

This runs after every test, so it only compares, and makes text of nothing but a difference.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from os import getcwd  # a test may leave a mock in its place
from typing import Any

from .. import _frameworks
from .._frameworks.base import when_imported
from .._model import events, secrets
from .._process import wire

_UNSET = object()
_LONGEST = 200
_PYTESTS_OWN = "PYTEST_CURRENT_TEST"


class Leaks:
    """The watched settings. Make it before the first test."""

    def __init__(self) -> None:
        self._watched = [_Environment(), _Settings(_directory)]
        for framework in _frameworks.ALL:
            for module, read in framework.watched_settings().items():
                when_imported(module, functools.partial(self._watch, read))

    def _watch(self, read: Callable[[], Mapping[str, object]]) -> None:
        with contextlib.suppress(Exception):  # a suite may have put a mock in a framework's place
            self._watched.append(_Settings(read))

    def since_the_last_test(self) -> list[events.Changed]:
        found: list[events.Changed] = []
        for settings in self._watched:
            try:  # noqa: SIM105
                found += settings.changes()
            except Exception:  # what cannot be read or compared must not fail a test
                pass
        return found


class _Settings:
    """A group of watched values, by name. One that a library defines later is watched from then."""

    def __init__(self, read: Callable[[], Mapping[Any, object]]) -> None:
        self._read = read
        self._start = dict(read())
        self._last = self._start.copy()

    def changes(self) -> list[events.Changed]:
        if (now := self._read()) == self._last:
            return []
        last, self._last = self._last, dict(now)
        return [*self._differences(last, self._last)]

    def _differences(
        self, last: dict[Any, object], now: dict[Any, object]
    ) -> Iterator[events.Changed]:
        for name, value in now.items():
            start = self._start.setdefault(name, value)
            if value != last.get(name, value):
                yield events.Changed(name, None if value == start else (_text(start), _text(value)))


class _Environment(_Settings):
    """Reads the bytes behind ``os.environ``, since decoding them all would take far longer."""

    def __init__(self) -> None:
        super().__init__(lambda: getattr(os.environ, "_data", os.environ))

    def _differences(
        self, last: dict[Any, object], now: dict[Any, object]
    ) -> Iterator[events.Changed]:
        start, before, after = map(_decoded, (self._start, last, now))
        for name in sorted({*before, *after} - {_PYTESTS_OWN}):
            values = start.get(name, _UNSET), after.get(name, _UNSET)
            if values[1] != before.get(name, _UNSET):
                is_secret = secrets.is_secret(name)
                shown = _text(values[0], is_secret), _text(values[1], is_secret)
                setting = wire.text(f"os.environ[{name!r}]")
                yield events.Changed(setting, None if values[0] == values[1] else shown)


def _decoded(variables: dict[Any, Any]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}


def _directory() -> dict[str, str]:
    try:
        return {"the working directory": getcwd()}
    except OSError:
        return {"the working directory": "(deleted)"}


def _text(value: object, is_secret: bool = False) -> str:
    if value is _UNSET:
        return "unset"
    if is_secret:
        return secrets.HIDDEN
    text = repr(secrets.without_secrets(value)) if isinstance(value, str) else str(value)
    if len(text) > _LONGEST:  # flags are added at the end
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return wire.text(text)
