"""Layers that have to give way."""


def test_a_layer_is_not_ended_under_one_that_is_still_exiting(suite):
    suite.write(
        """
        from pytest_xla_isolate._controller import layers
        layers._LEAST_SPARE = 2**62  # memory is always short
        """,
        name="conftest",
    )
    suite.write("""
        if os.environ.get("KIND"): atexit.register(time.sleep, 2)  # as the other rank makes room
        slow = xla_isolated(env={"KIND": "slow"})
        @slow
        def test_first(): pass
        @pytest.mark.parametrize("i", "12")
        @xla_spawn(2)
        def test_ranks(i): pass
        @slow
        def test_again(): pass
    """)
    suite.write("@xla_isolated(env={'KIND': 'slow'})\ndef test_other(): pass", name="test_other")
    run = suite.run("test_it.py", "test_other.py")
    assert run.code == 0, run.output
    assert "memory was short" in run.output


def test_a_job_gets_no_layer_that_is_being_retired(suite):
    """Ranks have their own layers, so that of a file's listing is retired after the first test.

    The fixture's job asks for it at about that moment, so each run is one more chance.
    """
    suite.write("@xla_spawn(2)\ndef test_first(): pass", name="test_a")
    suite.write("""
        @pytest.fixture(scope="module")
        @xla_prefork
        def model(): return "built"
        @xla_spawn(2)
        def test_second(): pass
        @xla_spawn(2)
        def test_third(model): assert model == "built"
    """)
    for _ in range(4):
        run = suite.run("--xla-isolate=imports", "--xla-jobs=3")
        run.expect(test_first="passed", test_second="passed", test_third="passed")
