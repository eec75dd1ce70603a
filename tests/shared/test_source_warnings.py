"""The plugin reads a test file's text without repeating the compiler's warnings about it."""


def test_an_invalid_escape_is_not_reported_again(suite):
    suite.write(
        r"""
        PATTERN = "\["
        @xla_isolated(env={"A": "1"})
        def test_it(): pass
        """
    )
    run = suite.run("--xla-isolate=shared").expect(test_it="passed")
    assert "<unknown>" not in run.output
