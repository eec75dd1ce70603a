"""The pytest process under ``--xla-isolate=shared``: what stands in for a test."""

from pathlib import Path
from typing import Any, NoReturn

import pytest

from .._compat import make_mark
from .._model.collection import Test
from .._model.steps import CollectAll
from .._other_plugins import copies


class SharedItem(pytest.Item):
    """A test that another process has collected. It is only ever run as a job."""

    def __init__(self, *, test: Test, collection: CollectAll, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.test, self.collection = test, collection
        self.env = collection.part[0] if collection.part else ()  # that it was collected under
        self.originalname = test.name.partition("[")[0]
        self.user_properties = test.user_properties
        self.keywords.update(dict.fromkeys(test.mark_names, True))
        for name, args, keywords in copies.load(test.marks) if test.marks else ():
            self.own_markers.append(make_mark(name, *args, **keywords))
        vars(self)["location"] = test.location

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.config.rootpath / self.test.location[0], *self.test.location[1:]

    def runtest(self) -> NoReturn:
        pytest.fail(f"{self.nodeid} was not imported here, so it cannot run here", pytrace=False)
