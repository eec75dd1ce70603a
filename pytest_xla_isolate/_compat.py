"""Any process: every private name of pytest and pluggy that we use, each with why."""

import contextlib
import copy
import io
import logging
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import pytest
from _pytest import compat, threadexception, tmpdir
from _pytest._code import code
from _pytest.assertion.rewrite import AssertionRewritingHook
from _pytest.debugging import pytestPDB
from _pytest.faulthandler import fault_handler_stderr_fd_key
from _pytest.fixtures import FixtureDef, resolve_fixture_function
from _pytest.junitxml import xml_key
from _pytest.main import resolve_collection_argument
from _pytest.mark import MarkMatcher
from _pytest.mark.expression import IDENT_PREFIX, Expression
from _pytest.scope import Scope
from _pytest.skipping import Xfail, evaluate_skip_marks, evaluate_xfail_marks
from _pytest.terminal import WarningReport
from _pytest.unittest import TestCaseFunction
from _pytest.warnings import catch_warnings_for_item

# Configuration


def exempt_from_rewriting(package: str) -> None:
    """Keep pytest from rewriting the package's assertions.

    It would ignore the installed bytecode, and on a read-only disk compile the package in each run.
    ``PYTEST_DONT_REWRITE`` does not prevent that.
    """
    for hook in sys.meta_path:
        if isinstance(hook, AssertionRewritingHook):
            hook._must_rewrite.discard(package)


def make_mark(name: str, /, *args: object, **kwargs: object) -> pytest.Mark:
    """``pytest.mark.<name>`` warns of an unknown marker if it is read before we register it."""
    return pytest.Mark(name, args, kwargs, _ispytest=True)


class MarkExpression:
    """What ``-m`` takes. pytest has no public way to evaluate one."""

    def __init__(self, text: str) -> None:
        """Compile the expression. Raises ValueError."""
        try:
            self._compiled = cast(Any, Expression.compile(text))
        except Exception as error:  # a SyntaxError, or before pytest 9 a class of its own
            is_new = isinstance(error, SyntaxError)
            raise ValueError(
                f"at column {error.offset}: {error.msg}" if is_new else str(error)  # type: ignore[attr-defined]
            ) from None
        program = getattr(self._compiled, "_code", None) or self._compiled.code
        self.names = {name.removeprefix(IDENT_PREFIX) for name in program.co_names}

    def selects(self, item: pytest.Item | None) -> bool:
        """Whether the expression holds for a test. None stands for a test without marks."""
        matcher: Any = MarkMatcher
        if item is None:
            return bool(self._compiled.evaluate(lambda *_, **__: False))
        if hasattr(matcher, "from_item"):  # pytest 8.2
            return bool(self._compiled.evaluate(matcher.from_item(item)))
        return bool(self._compiled.evaluate(matcher.from_markers(item.iter_markers())))


def ini_value(config: pytest.Config, name: str) -> object:
    """``getini`` refuses a TOML number or list where a string is declared. We take both.

    None if it is not set.
    """
    try:
        value = config.getini(name)
    except (TypeError, pytest.UsageError):
        value = raw_ini_value(config, name)
    return None if value == "" else value


def raw_ini_value(config: pytest.Config, name: str) -> object:
    """An ini value as the file has it, or None. ``getini`` cannot tell a default from a setting."""
    private: Any = config
    found = (private._inicfg if hasattr(config, "_inicfg") else private.inicfg).get(name)
    return getattr(found, "value", found)


def attributes_of_pytests(kind: type) -> set[str]:
    """The names that pytest's own constructors give to a config or a session, and some more."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__[:-1])
    return {name for init in constructors if init for name in init.__code__.co_names}


def stash_contents(stash: pytest.Stash) -> dict[Any, Any]:
    """A stash cannot be iterated."""
    return stash._storage


def mute(config: pytest.Config, hook: str, which: Callable[[object], bool]) -> None:
    """Remove one hook of the chosen plugins. pluggy can only unregister a whole plugin."""
    caller = getattr(config.pluginmanager.hook, hook)  # pytest 8 wraps some in config.hook
    for plugin in {id(impl.plugin): impl.plugin for impl in caller.get_hookimpls()}.values():
        if which(plugin):
            caller._remove_plugin(plugin)


def cleanups(config: pytest.Config) -> list[Any]:
    """The functions that ``add_cleanup`` was given. pytest has no public list of them."""
    private: Any = config
    if not hasattr(config, "_cleanup_stack"):  # before pytest 8.4
        return [*private._cleanup]
    return [
        getattr(call, "__wrapped__", None) for _, call in private._cleanup_stack._exit_callbacks
    ]


def debug_writer(config: pytest.Config, tag: str) -> Callable[[str], None] | None:
    """A function that writes to the log of ``--debug``, if there is one.

    It flushes each line, since a run that hangs gets killed.
    """
    file = getattr(config.trace.root._writer, "__self__", None)
    trace = config.trace.root.get(tag)

    def write(line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # it is full, or closed
            trace(line)
            cast(Any, file).flush()

    return write if hasattr(file, "flush") else None


def stop_the_debug_log(config: pytest.Config) -> None:
    """Call this in a fork, whose lines would land in the middle of the pytest process's."""
    config.trace.root.setwriter(None)


def path_of_an_argument(config: pytest.Config, argument: str) -> Path | None:
    """The file or directory that an argument names. None if pytest is about to refuse it."""
    # pytest 9 added a place among the arguments.
    place = (0,) if "arg_index" in resolve_collection_argument.__code__.co_varnames else ()
    with contextlib.suppress(pytest.UsageError):
        return resolve_collection_argument(
            config.invocation_params.dir, argument, *place, as_pypath=config.option.pyargs
        ).path
    return None


# The terminal


def start_the_terminal_silently(session: pytest.Session) -> None:
    """Keep the terminal from writing its header. Its start is under way, so we patch its class."""
    if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
        terminal.__class__ = type(type(terminal).__name__, (type(terminal),), {"showheader": False})


def resize_the_terminal(config: pytest.Config, width: int, has_colours: bool) -> None:
    """Set the width and the colours of output that another process will show."""
    writer = config.get_terminal_writer()
    writer.fullwidth, writer.hasmarkup = width, has_colours


def header_arguments(config: pytest.Config) -> dict[str, object]:
    """The header hooks' arguments. pytest 8 adds ``startdir`` only in ``config.hook``'s calls."""
    start, spec = config.invocation_params.dir, config.pluginmanager.hook.pytest_report_header.spec
    old = {"startdir": compat.legacy_path(start)} if spec and "startdir" in spec.argnames else {}
    return {"config": config, "start_path": start, **old}


def set_the_terminals_warnings(terminal: Any, warnings: list[dict[str, Any]]) -> None:
    """Replace the terminal's warnings with those that another process's terminal has kept."""
    if warnings:
        terminal.stats["warnings"] = [WarningReport(**warning) for warning in warnings]


def count_as_collected(config: pytest.Config, collected: int, deselected: int) -> None:
    """Add another process's items to the terminal's count, which goes by the reports it sees."""
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal._numcollected += collected
        if deselected:
            terminal._add_stats("deselected", [None] * deselected)


# Items


class _RenamedCase(TestCaseFunction):
    """A unittest case whose test has another name than its method."""

    def _getinstance(self) -> Any:  # pytest takes a case's name for that of its method
        return cast(Any, self.parent).obj(self.originalname)


def globals_of(module: pytest.Module, report: pytest.CollectReport) -> dict[str, object]:
    """The names that a module's import has defined, even if it then skipped. It imports nothing."""
    error = getattr(getattr(report, "call", None), "excinfo", None)
    stack = (frame.f_globals for frame, _ in traceback.walk_tb(error.tb if error else None))
    found = (names for names in stack if names.get("__file__") == str(module.path))
    return next(found, getattr(vars(module).get("_obj"), "__dict__", {}))


def copy_function(item: pytest.Function, name: str) -> pytest.Function:
    """The same test under another name. An item's fixtures have no public form."""
    cls: Any = _RenamedCase if type(item) is TestCaseFunction else type(item)
    clone = cls.from_parent(
        item.parent,
        name=name,
        originalname=item.originalname,
        callspec=getattr(item, "callspec", None),
        fixtureinfo=item._fixtureinfo,
    )
    if hasattr(clone, "_id"):  # since pytest 9.2 it comes from the parameters, not from the name
        clone._id = clone._id.parse(f"{clone.parent.nodeid}::{name}")
    clone.user_properties = list(item.user_properties)
    clone.own_markers[:] = item.own_markers
    clone.keywords.update({mark.name: mark for mark in item.own_markers})
    return cast(pytest.Function, clone)


def set_marks(node: pytest.Item | pytest.Collector, marks: list[pytest.Mark]) -> None:
    """A mark is also a keyword, and keywords have no public way to be removed."""
    for name in {mark.name for mark in node.own_markers} - {mark.name for mark in marks}:
        cast(Any, node.keywords)._markers.pop(name, None)
    node.keywords.update(
        {m.name: m for m in marks if not any(m is own for own in node.own_markers)}
    )
    node.own_markers[:] = marks


def copy_for_a_thread(item: pytest.Item) -> pytest.Item:
    """A copy that can run beside the item, with its own copy of the test class's instance."""
    clone: Any = copy.copy(item)
    if (instance := getattr(item, "instance", None)) is not None:
        clone._instance = copy.copy(instance)
        if getattr(clone.obj, "__self__", None) is instance:
            clone._obj = types.MethodType(clone.obj.__func__, clone._instance)
        if is_unittest(item):
            clone._instance._cleanups = []
    return cast(pytest.Item, clone)


def is_unittest(item: pytest.Item) -> bool:
    return isinstance(item, TestCaseFunction)


def before_tear_down(item: pytest.Item, action: Callable[[], None]) -> None:
    """Call ``action`` before a unittest case's tearDown, which runs inside pytest's call phase."""
    case: Any = getattr(item, "instance", None)
    if is_unittest(item) and hasattr(case, "_callTearDown"):
        tear_down = case._callTearDown

        def announced() -> None:
            action()
            tear_down()

        case._callTearDown = announced


def is_from_a_cases_tear_down(error: BaseException) -> bool:
    """Whether the error comes from a unittest case's tearDown, or from one of its cleanups."""
    names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return bool(names & {"_callTearDown", "_callCleanup"})


def unittest_errors(item: pytest.Item) -> list[BaseException]:
    """A case's errors are not raised, but kept on its item."""
    return [error.value for error in getattr(item, "_excinfo", None) or ()]


def argument_names(item: pytest.Function) -> tuple[str, ...]:
    return item._fixtureinfo.argnames


def reason_to_skip(item: pytest.Item) -> str | None:
    """The reason of the skip mark that applies, if finding it out runs none of the user's code."""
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


# Fixtures


def fixture_function(fixturedef: Any, request: Any, instance: object) -> Callable[..., Any]:
    """The fixture's function. If it is a method of the test, bound to ``instance``."""
    function: Any = resolve_fixture_function(fixturedef, request)
    if instance is not None and type(getattr(function, "__self__", None)) is type(instance):
        return types.MethodType(function.__func__, instance)
    return cast(Callable[..., Any], function)


def fixture_definitions(item: pytest.Item) -> dict[str, Any]:
    """The fixtures that a test is known to need, by name. Of several, the one that overrides."""
    found = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    used = getattr(item, "fixturenames", ())
    return {name: stack[-1] for name, stack in found.items() if stack and name in used}


def fixture_inputs(item: pytest.Item, name: str) -> list[str]:
    """The names that a fixture takes, and those of any that it overrides and takes."""
    names: list[str] = []
    for fixturedef in reversed(item._fixtureinfo.name2fixturedefs[name]):  # type: ignore[attr-defined]
        names += fixturedef.argnames
        if name not in fixturedef.argnames:
            break
    return names


def fixture_home(fixturedef: Any) -> str:
    """The id of the node that the fixture was defined for."""
    return str(fixturedef.baseid)


def set_up_one_fixture(item: pytest.Item, name: str) -> None:
    """Set up the item's collectors and one of its fixtures, as its setup would."""
    with filtering_warnings(item), pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(item), "setup", lambda: item._request.getfixturevalue(name))  # type: ignore[attr-defined]
        item.session._setupstate.setup(item)


def disown_fixtures(item: pytest.Item, fixturedefs: Iterable[Any]) -> list[object]:
    """Forget that ``item`` was set up. Keep the result, or the fixtures' generators are closed."""
    stack = item.session._setupstate.stack
    finalizers: list[object] = [*stack.values()]
    stack.clear()
    for fixturedef in fixturedefs:
        finalizers.append(fixturedef._finalizers)
        fixturedef.cached_result, fixturedef._finalizers = None, []
    item._initrequest()  # type: ignore[attr-defined]
    return finalizers


def set_fixture_value(
    fixturedef: Any, request: Any, value: object, error: BaseException | None = None
) -> None:
    """Whoever answers ``pytest_fixture_setup`` must also fill the cache."""
    kept = error and ((error, error.__traceback__) if pytest.version_tuple >= (8, 3) else error)
    fixturedef.cached_result = value, fixturedef.cache_key(request), kept


def is_pytests_own_fixture(fixturedef: Any) -> bool:
    """Whether pytest defines the fixture, as it does ``tmp_path_factory`` and each parameter."""
    return str(getattr(fixturedef.func, "__module__", "")).startswith("_pytest.")


def wrap_getfixturevalue(wrap: Callable[[Callable[[Any, str], Any]], Any]) -> None:
    """No hook is called when a fixture's cached value is looked up."""
    pytest.FixtureRequest.getfixturevalue = wrap(pytest.FixtureRequest.getfixturevalue)  # type: ignore[method-assign]


def is_pytests_own(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("_pytest.")


def module_of(plugin: object) -> str:
    return plugin.__name__ if isinstance(plugin, types.ModuleType) else type(plugin).__module__


def is_pytests_own_plugin(plugin: object) -> bool:
    return module_of(plugin).startswith("_pytest.")


def has_fixtures_up(session: pytest.Session) -> bool:
    return bool(session._setupstate.stack)


def tear_down(session: pytest.Session, nextitem: pytest.Item | None) -> None:
    """Finalize what ``nextitem`` does not need, outside any test's teardown hook."""
    session._setupstate.teardown_exact(nextitem)


def tear_down_after(item: pytest.Item, with_its_own_marks: bool) -> None:
    """Finalize everything, with the checks of a teardown. Other plugins have had their turn."""
    manager = item.config.pluginmanager
    checks = map(manager.get_plugin, ("runner", "threadexception", "unraisableexception"))
    hook = manager.subset_hook_caller("pytest_runtest_teardown", manager.get_plugins() - {*checks})
    marked = cast(pytest.Item, item if with_its_own_marks else item.parent)
    with catch_warnings_for_item(item.config, item.ihook, "runtest", marked):
        hook(item=item, nextitem=None)


def finalizers_by_node(session: pytest.Session) -> dict[object, list[Callable[[], object]]]:
    """pytest's own lists, for each node that is set up. No hook surrounds a finalizer."""
    return {node: finalizers for node, (finalizers, _) in session._setupstate.stack.items()}


def filtering_warnings(item: pytest.Item) -> contextlib.AbstractContextManager[None]:
    """Filter warnings as during that test, and record those that pass the filters."""
    return catch_warnings_for_item(item.config, item.ihook, "runtest", item)


def uncollected_thread_errors(config: pytest.Config) -> Iterator[BaseException]:
    """Take the threads' errors that wait for the end of the next phase, as since pytest 8.4."""
    queue: Any = config.stash.get(getattr(threadexception, "thread_exceptions", None), ())  # type: ignore[arg-type]
    while queue:
        found = queue.popleft()
        yield getattr(found, "exc_value", None) or found


def on_fixture_teardown_error(on_error: Callable[[Any], None]) -> None:
    """No hook is told which fixture's teardown has raised."""
    finish = FixtureDef.finish

    def watched(fixturedef: Any, request: Any) -> None:
        __tracebackhide__ = True
        try:
            finish(fixturedef, request)
        except BaseException:
            on_error(fixturedef)
            raise

    FixtureDef.finish = watched  # type: ignore[method-assign,assignment]


# Reports


def failure_repr(
    node: pytest.Item | pytest.Collector, text: str, message: str | None = None
) -> code.ExceptionChainRepr:
    """A report's ``longrepr``. Unlike a str, it gives the summary and junit XML a message."""
    path, line, _ = node.location if isinstance(node, pytest.Item) else (str(node.path), 0, "")
    crash = code.ReprFileLocation(path, (line or 0) + 1, (message or text).partition("\n")[0])
    traceback = code.ReprTraceback([code.ReprEntryNative([text + "\n"])], None, "native")
    return code.ExceptionChainRepr([(traceback, crash, None)])


def load_report(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    """The public hook rebuilds ``longrepr`` in place, and quotes a subtest's parameters twice."""
    own = data | {"longrepr": copy.deepcopy(data["longrepr"])}
    report: Any = config.hook.pytest_report_from_serializable(config=config, data=own)
    vars(report).pop("$report_type", None)
    if isinstance(context := data.get("_subtest.context"), dict):
        with contextlib.suppress(AttributeError):
            report.context.kwargs.update(context["kwargs"])
    return cast(pytest.TestReport, report)


def is_subtest(report: pytest.TestReport) -> bool:
    """pytest 9 has one class for these, and the pytest-subtests plugin had another."""
    return type(report).__name__.lower() == "subtestreport"


def subtest_label(report: pytest.TestReport, data: dict[str, Any]) -> str | None:
    """A subtest's label, or None for the test's own report. ``data`` is its serializable form."""
    if not is_subtest(report):
        return None
    context = data.get("_subtest.context") or {"msg": None, "kwargs": {}}
    labels = [context["msg"], *(f"{name}={value}" for name, value in context["kwargs"].items())]
    return ", ".join(map(str, filter(None, labels)))


def is_strict_xpass(report: pytest.TestReport) -> bool:
    """pytest marks such a report in no other way."""
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def crash_of(data: dict[str, Any], whole: str) -> tuple[str, int, str]:
    """From a serializable report and its text: where it was raised, and its reason or error."""
    longrepr = data["longrepr"]
    if longrepr is None:
        return "", 0, ""
    if isinstance(longrepr, tuple) and len(longrepr) == 3:
        return longrepr[0], longrepr[1], str(longrepr[2]).removeprefix("Skipped: ")
    if crash := isinstance(longrepr, dict) and longrepr.get("reprcrash"):
        path, line, text = crash["path"], crash["lineno"], str(crash["message"]).strip()
    else:  # only text, as for a missing fixture, or no frame to show. The error is marked
        marked = re.search(r"(?m)^E +(.*)", whole)
        path, line, text = whole, 0, marked[1] if marked else whole.strip()
    # Without its module, the exception leaves room for its message in the short summary.
    return path, line, re.sub(r"^(\w+\.)+(?=\w+: )", "", text.partition("\n")[0])[:400]


def crash_message(report: pytest.CollectReport) -> str | None:
    return getattr(getattr(report.longrepr, "reprcrash", None), "message", None)


def traceback_text(report: pytest.TestReport) -> str:
    """``longreprtext`` strips the indent of its first line."""
    text = report.longreprtext
    return f"    {text}" if re.match(r"@|def |async def ", text) else text


# Capture


def release_logging() -> None:
    """Take pytest's handlers off the root logger, as the end of its session would."""
    for handler in logging.root.handlers[:]:
        if type(handler).__module__ == "_pytest.logging":
            logging.root.removeHandler(handler)


def _captures(config: pytest.Config) -> list[Any]:
    """pytest's captures of stdin, stdout and stderr; None for each that it leaves alone."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    capture = manager._global_capturing if manager else None
    return [capture.in_, capture.out, capture.err] if capture else [None] * 3


def terminal_descriptors(config: pytest.Config) -> list[int]:
    """Where stdin, stdout and stderr lead when they are not captured."""
    return [getattr(capture, "targetfd_save", fd) for fd, capture in enumerate(_captures(config))]


def capture_descriptors(config: pytest.Config) -> list[int]:
    """The descriptors behind pytest's captures and its fault handler, which have no buffer."""
    by_descriptor = (capture for capture in _captures(config) if hasattr(capture, "targetfd_save"))
    for_faults = config.stash.get(fault_handler_stderr_fd_key, 2)
    return [for_faults, *(capture.tmpfile.fileno() for capture in by_descriptor)]


def capture_into(config: pytest.Config, stdout: str, stderr: str) -> None:
    """Have pytest capture into these files, where the output survives a crash.

    The capture objects stay, because logging handlers made at import write to them.
    """
    for capture, path in zip(_captures(config)[1:], (stdout, stderr), strict=True):
        if capture is None:
            continue
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.dup2(fd, capture.tmpfile.fileno(), inheritable=False)
        except io.UnsupportedOperation:  # --capture=sys keeps it in memory
            _copy_writes(capture.tmpfile, fd)
            continue
        if capture._state == "started":
            os.dup2(fd, capture.targetfd)
        os.close(fd)


def keep_native_stderr_captured(config: pytest.Config) -> None:
    """Keep descriptor 2 captured between phases too. ``sys.stderr`` still reaches the terminal."""
    capture = _captures(config)[2]
    if hasattr(capture, "targetfd_save"):
        terminal = open(os.dup(capture.targetfd_save), "w", 1, errors="backslashreplace")  # noqa: SIM115
        capture.syscapture._old = terminal
        os.dup2(capture.tmpfile.fileno(), capture.targetfd_save, inheritable=False)
        os.dup2(capture.tmpfile.fileno(), capture.targetfd)


def _copy_writes(stream: Any, fd: int) -> None:
    write, truncate = stream.write, stream.truncate

    def write_both(text: str) -> object:
        written = write(text)
        with contextlib.suppress(OSError):
            os.write(fd, text.encode(errors="replace"))
        return written

    def truncate_both(*size: int) -> object:
        os.ftruncate(fd, 0)
        return truncate(*size)

    stream.write, stream.truncate = write_both, truncate_both


# junit XML


def junit_writer(config: pytest.Config) -> Any:
    """The writer that ``record_testsuite_property`` and ``record_xml_attribute`` call."""
    return config.stash.get(xml_key, None)


@contextlib.contextmanager
def junit_replaced(config: pytest.Config, writer: Any) -> Iterator[None]:
    config.stash[xml_key] = writer
    try:
        yield
    finally:
        del config.stash[xml_key]  # or the junit plugin tries to unregister it


def junit_case(config: pytest.Config, item: pytest.Item) -> Any:
    # Keyed by a structured id where pytest has one.
    key: Any = item.id if hasattr(pytest.TestReport, "id") else item.nodeid
    return junit_writer(config).node_reporter(key)


# tmp_path


def get_basetemp(config: pytest.Config) -> Path | None:
    """The tmp_path factory is otherwise reachable only from a running test."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is None:
        return None
    _remake_basetemp_when_removed(factory)
    base: Path = factory.getbasetemp()
    return base


def _remake_basetemp_when_removed(factory: pytest.TempPathFactory) -> None:
    """Have the factory make its directory again if a test has removed it.

    We make it sooner than pytest would, so a test that empties TMPDIR takes it along.
    """

    def getbasetemp() -> Path:
        if known := factory._basetemp or factory._given_basetemp:
            for directory in reversed(known.absolute().parents):
                if not directory.exists():
                    directory.mkdir(0o700, exist_ok=True)
        base = type(factory).getbasetemp(factory)
        base.mkdir(0o700, exist_ok=True)
        return base

    vars(factory)["getbasetemp"] = getbasetemp


def set_basetemp(config: pytest.Config, path: str) -> None:
    """Have the factory create ``path`` on first use, as it does for ``--basetemp``."""
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp, factory._basetemp = Path(path), None
        _remake_basetemp_when_removed(factory)


def set_tmp_path(config: pytest.Config, path: str) -> None:
    """Have ``tmp_path`` be this directory, which other processes use too."""

    def make(*_: object) -> Path:
        os.makedirs(path, 0o700, exist_ok=True)
        return Path(path)

    vars(tmpdir)["_mk_tmp"] = make
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._retention_policy = "all"  # or the first rank to pass deletes it


# pdb


class _NoPdb:
    """Takes pdb's place, and lets the test go on."""

    def set_trace(self, *_: object) -> None:
        pass

    def runcall(self, function: Callable[[], object]) -> object:  # for --trace
        return function()


def allow_pdb_only_if(allowed: Callable[[], bool]) -> None:
    """``pytest_enter_pdb`` comes too late to refuse: pytest has taken the terminal by then."""
    create: Any = pytestPDB._init_pdb

    def create_if_allowed(*arguments: Any, **keywords: Any) -> Any:
        return create(*arguments, **keywords) if allowed() else _NoPdb()

    pytestPDB._init_pdb = create_if_allowed  # type: ignore[method-assign]


# Listing a file's items for another process

PLAIN_CLASSES = (pytest.Mark, Scope)  # that a listing may hold as they are


def callspec_fields(item: pytest.Item) -> dict[str, Any] | None:
    """What hooks read of an item's parametrization, and what pytest orders items by."""
    if (callspec := getattr(item, "callspec", None)) is None:
        return None
    names = ("id", "params", "indices", "marks", "_arg2scope")
    return {name: getattr(callspec, name) for name in names}


def exact_id(parent: pytest.Collector, name: str) -> str:
    """Since pytest 9.2, an id that is derived from a name does not split off its parameters."""
    return f"{parent.nodeid}::{name}"
