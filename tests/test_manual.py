"""The manual's samples are run. A block marked `py` is a sketch, and one marked `python` a suite."""

import re
import shlex
from pathlib import Path

import pytest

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
    assert len(run.cases) >= len(samples) > 0


def test_the_ci_recipes(suite):
    suite.write("@xla_spawn(2)\ndef test_it(): pass")
    simulated, on_a_tpu = (shlex.split(line)[1:] for line in blocks(ROOT / "docs/ci.md", "sh"))
    suite.run(*simulated).expect(test_it="passed")
    assert "--xla-require=TPU, but the host is CPU" in suite.run(*on_a_tpu).text("test_it")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
