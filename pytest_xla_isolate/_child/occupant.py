"""A test's process: its ranks."""

import pytest

from .._frameworks.base import RankRuntime

OCCUPANT = pytest.StashKey[RankRuntime]()
