"""Any process: the answer of ``host()``."""

import os

from .discovery import discover
from .hosts import Host

_settled: Host | None = None


def host() -> Host:
    """This host: ``kind``, ``name``, ``chips``, ``devices`` and ``simulated``.

    It starts no runtime, so it is safe in ``skipif``.
    """
    return _settled or discover(os.environ)


def settle(value: Host | None) -> None:
    """Fix ``host()``'s answer, so that a test confined to one chip still sees the whole host."""
    global _settled
    _settled = value


def settled() -> Host | None:
    return _settled
