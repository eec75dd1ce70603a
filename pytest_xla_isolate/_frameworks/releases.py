"""Any process: whether the imported frameworks are releases that the plugin works with."""

import re
import sys
from collections.abc import Iterator

from .._errors import Unsupported
from . import imported

Release = tuple[int, int]


def check() -> None:
    """Raises Unsupported for one that is too old."""
    for name, release, (oldest, newest) in _releases():
        if release < oldest:
            raise Unsupported(
                f"{name} is too old for pytest-xla-isolate, which works with"
                f" {_text(oldest)} to {_text(newest)}"
            )


def untested() -> list[str]:
    """A newer release gets its chance, so that nightly builds can be tested."""
    return [
        f"{name} is newer than the {_text(newest)} that this plugin has been tested with"
        for name, release, (_, newest) in _releases()
        if release > newest
    ]


def _releases() -> Iterator[tuple[str, Release, tuple[Release, Release]]]:
    for framework in imported():
        version = getattr(sys.modules[framework.MODULE], "__version__", "")
        if framework.TESTED and (found := re.match(r"(\d+)\.(\d+)", str(version))):
            yield f"{framework.MODULE} {version}", (int(found[1]), int(found[2])), framework.TESTED


def _text(release: Release) -> str:
    return ".".join(map(str, release))
