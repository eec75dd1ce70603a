"""What an unedited suite runs into first, and the way out that the report gives."""

import pytest

from tests.harness import slow

HOLDS = "the pytest process holds the device itself"
JAX, XLA = pytest.mark.jax, pytest.mark.xla


@pytest.mark.parametrize(
    ("file", "module", "line"),
    [
        pytest.param("conftest", "jax", "COUNT = jax.device_count()", marks=JAX),
        pytest.param("test_other", "jax", "ONE = jax.numpy.ones(1)", marks=JAX),
        pytest.param("conftest", "torch_xla", "DEVICE = torch_xla.device()", marks=XLA),
    ],
)
def test_the_line_that_took_the_device_is_named(suite, file, module, line):
    (suite.path / f"{file}.py").write_text(f"import {module}\nBEFORE = 1\n{line}\nAFTER = 2\n")
    suite.write("@xla_isolated\ndef test_it(): pass")
    text = suite.run("--xla-simulate=v4-8").text("test_it")
    assert f"{HOLDS}: {file}.py started the {module} runtime\n  {file}.py:3: {line}\n" in text
    assert "--xla-isolate=shared" in text


NEEDS_FLAGS = """
    from absl import flags
    SIZE = flags.DEFINE_integer("size", 3, "")
    def test_it(): assert SIZE.value == 3
"""


@JAX
@pytest.mark.parametrize("mode", ["all", "shared"])
@pytest.mark.parametrize(
    "ranks", ["", slow('framework = "jax"\nnprocs = 2\n')], ids=["alone", "ranks"]
)
def test_unparsed_flags_get_the_rule_to_write(suite, mode, ranks):
    pytest.importorskip("absl.flags")
    suite.write(NEEDS_FLAGS)
    rule = f'[[rule]]\nmatch = "test_it.py"\nidle_ok = true\n{ranks}'
    (suite.path / "rules.toml").write_text(rule)
    options = ("--xla-rules=rules.toml", f"--xla-isolate={mode}")
    assert "`args = []`" in suite.run(*options).expect(test_it="failed").text("test_it")
    if mode == "shared":
        (suite.path / "rules.toml").write_text(f"{rule}args = []\n")
        suite.run(*options).expect(test_it="passed")
