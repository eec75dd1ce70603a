"""A new interpreter begins as plain pytest would under the same environment."""

import os

import pytest

from tests.harness import slow


def test_an_env_can_replace_pythonpath(suite):
    for name in ("old", "new"):
        (suite.path / name).mkdir()
        (suite.path / name / "library.py").write_text(f"VERSION = {name!r}")
    (suite.path / "old" / "dropped.py").touch()
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    old, new = (os.pathsep.join(filter(None, [name, *inherited])) for name in ("old", "new"))
    suite.write(f"""
        import library
        @xla_isolated(fresh=True)
        def test_old(): assert library.VERSION == "old"
        @xla_isolated(env={{"PYTHONPATH": {new!r}}})
        def test_new():
            assert library.VERSION == "new"
            with pytest.raises(ImportError):
                import dropped
    """)
    suite.run(PYTHONPATH=old).expect(test_old="passed", test_new="passed")


COUNT_IMPORTS = """
    def count(event, args):
        if event == "import" and args[0] in ("torch._C", "_XLAC") and args[1]: note(args[0])
    sys.addaudithook(count)
"""
TWO_ENVIRONMENTS = """
    import plugin
    AT_IMPORT = os.environ.get("XLA_IR_DEBUG")
    @xla_isolated(env=[{"XLA_IR_DEBUG": "1"}, {"XLA_HLO_DEBUG": "1"}])
    def test_it():
        graph = torch_xla._XLAC._get_xla_tensors_text([torch.ones(1, device="xla").sin()])
        note("seen", AT_IMPORT, "location=" in graph, os.environ.get("XLA_HLO_DEBUG"), getattr(plugin, "SEEN", AT_IMPORT))
"""


@pytest.mark.xla
@pytest.mark.parametrize(
    ("plugin", "imports_of_torch"),
    [
        ("", 1),
        ("SEEN = os.environ.get('XLA_IR_DEBUG')", 3),
        slow("SEEN = dict(os.environ).get('XLA_IR_DEBUG')", 3),
    ],
)
def test_environments_share_torch_unless_a_plugin_reads_them(suite, plugin, imports_of_torch):
    suite.write(COUNT_IMPORTS, plugin, name="plugin")
    suite.write(TWO_ENVIRONMENTS, xla=True)
    run = suite.run("-p", "plugin")
    assert run.code == 0, run.output
    assert suite.notes("seen") == ["1 True None 1", "None True 1 None"]
    assert len(suite.notes("torch._C")) == 1 + imports_of_torch  # the first is pytest's own
    assert len(suite.notes("_XLAC")) == 3


@pytest.mark.xla
def test_sitecustomize_sees_a_variable_of_torch_xlas(suite):
    (site := suite.path / "site").mkdir()
    (site / "usercustomize.py").write_text("import os\nSEEN = os.environ.get('XLA_MINE')")
    inherited = os.environ.get("PYTHONPATH", "")
    (site / "sitecustomize.py").write_text(
        "import usercustomize, runpy, importlib.machinery as m\n"
        f"if spec := m.PathFinder.find_spec('sitecustomize', {inherited.split(os.pathsep)!r}):\n"
        "    runpy.run_path(spec.origin)"
    )
    test = """
        @xla_isolated(env={"XLA_MINE": "1"})
        def test_it(): assert sys.modules["usercustomize"].SEEN == "1"
    """
    suite.write(test, xla=True)
    suite.run(PYTHONPATH=f"{site}{os.pathsep}{inherited}").expect(test_it="passed")


@pytest.mark.xla
def test_a_variable_set_between_the_imports_comes_too_late_for_torch(suite):
    suite.write("""
        import torch
        os.environ["PYTORCH_JIT"] = "0"
        import torch_xla
        def test_it(): assert torch.jit._state._enabled
    """)
    suite.run("--xla-isolate=imports").expect(test_it="passed")
