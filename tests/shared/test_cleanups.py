"""What a conftest gives to ``config.add_cleanup``, though the pytest process loads it too."""


def test_a_cleanup_keeps_its_results_and_checks_only_them(suite):
    suite.write(
        """
        results = []
        def save():
            Path("results").write_text(str(results))
            assert results
        def pytest_configure(config): config.add_cleanup(save)
        @pytest.fixture
        def record(): return results.append
        """,
        name="conftest",
    )
    suite.write("def test_it(record): record(1)")
    suite.run("--xla-isolate=shared").expect(test_it="passed")
    assert (suite.path / "results").read_text() == "[1]"
