"""Hypothesis strategies for small suites, put together from tables of pieces.

No test crashes, hangs or needs what another left in memory. So only a fixture of function scope
may fail in its teardown: a wider one fails once in plain pytest, but once in each of our processes.
In each table the simplest piece comes first, which is where shrinking leads.
"""

import itertools
from textwrap import dedent, indent

from hypothesis import strategies as st

from .faults import AVOIDED
from .suites import Suite

ENDINGS = [
    "",
    "assert 0, 'because_asserted'",
    "print('printed', NAME, sep=':')",
    "print('printed', NAME, sep=':', file=sys.stderr); raise KeyError('because_raised')",
    "pytest.skip('because_skipped')",
    "pytest.xfail('because_gave_up')",
    "assert FLAVOUR is None, 'because_flavoured'",
    "warnings.warn('because_warned')",
    "open(NAME + '.out', 'w').close()",
    "sys.exit('because_exited')",
]
MARKS = [
    "slow",
    "quick",
    "skip(reason='because_marked')",
    "skipif(FLAVOUR is None, reason='because_bland')",
    "skipif('FLAVOUR is not None', reason='because_sharp')",
    "xfail(reason='because_expected')",
    "xfail(strict=True)",
    "xfail(raises=KeyError)",
    "xfail(run=False)",
    "filterwarnings('error')",
]
VALUES = [
    "[1, 2]",
    "['a b', 'é::[']",
    "[0, 0]",
    "[]",
    "list(Colour)",
    "[{'a': 1}, range(2)]",
    "[1, 2], ids=['one', 'two']",
    "[pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.xfail)]",
    "[1, 2], scope='module'",
]
# Each has what it adds to the test's body.
BUILT_IN_FIXTURES = {
    "tmp_path": "assert tmp_path.is_dir()",
    "record_property": "record_property('seen', NAME)",
    "capsys": "print('caught'); assert capsys.readouterr().out == 'caught\\n'",
    "monkeypatch": "monkeypatch.setenv('PATCHED', '1')",
    "request": "note('nodes', request.node.nodeid, request.node.get_closest_marker('slow'))",
}
SCOPES = ["function", "class", "module", "package", "session"]
SETUPS = [*[""] * 12, "raise OSError('because_setup')", "pytest.skip('because_fixture')"]

# Each has the work at import, and what it adds to the body of each test in the file.
IMPORTS = {
    "a note": ("note('imports', __name__)", ""),
    "a variable": (
        "os.environ['SET_BY_' + __name__] = '1'",
        "assert os.environ['SET_BY_' + __name__]",
    ),
    "a seed": (
        "import random; random.seed(7); STATE = random.Random(7).random()",
        "random.seed(7); assert random.random() == STATE",
    ),
    "a thread": (
        "import threading; THREAD = threading.Thread(target=threading.Event().wait, daemon=True); THREAD.start()",
        "assert THREAD.is_alive()",
    ),
    "a pipe": ("PIPE = os.pipe()", "os.write(PIPE[1], b'x'); assert os.read(PIPE[0], 9) == b'x'"),
    "an open file": (
        "SOURCE = open(__file__)",
        "SOURCE.seek(0); assert SOURCE.read(6) == 'import'",
    ),
    "a patch": ("import json; setattr(json, __name__, 1)", "assert getattr(json, __name__)"),
    "a module fixture": ("def setup_module(): note('fixtures', 'setup', __name__)", ""),
    "a skip": ("pytest.skip('because_module', allow_module_level=True)", ""),
    "an error": ("raise ImportError('because_import')", ""),
    "exit handler": (
        "import atexit; RAN = []; atexit.register(lambda: [note('exits', name) for name in RAN])",
        "RAN.append(NAME)",
    ),
    "native thread": (
        "import ctypes; LIBC = ctypes.CDLL(None); LIBC.pthread_create(ctypes.byref(THREAD_ID := ctypes.c_ulong()), None, LIBC.pause, None)",
        "assert LIBC.pthread_getcpuclockid(THREAD_ID, ctypes.byref(ctypes.c_int())) == 0",
    ),
    "random parameters": (
        "import random\n@pytest.mark.parametrize('key', ['drawn_' + ''.join(random.SystemRandom().choices('abc', k=20)) + '_' + __name__])\ndef test_key(key): pass",
        "",
    ),
    "test under env": ("if FLAVOUR:\n    def test_flavoured(): assert 0", ""),
    "values shared by ranks": (
        "PID = os.getpid()\ndef test_own_pid(tmp_path): (tmp_path / str(PID)).mkdir()",
        "",
    ),
}
# These go into a `pytest_collection_modifyitems`.
SELECTIONS = {
    "reverse": "items.reverse()",
    "sort": "items.sort(key=lambda item: item.name[::-1])",
    "drop": "items[:] = [item for item in items if '2' not in item.name]",
    "deselect": """
        config.hook.pytest_deselected(items=[item for item in items if 'quick' in item.keywords])
        items[:] = [item for item in items if 'quick' not in item.keywords]""",
    "skip": """
        for item in items:
            if item.get_closest_marker('slow'):
                item.add_marker(pytest.mark.skip(reason='because_slow'))""",
    "xfail": """
        for item in items:
            if '1' in item.name:
                item.add_marker(pytest.mark.xfail(reason='because_listed'))""",
    "property": "for item in items: item.user_properties.append(('hook', 'yes'))",
    "selection by identity": """
        items[:] = [item for item in items if not hasattr(item, 'callspec') or item.callspec.params.get('value') is not Colour.RED]""",
}
HOOKS = {
    "skip in setup": """
        def pytest_runtest_setup(item):
            if 'quick' in item.keywords:
                pytest.skip('because_hook')""",
    "watch calls": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(item):
            note('calls', item.nodeid)
            return (yield)""",
    "watch reports": """
        def pytest_runtest_logreport(report):
            if report.when == 'call':
                note('reports', report.nodeid, report.outcome)""",
    "change reports": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            if call.when == 'call' and report.passed and '3' in item.name:
                report.outcome, report.longrepr = 'failed', 'because_overruled'
            return report""",
    "generate tests": """
        def pytest_generate_tests(metafunc):
            if 'tmp_path' in metafunc.fixturenames:
                metafunc.fixturenames.append('extra')
                metafunc.parametrize('extra', ['x', 'y'])""",
    "name parameters": "def pytest_make_parametrize_id(val, argname): return f'{argname}-{type(val).__name__}'",
    "hook reads the selection": """
        def pytest_runtest_teardown(item):
            note('selection', item.config.option.keyword, item.config.option.markexpr)""",
}
ITEM = """
class Line(pytest.Item):
    def runtest(self):
        note('bodies', self.name)
        assert self.name != 'bad', 'because_line'

def lines(parent):
    for name in parent.path.read_text().split():
        item = Line.from_parent(parent, name=name)
        item.add_marker(SOME)
        item.add_marker(EVERY)
        yield item
"""
COLLECTORS = {
    "file": """
        class Lines(pytest.File):
            collect = lines

        def pytest_collect_file(file_path, parent):
            if file_path.suffix == '.lines':
                return Lines.from_parent(parent, path=file_path)""",
    "collector that is no file": """
        class Lines(pytest.Collector):
            collect = lines

        def pytest_collect_file(file_path, parent):
            if file_path.suffix == '.lines':
                return Lines.from_parent(parent, name=file_path.name, path=file_path, nodeid=file_path.name)""",
}
# The words that a run may refuse a piece with.
REFUSALS = {
    "selection by identity": "conftest.py",
    "test under env": "test_flavoured",
}

ARGS = [
    ("-s",),
    ("-k", "not 1"),
    ("-k", "1 or 2 or Test"),
    ("-m", "not slow"),
    ("-m", "slow or quick"),
    ("--import-mode=importlib",),
    ("--runxfail",),
    ("--deselect", "test_a.py::test_1"),
]
# These mean something else for each file alone than for all of them.
WHOLE_RUN_ARGS = [("--lf",), ("--ff",), ("-x",)]

HEADER = """\
import os, sys, unittest, warnings
import pytest
from notes import note
from colours import Colour
"""
COLOURS = "import enum\nColour = enum.Enum('Colour', 'RED BLUE')\n"


def pick(draw, pieces):
    return list(pieces)[draw(st.integers(0, len(pieces) - 1))]


def rarely(draw, one_in):
    return pick(draw, range(one_in)) == one_in - 1


def several(draw, pieces, most):
    """Draw up to `most` different pieces, and none that shows a known fault."""
    left = [piece for piece in pieces if piece not in AVOIDED]
    chosen = []
    for _ in range(most):
        if left and rarely(draw, 2):
            chosen.append(left.pop(pick(draw, range(len(left)))))
    return chosen


def block(head, lines):
    body = "\n".join(dedent(line).strip("\n") for line in lines if line)
    return f"{head}\n{indent(body, '    ')}"


def fixtures(draw):
    """Up to three fixtures by name. Each may use one before it, whose scope is no narrower."""
    scopes = [pick(draw, SCOPES) for _ in range(pick(draw, range(4)))]
    made = {}
    for number, scope in enumerate(sorted(scopes, key=SCOPES.index, reverse=True)):
        name = f"{scope}_{'xyz'[number]}"
        options = [f"scope={scope!r}", *["autouse=True"] * rarely(draw, 5)]
        value = repr(name)
        if "autouse=True" not in options and rarely(draw, 4):
            options.append("params=['p', 'q']")
            value = "request.param"
        needs = ["request", *several(draw, made, 1)]
        fails = scope == "function" and rarely(draw, 4)
        made[name] = block(
            f"@pytest.fixture({', '.join(options)})\ndef {name}({', '.join(needs)}):",
            [
                f"note('fixtures', 'setup', {value})",
                pick(draw, SETUPS),
                f"yield {value}",
                f"note('fixtures', 'teardown', {value})",
                "raise OSError('because_teardown')" * fails,
            ],
        )
    return made


def functions(draw, name, shared, checks, style):
    """One test: a function, or a method of a plain class or of a unittest case."""
    decorators = ["@SOME"] * (not rarely(draw, 3))
    decorators += [f"@pytest.mark.{mark}" for mark in several(draw, MARKS, pick(draw, [1, 1, 2]))]
    seen, built_in = [], []
    ending = pick(draw, ["", *ENDINGS])
    if style == "unittest":
        extras = ["@unittest.expectedFailure", "@unittest.skip('because_unittest')"]
        decorators += several(draw, extras, 1) if rarely(draw, 2) else []
        if ending and rarely(draw, 4):
            ending = block("with self.subTest(part=1):", [ending])
    else:
        seen, built_in = several(draw, shared, 2), several(draw, BUILT_IN_FIXTURES, 1)
        if rarely(draw, 3):
            decorators.append(f"@pytest.mark.parametrize('value', {pick(draw, VALUES)})")
            seen = [*seen, "value"]
    arguments = ["self"] * (style != "function") + seen + built_in
    body = [
        f"note({', '.join([repr('bodies'), 'NAME', 'FLAVOUR', *seen])})",
        *checks,
        *(BUILT_IN_FIXTURES[fixture] for fixture in built_in),
        ending,
    ]
    head = "\n".join([*decorators, f"def {name}({', '.join(arguments)}):"])
    return block(head, body).replace("NAME", repr(name))


def modules(draw, numbers, shared, work):
    parts = [HEADER + "pytestmark = EVERY\nFLAVOUR = os.environ.get('FLAVOUR')"]
    parts += [statement for statement, _ in work]
    checks = [check for _, check in work]
    if shared and rarely(draw, 5):
        name = pick(draw, shared)
        scope = name.partition("_")[0]
        parts.append(f"@pytest.fixture(scope={scope!r})\ndef {name}({name}): return {name} + '!'")
    for _ in range(pick(draw, [1, 2])):
        style = pick(draw, ["function", "function", "class", "unittest"])
        names = [f"test_{next(numbers)}" for _ in range(1 + rarely(draw, 3))]
        tests = [functions(draw, name, shared, checks, style) for name in names]
        if style == "function":
            parts += tests
            continue
        title = names[0].replace("test_", "Test")
        setup = "setUpClass" if style == "unittest" else "setup_class"
        if rarely(draw, 2):
            lines = [f"note('fixtures', 'setup', {title!r})", pick(draw, SETUPS)]
            tests.insert(0, block(f"@classmethod\ndef {setup}(cls):", lines))
        marks = "".join(f"@pytest.mark.{mark}\n" for mark in several(draw, MARKS[:2], 1))
        bases = "(unittest.TestCase)" * (style == "unittest")
        parts.append(block(f"{marks}class {title}{bases}:", tests))
    return "\n\n".join(filter(None, parts)) + "\n"


@st.composite
def suites(draw):
    shared, numbers = fixtures(draw), itertools.count(1)
    selections, hooks = several(draw, SELECTIONS, 2), several(draw, HOOKS, 2)
    pieces = [*selections, *hooks]
    conftest = [HEADER, *shared.values(), *(dedent(HOOKS[name]) for name in hooks)]
    if selections:
        head = "def pytest_collection_modifyitems(config, items):"
        conftest.append(block(head, [SELECTIONS[name] for name in selections]))
    files = {"colours.py": COLOURS}
    for name in several(draw, COLLECTORS, 1) if rarely(draw, 3) else []:
        conftest += [ITEM, dedent(COLLECTORS[name])]
        files["test_c.lines"] = pick(draw, ["good\n", "bad good\n"])
    if rarely(draw, 10):
        files["test_d.txt"] = f">>> 1 + 1\n{pick(draw, '23')}\n"
    files["conftest.py"] = "\n\n".join(part.strip() for part in conftest) + "\n"

    second = pick(draw, [None, None, "test_b.py", "folder/test_b.py", "package/test_b.py"])
    if second == "package/test_b.py":
        files["package/__init__.py"] = ""
    leaks = bool(second) and rarely(draw, 3)
    for path in filter(None, ["test_a.py", second]):
        names = several(draw, IMPORTS, 2)
        pieces += names
        work = [IMPORTS[name] for name in names]
        if leaks:
            look = "note('neighbours', NAME, [name for name in os.environ if 'LEAK_' in name])"
            work.append(("os.environ['LEAK_' + __name__] = '1'", look))
        files[path] = modules(draw, numbers, shared, work)

    args = [word for arg in several(draw, ARGS, 2) for word in arg]
    if not leaks:
        args += [word for arg in several(draw, WHOLE_RUN_ARGS, 1) for word in arg]
    if "an error" in pieces and (leaks or rarely(draw, 2)):
        args.append("--continue-on-collection-errors")
    return Suite(
        files,
        tuple(args),
        second_run=bool({"--lf", "--ff"} & set(args)),
        leaks=leaks,
        refusals=tuple(words for name, words in REFUSALS.items() if name in pieces),
    )
