"""Any process: the directories behind ``tmp_path``."""

import os
from pathlib import Path

import pytest
from _pytest import tmpdir


def get_basetemp(config: pytest.Config) -> Path | None:
    """The tmp_path factory is otherwise reachable only from a running test."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


def set_basetemp(config: pytest.Config, path: str) -> None:
    """Have the factory create ``path`` on first use, as it does for ``--basetemp``."""
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp, factory._basetemp = Path(path), None


def set_tmp_path(config: pytest.Config, path: str) -> None:
    """Have ``tmp_path`` be this directory, which other processes use too."""

    def make(*_: object) -> Path:
        os.makedirs(path, 0o700, exist_ok=True)
        return Path(path)

    vars(tmpdir)["_mk_tmp"] = make
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._retention_policy = "all"  # or the first rank to pass deletes it
