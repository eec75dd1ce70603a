"""Options, ini values and the order of timeouts."""

import pytest

from pytest_xla_isolate._config import values


@pytest.mark.parametrize(
    ("parse", "typed", "value"),
    [
        (values.seconds, "90", 90),
        (values.seconds, " 1.5 s,", 1.5),
        (values.seconds, "5M", 300),
        (values.seconds, "'30'  # slow hosts", 30),
        (values.seconds, 1e-05, 1e-05),
        (values.number(0), "1,000", 1000),
        (values.size, "2 GiB", 2**31),
        (values.size, "1.5g", 1_500_000_000),
        (values.switch, "Yes", True),
        (values.patterns, "\n'a b',\n\nx{1,2}", ("a b", "x{1,2}")),
        (values.words, "tpu,forked,", ("tpu", "forked")),
        (values.words, "tpu  # ours\nforked", ("tpu", "forked")),
        (values.words, ["tpu", "a b"], ("tpu", "a", "b")),
        (values.one_of("all"), "ALL ", "all"),
    ],
)
def test_values_as_people_type_them(parse, typed, value):
    assert parse(typed) == value


@pytest.mark.parametrize(
    "option",
    [
        "--xla-isolate=some",
        "--xla-start=spawn",
        "--xla-require=GPU",
        "--xla-min-tests=-1",
        "-oxla_allow_skip=(",
        "--xla-simulate=v9-1",
        "--xla-timeout=-1",
        "-oxla_timeout=soon",
    ],
)
def test_a_bad_option_is_a_usage_error_that_names_it(suite, option):
    suite.write("def test_it(): note('ran')")
    run = suite.run(option)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert option.removeprefix("-o").partition("=")[0] in run.output
    assert not suite.notes("ran")


@pytest.mark.parametrize("table", ["tool.pytest.ini_options", "tool.pytest"])
def test_toml_numbers_and_lists(suite, table):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("pytest 9 introduced this table")
    (suite.path / "pytest.ini").unlink()
    settings = 'xla_timeout = 0.5\nxla_isolate_markers = ["tpu"]'
    (suite.path / "pyproject.toml").write_text(f"[{table}]\n{settings}")
    suite.write("@pytest.mark.tpu\ndef test_it(): hang()")
    assert "timed out after 0.5 s" in suite.run().expect(test_it="failed").text("test_it")


def test_order_of_timeouts(suite):
    suite.write("""
        pytestmark = xla_isolated
        @xla_isolated(timeout=0.1)
        @pytest.mark.timeout(0.2)
        def test_keyword(): hang()
        @pytest.mark.timeout(0.2)
        def test_marker(): hang()
        def test_neither(): hang()
    """)
    for options, neither in ((["--xla-timeout=0.3"], 0.3), ([], 0.4)):
        run = suite.run("-p", "timeout", "--timeout=0.4", *options)
        for name, limit in {"keyword": 0.1, "marker": 0.2, "neither": neither}.items():
            assert f"timed out after {limit} s" in run.text(f"test_{name}")


def test_func_only_limits_the_body_alone(suite):
    suite.write("""
        @pytest.fixture
        def slow(): time.sleep(0.6)
        @xla_isolated
        @pytest.mark.timeout(0.3, func_only=True)
        def test_it(slow): hang()
    """)
    assert "after 0.3 s during call" in suite.run("-p", "timeout").text("test_it")


def test_pytest_timeouts_ways_to_say_no_limit(suite):
    suite.ini("timeout = 0")
    suite.write("""
        from pytest_xla_isolate._config import markers, state
        @pytest.mark.parametrize(
            "how", [None, *(pytest.param(n, marks=pytest.mark.timeout(n)) for n in ("-1", -1))]
        )
        def test_it(request, how):
            options = request.config.stash[state.OPTIONS]
            assert markers.settings_for(request.node, options).timeout == 0
    """)
    assert [*suite.run("-p", "timeout").outcomes.values()] == ["passed"] * 3
