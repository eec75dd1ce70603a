"""Suites that are unusual but legal get the verdict that they deserve."""

import pytest


def test_the_search_for_markers_survives_any_object(suite):
    """``inspect.getattr_static`` hashes an object's class, from Python 3.12."""
    suite.write("""
        class Meta(type):
            def __eq__(cls, other): return cls is other
        class Kind(metaclass=Meta):
            size = 1
        kind = Kind()
        def test_it(): assert kind.size == 1
    """)
    suite.run().expect(test_it="passed")


def test_the_search_for_open_files_survives_any_class(suite):
    suite.write("""
        class Meta(type):
            def __eq__(cls, other): return cls.key == other.key
        class Kind(metaclass=Meta): key = 1
        KEPT = [Kind(), open("log.txt", "a")]
        @xla_isolated
        def test_it(): KEPT.extend([Kind(), open("own.txt", "w")]); print("written", file=KEPT[-1])
    """)
    suite.run().expect(test_it="passed")
    assert suite.notes("own") == ["written"]


def test_a_rank_that_is_stopped_does_not_fail_an_expected_failure(suite):
    suite.write("""
        @pytest.fixture
        def broken(): yield; raise KeyError
        @xla_spawn(2)
        @pytest.mark.xfail(raises=KeyError)
        def test_it(broken, xla_rank):
            if xla_rank: raise KeyError
            wait_for_a_peer()
    """)
    suite.run().expect(test_it="xfailed")


@pytest.mark.jax
def test_compiles_that_were_not_heard_stay_unknown_without_a_runtime(suite):
    suite.write("""
        import jax, jax.extend.backend

        @xla_isolated
        def test_it():
            with xla_budget(compiles=0):
                jax.monitoring.clear_event_listeners()
                jax.jit(lambda x: x + 1)(1)
                jax.extend.backend.clear_backends()
    """)
    assert "cannot count compiles with jax" in suite.run().expect(test_it="failed").text("test_it")
