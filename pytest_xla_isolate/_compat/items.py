"""Any process: collected tests, their copies and their marks."""

import contextlib
import copy
import traceback
import types
from collections.abc import Callable
from typing import Any, cast

import pytest
from _pytest.skipping import Xfail, evaluate_skip_marks, evaluate_xfail_marks
from _pytest.unittest import TestCaseFunction


class _RenamedCase(TestCaseFunction):
    def _getinstance(self) -> Any:  # pytest takes a case's name for that of its method
        return cast(Any, self.parent).obj(self.originalname)


def copy_function(item: pytest.Function, name: str) -> pytest.Function:
    """The same test under another name. An item's fixtures have no public form."""
    cls: Any = _RenamedCase if type(item) is TestCaseFunction else type(item)
    twin = cls.from_parent(
        item.parent,
        name=name,
        originalname=item.originalname,
        callspec=getattr(item, "callspec", None),
        fixtureinfo=item._fixtureinfo,
    )
    if hasattr(twin, "_id"):  # since pytest 9.2 it comes from the parameters, not from the name
        twin._id = twin._id.parse(f"{twin.parent.nodeid}::{name}")
    twin.own_markers[:] = item.own_markers
    twin.keywords.update({mark.name: mark for mark in item.own_markers})
    return cast(pytest.Function, twin)


def twin_for_a_thread(item: pytest.Item) -> pytest.Item:
    """A copy that can run beside the item, with its own copy of the test class's instance."""
    twin: Any = copy.copy(item)
    if (instance := getattr(item, "instance", None)) is not None:
        twin._instance = copy.copy(instance)
        if getattr(twin.obj, "__self__", None) is instance:
            twin._obj = types.MethodType(twin.obj.__func__, twin._instance)
        if is_unittest(item):
            twin._instance._cleanups = []
    return cast(pytest.Item, twin)


def is_unittest(item: pytest.Item) -> bool:
    return isinstance(item, TestCaseFunction)


def before_tear_down(item: pytest.Item, action: Callable[[], None]) -> None:
    """A unittest case's tearDown and cleanups run inside pytest's call phase."""
    case: Any = getattr(item, "instance", None)
    if is_unittest(item):
        tear_down = case._callTearDown

        def announced() -> None:
            action()
            tear_down()

        case._callTearDown = announced


def is_from_a_cases_tear_down(error: BaseException) -> bool:
    """Or from one of its cleanups."""
    names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return bool(names & {"_callTearDown", "_callCleanup"})


def unittest_errors(item: pytest.Item) -> list[BaseException]:
    """A case's errors are not raised, but kept on its item."""
    return [error.value for error in getattr(item, "_excinfo", None) or ()]


def argument_names(item: pytest.Function) -> tuple[str, ...]:
    return item._fixtureinfo.argnames


def settled_skip(item: pytest.Item) -> str | None:
    """The reason of a skip mark that applies, if finding it out runs none of the user's code."""
    for mark in item.iter_markers("skipif"):
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        if any(type(condition) is not bool for condition in conditions):
            return None
    with contextlib.suppress(Exception, pytest.fail.Exception):  # the test's process reports it
        if skip := evaluate_skip_marks(item):
            return str(skip.reason)
    return None


def applicable_xfail(item: pytest.Item) -> Xfail | None:
    """The xfail mark whose condition holds."""
    return evaluate_xfail_marks(item)
