"""What a failure says of the settings that earlier tests left, and the check of the device."""

import pytest

SHARED = "--xla-isolate=shared"
TITLE = "changed by earlier tests"


def section(run, name):
    return run.text(name).partition(TITLE)[2].splitlines()[1:]


@pytest.mark.parametrize("options", [SHARED, "--xla-isolate=all --xla-rules=rules.toml"])
def test_each_kind_of_failure_names_what_differs_and_who_did_it(suite, options):
    (suite.path / "rules.toml").write_text('[[rule]]\nmatch = "*"\nscope = "module"\n')
    suite.write("""
        def test_first():
            os.environ.update(BACK="1", TWICE="1", HUB_TOKEN="hunter" + "2", DB="pg://me:hunter" + "2@db")
        def test_second():
            del os.environ["BACK"], os.environ["GONE"]
            os.environ["TWICE"] = "2"
            os.chdir("/")
        def test_tidy(monkeypatch): monkeypatch.setenv("TWICE", "3")
        def test_fails(): assert 0
        def test_error(missing): pass
        def test_crashes():
            os.environ["OWN"] = "1"
            segfault()
        def test_in_a_new_process(): assert 0
    """)
    run = suite.run(*options.split(), GONE="here")
    for name in ("test_fails", "test_error", "test_crashes"):
        assert section(run, name) == [
            "test_it.py::test_first",
            "  os.environ['DB']: unset -> 'pg://<hidden>@db'",
            "  os.environ['HUB_TOKEN']: unset -> <hidden>",
            "test_it.py::test_second",
            "  os.environ['GONE']: 'here' -> unset",
            "  os.environ['TWICE']: unset -> '2'",
            f"  the working directory: '{suite.path}' -> '/'",
        ], run.output
    assert TITLE not in run.text("test_in_a_new_process")
    assert run.output.count(f"- {TITLE} -") >= 3
    assert "hunter2" not in run.output


def test_ranks(suite):
    suite.write("""
        pytestmark = xla_spawn(2, scope="module")
        def test_first(xla_rank):
            os.environ["ALL"] = "1"
            if xla_rank: os.environ["ONE"] = "1"
        def test_fails(): assert 0
    """)
    run = suite.run().expect(test_first="passed", test_fails="failed")
    assert section(run, "test_fails") == [
        "test_it.py::test_first",
        "  os.environ['ALL']: unset -> '1'",
        "  os.environ['ONE']: unset -> '1' (rank 1)",
    ]


def pids(suite):
    """Numbered in the order of their first test."""
    noted = suite.notes("pid")
    return [[*dict.fromkeys(noted)].index(pid) for pid in noted]


NOTING = """
    @pytest.fixture(autouse=True)
    def noted(): note("pid", os.getpid())
"""
COSTS = ("xla_compiles", "xla_graphs", "xla_transfers", "xla_traces")


@pytest.mark.jax
def test_jax(suite):
    suite.write(
        NOTING,
        """
        def test_leaks():
            import jax
            jax.devices()
            jax.set_mesh(jax.make_mesh((2,), ("x",)))
            jax.config.update("jax_transfer_guard", "disallow_explicit")
            jax.config.update("jax_no_tracing", True)
            jax.config.update("jax_enable_x64", True)
        def test_fails(): assert 0
        def test_idle(): assert not sys.modules["jax"].live_arrays()
        def test_breaks():
            import jax
            jax.clear_caches()
            jax.monitoring.register_event_duration_secs_listener(lambda *_, **__: 1 / 0)
            assert 0
        def test_goes_on():
            import jax
            assert jax.numpy.ones(2).sum() == 2
        @xla_isolated(scope="session", timeout=5)
        def test_never_computes_again():
            import jax
            jax.monitoring.register_event_duration_secs_listener(lambda *_, **__: hang())
            assert 0
        def test_last(): pass
        """,
    )
    run = suite.run(SHARED, "--xla-timeout=60", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert pids(suite) == [0, 0, 0, 0, 1, 1, 2], run.output
    assert "  jax_enable_x64: False -> True" in section(run, "test_fails")
    assert run.outcomes["test_idle"] == run.outcomes["test_goes_on"] == "passed"
    assert not run.properties("test_idle").keys() & COSTS
    assert "test_breaks left the device unable to compute" in run.output
    assert "unable to compute" in run.text("test_never_computes_again")


@pytest.mark.xla
def test_torch_xla(suite):
    suite.write(
        NOTING,
        """
        KEPT = []
        def test_leaks():
            KEPT.extend([torch.ones(2, device=torch_xla.device()) + 1, xm.get_rng_state()])
            torch.set_default_dtype(torch.float64)
            torch.set_default_device("meta")
        def test_fails(): assert 0
        def test_idle():
            assert torch_xla._XLAC._check_tensor_need_materialization(KEPT[:1]) == [True]
            assert xm.get_rng_state() == KEPT[1]
        def test_breaks():
            KEPT.append(torch.library.Library("aten", "IMPL"))
            KEPT[-1].impl("mul.Tensor", lambda *_: 1 / 0, "XLA")
            assert 0
        def test_goes_on(): assert (torch.ones((), device=torch_xla.device()) * 2).item() == 2
        """,
        xla=True,
    )
    run = suite.run(SHARED)
    assert pids(suite) == [0, 0, 0, 0, 1], run.output
    assert "  torch's default dtype: torch.float32 -> torch.float64" in section(run, "test_fails")
    assert run.outcomes["test_idle"] == run.outcomes["test_goes_on"] == "passed"
    assert not run.properties("test_idle").keys() & COSTS
    assert "test_breaks left the device unable to compute" in run.output
