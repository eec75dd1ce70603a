"""What ``host()`` says to a test that chooses its own device. No framework is imported here."""


def test_it_is_the_runs_at_import_and_the_tests_own_in_the_test(suite):
    suite.write("""
        AT_IMPORT = host().kind
        @xla_isolated(env={"PJRT_DEVICE": "CPU"})
        def test_own(): assert (AT_IMPORT, host().kind) == ("TPU", "CPU")
        @xla_isolated
        def test_usual(): assert host().kind == "TPU"
    """)
    suite.run(PJRT_DEVICE=None, JAX_PLATFORMS="tpu").expect(test_own="passed", test_usual="passed")
