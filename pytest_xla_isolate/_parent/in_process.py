"""The pytest process: marked tests under ``--xla-isolate=off``."""

from collections.abc import Generator

import pytest

from .._settings import Settings


class InProcess:
    def __init__(self, marked: dict[pytest.Item, Settings]) -> None:
        self._marked = marked

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        # Too late for what is read at import, but the best that one process can do.
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self._marked.get(item, Settings()).env:
                if value is None:
                    patch.delenv(name, raising=False)
                else:
                    patch.setenv(name, value)
            return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        settings = self._marked.get(item, Settings())
        if settings.exitcode is not None:
            pytest.skip("exitcode= needs a process of its own, and --xla-isolate=off gives none")
        if settings.spawn and settings.nprocs != 1:
            pytest.skip("xla_spawn needs a process per rank, and --xla-isolate=off gives none")
