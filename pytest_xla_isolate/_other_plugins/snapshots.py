"""Any process: syrupy, which deletes the snapshots that it did not see used."""

from collections.abc import Iterator

import pytest


def is_updating(config: pytest.Config) -> bool:
    return bool(vars(config.option).get("update_snapshots"))


def are_used(config: pytest.Config) -> bool:
    return bool(getattr(vars(config).get("_syrupy"), "_assertions", None))


def keep_unused(config: pytest.Config) -> list[str]:
    """Keep syrupy from deleting unused snapshots or failing for them, and return notes.

    Call this after the last test, if some did not tell which snapshots they use. Those that tests
    have queued are still written.
    """
    option = vars(config.option)
    if "warn_unused_snapshots" not in option:
        return []
    was_updating = option["update_snapshots"]
    option.update(update_snapshots=False, warn_unused_snapshots=True, disable_unused_snapshots=True)
    return ["no snapshot was deleted, because a test did not finish"] if was_updating else []


def missing_extensions(config: pytest.Config) -> Iterator[str]:
    """An error for each extension that tests have used, and whose class is not known here."""
    from . import copies

    session = vars(config).get("_syrupy")
    used = [vars(made).get("_extension") for made in getattr(session, "_assertions", ())]
    used += [
        key[0] for key, queued in getattr(session, "_queued_snapshot_writes", {}).items() if queued
    ]
    missing = [found for found in used if not copies.was_copied(found)]
    for name in sorted({(m if isinstance(m, type) else type(m)).__name__ for m in missing}):
        yield (
            f"syrupy needs the extension {name} in the pytest process, to write snapshots and to"
            " find unused ones. Define it at the top level of a module that a conftest.py imports."
        )
