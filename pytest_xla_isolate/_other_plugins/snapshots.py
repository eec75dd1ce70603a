"""The pytest process: syrupy, which deletes the snapshots that it did not see used."""

import pytest


def keep_unused(config: pytest.Config) -> list[str]:
    """Call this after the last test, if some did not tell which they use. Returns notes.

    The snapshots that tests have queued are still written.
    """
    option = vars(config.option)
    if "warn_unused_snapshots" not in option:
        return []
    was_updating = option["update_snapshots"]
    option.update(update_snapshots=False, warn_unused_snapshots=True, disable_unused_snapshots=True)
    return ["no snapshot was deleted, because a test did not finish"] if was_updating else []
