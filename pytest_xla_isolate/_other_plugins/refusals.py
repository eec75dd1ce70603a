"""The pytest process: the uses of other plugins that would give a wrong result, if we went on."""

import os
from collections.abc import Collection, Iterator

import pytest

from . import dependency

_UNISOLATED = "Run that with --xla-isolate=off."


def refusals(
    session: pytest.Session, isolated: Collection[pytest.Item], jobs: object
) -> Iterator[str]:
    """Each names a plugin and the way out. A plugin that the run does not use has none."""
    option = vars(session.config.option)
    if jobs != 1 and any(map(dependency.is_recorded, session.items)):
        yield (
            "pytest-dependency needs each test's result before the next starts, so it cannot be"
            " used with --xla-jobs. Run with --xla-jobs=1."
        )
    if "inline_snapshot" in option:
        flags = option["inline_snapshot"] or os.environ.get("INLINE_SNAPSHOT_DEFAULT_FLAGS", "")
        edits = sorted({"create", "fix", "review", "trim", "update"} & {*flags.split(",")})
        if edits:
            yield (
                f"inline-snapshot cannot {edits[0]} the snapshots of isolated tests, since it sees"
                f" only its own process. {_UNISOLATED}"
            )
    if option.get("testmon") and not option.get("no-testmon"):
        yield (
            "pytest-testmon does not see which code an isolated test runs, and would not run it"
            f" again when that changes. Add --no-testmon, or: {_UNISOLATED.lower()}"
        )
