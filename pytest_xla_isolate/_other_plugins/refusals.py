"""The pytest process: the uses of other plugins that would give a wrong result, if we went on."""

from collections.abc import Collection, Iterable, Iterator

import pytest

from .._compat import mute
from . import copies, dependency
from .gathered import is_an_installed_plugin

_EDITS = {"create", "fix", "review", "trim", "update"}
_DEFAULT_EDITS = pytest.StashKey[set[str]]()


def refuse(config: pytest.Config, reasons: Iterable[str]) -> None:
    """End the run if there is any reason. No plugin then replaces its files with empty results."""
    if found := [*reasons]:
        for hook in ("pytest_sessionfinish", "pytest_terminal_summary"):
            mute(config, hook, is_an_installed_plugin)
        raise pytest.UsageError(*found)


def refusals(
    session: pytest.Session, isolated: Collection[pytest.Item], jobs: object, has_parts: bool
) -> Iterator[str]:
    """The reasons to refuse this run. Each names a plugin that is in use, and the way out."""
    config = session.config
    if jobs != 1 and any(map(dependency.is_recorded, session.items)):
        yield (
            "pytest-dependency needs each test's result before the next starts, so it cannot be"
            " used with --xla-jobs. Run with --xla-jobs=1."
        )
    if has_parts and any(map(dependency.is_recorded, session.items)):
        yield (
            "pytest-dependency needs the tests in their usual order, but rules have some files"
            " collected apart. Run with --xla-isolate=all."
        )
    if edits := _inline_snapshot_edits(config, isolated):
        yield (
            f"inline-snapshot cannot {min(edits)} the snapshots of isolated tests, since it sees"
            " only its own process. Edit them with --xla-isolate=off, or only check them with"
            " --inline-snapshot=disable."
        )
    if getattr(vars(config).get("testmon_config"), "collect", False):
        yield (
            "pytest-testmon does not see which code an isolated test runs, and would not run it"
            " again when that changes. Add --no-testmon, or run with --xla-isolate=off."
        )


def default_edits(config: pytest.Config) -> set[str]:
    """The edits that inline-snapshot makes unasked. They are kept, since its end clears them."""
    state = copies.loaded("inline_snapshot.pytest_plugin", "state")
    edits = _EDITS & {*state().flags} if state and state().active else set()
    return config.stash.setdefault(_DEFAULT_EDITS, edits)


def _inline_snapshot_edits(config: pytest.Config, isolated: Collection[pytest.Item]) -> set[str]:
    if "inline_snapshot" not in vars(config.option):
        return set()
    if asked := config.option.inline_snapshot:
        return _EDITS & {*asked.split(",")}
    # In a terminal it edits by default, also for a suite that has no use for it.
    if not (edits := default_edits(config)):
        return set()
    files = {item.path for item in isolated if item.path.is_file()}
    return edits if any(b"inline_snapshot" in file.read_bytes() for file in files) else set()
