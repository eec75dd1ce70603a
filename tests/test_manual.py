"""The manual's samples are run.

A block marked `python` is a suite that passes, and one marked `py` has a test of its own here.
What needs a cloud, or a checkout of pytorch/xla, is left out.
"""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from pytest_xla_isolate._model import baseline
from tests.pods import free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.parametrize(
    "language",
    [
        pytest.param("python", marks=pytest.mark.xla),
        pytest.param("python jax", marks=pytest.mark.jax),
    ],
)
def test_the_python_samples_pass(suite, language):
    samples = [sample for page in PAGES for sample in blocks(page, language)]
    for number, sample in enumerate(samples):
        (suite.path / f"test_{number}.py").write_text(sample)
    run = suite.run()
    assert set(run.outcomes.values()) == {"passed"}, run.output
    assert "never used the device" not in run.output
    assert len(run.cases) >= len(samples) > 0


def commands(page):
    """The arguments of each command that is one line of pytest, for the reader's own suite."""
    lines = "".join(blocks(page, "sh")).replace(" & ", "\n")
    found = re.findall(r"(?m)^pytest(?! examples)(.*[^\\\n]|)$", lines)
    return [shlex.split(line, comments=True) for line in found]


@pytest.fixture
def project(suite):
    """Has each file that the manual names."""
    tests = "test/test_ops test/test_operations test/spmd/test_debug tests/unit/test_a tests/models/test_b"
    for name in tests.split():
        (suite.path / name).parent.mkdir(parents=True, exist_ok=True)
        suite.write("@xla_isolated\ndef test_add(): pass", name=name)
    for name in ("train", "train_mnist", "test_mp_all_gather"):
        suite.write("", name=f"test/{name}")
    (suite.path / "rules.toml").write_text(blocks(ROOT / "docs/rules.md", "toml")[0])
    return suite


def pages_with(find):
    pages = [*filter(find, PAGES)]
    assert pages  # or the test would be skipped
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with(commands)
def test_the_commands(project, page):
    for arguments in commands(page):
        run = project.run("-p", "rerunfailures", *arguments)
        if "--xla-require=TPU" in arguments:
            assert run.code == 1
            assert "--xla-require=TPU, but the host is CPU" in run.output
        elif "--xla-doctor" in arguments:
            assert (run.code, run.cases) == (0, [])
        else:
            assert run.code == 0
            assert re.search(r"\d+ (passed|tests collected)", run.output)


@pages_with(lambda page: blocks(page, "toml"))
def test_the_rules(project, page):
    for rules in blocks(page, "toml"):
        (project.path / "rules.toml").write_text(rules)
        markers = "markers=multiaccelerator\nslow"
        run = project.run("--xla-isolate=imports", "--xla-rules=rules.toml", "-o", markers)
        assert (run.code, set(run.outcomes.values())) == (0, {"passed"}), run.output


@pages_with(lambda page: blocks(page, "ini"))
def test_the_ini_files(project, page):
    for ini in blocks(page, "ini"):
        (project.path / "pytest.ini").write_text(ini)
        project.run("--strict-config").expect(test_add="passed")


def test_the_workflow(project):
    text = (ROOT / "examples/github-workflow.yml").read_text()
    predict, doctor, on_a_tpu = (
        [
            word
            for word in found.split()
            if not word.startswith(("--splits", "--group", "matrix", "}}"))
        ]
        for found in re.findall(r"run: (?:>-\s+)?pytest (.*(?:\n +--.*)*)", text)
    )
    assert project.run(*predict).code == 0
    for arguments in (doctor, on_a_tpu):
        run = project.run(*arguments)
        assert run.code == 1
        assert "--xla-require=TPU, but the host is CPU" in run.output


@pytest.mark.xla
@pytest.mark.slow
def test_the_checks_for_a_tpu_on_a_simulated_one(suite):
    run = suite.run(ROOT / "examples/tpu_check", "--xla-simulate=v3-8", "-pno:cacheprovider")
    assert (run.code, "passed" in run.outcomes.values()) == (0, True), run.output


def test_the_baseline():
    _, text = blocks(ROOT / "docs/formats.md", "json")
    assert baseline.dump(baseline.parse(text)) == text


def test_the_rerun(suite):
    suite.write(*blocks(ROOT / "docs/troubleshooting.md", "py"))
    assert "1 passed, 1 rerun" in suite.run("-p", "rerunfailures").output


def test_the_simulated_pod(suite):
    page = ROOT / "docs/hosts.md"
    suite.write(blocks(page, "py")[0], name="test_slice")
    command = re.search(
        r"(?s)pytest (.*) &", next(b for b in blocks(page, "sh") if "test_slice" in b)
    )[1]
    command = command.replace("\\\n", "").replace("/tmp/", "") + f" --xla-pod-port={free_port()}"
    for run in [suite.start(*command.replace("$i", i).split()) for i in "01"]:
        assert run.wait().text("test_one_rank_crashes").startswith(blocks(page, "text")[-1])


@pytest.mark.xla
def test_the_fragments(suite):
    [hang], [above] = (blocks(ROOT / f"docs/{name}.md", "py") for name in ("ranks", "modes"))
    head = "@xla_spawn(2)\ndef test_hang(xla_rank):\n    loss = torch.ones((), device='xla')\n"
    head += "    for step in range(2):\n"
    suite.write(head + textwrap.indent(hang, 8 * " "), xla=True)
    debugs = "def test_above(): assert torch_xla._XLAC._get_ir_debug()"
    suite.write(above, debugs, name="test_above")
    run = suite.run("--xla-isolate=imports")
    run.expect(test_hang="failed", test_above="passed")
    shown = blocks(ROOT / "docs/ranks.md", "text")[0]
    # Either rank may be the first to fail, and so lead the report.
    varying = r"(?m)^rank \d|test_\w+\.py:\d+| +|\n"
    said = [re.sub(varying, "", text) for text in (shown, run.text("test_hang"))]
    assert said[0] in said[1], run.output


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/*.md")],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
