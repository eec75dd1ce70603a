"""Properties of the parsers, over generated input."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_xla_isolate._config import keywords, options, values
from tests.plain_data import plain

PARSERS = [
    *(option.parse for option in options._OPTIONS.values()),
    *(
        parse
        for table in (keywords.OF_ISOLATED, keywords.OF_SPAWN, keywords.OF_RULES_ALONE)
        for parse in table.values()
    ),
]
typed = st.text("0123456789.,eE-+_ kmgibs'\"[(#\n\0²", max_size=8)


@settings(max_examples=300)
@given(typed | st.floats() | st.booleans() | plain)
def test_a_parser_gives_a_value_or_says_what_it_expected(value):
    for parse in PARSERS:
        try:
            assert parse(value) is not None
        except ValueError as error:
            assert str(error)  # noqa: PT017


@given(
    st.integers(1, 999),
    st.sampled_from([("MB", 10**6), ("g", 10**9), ("GiB", 2**30), ("Mi", 2**20)]),
    st.sampled_from(["{}{}", "{} {}", " {}.0{}, ", "'{}{}'"]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_sizes_as_people_type_them(number, unit, form, case):
    assert values.size(case(form.format(number, unit[0]))) == number * unit[1]


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("v7x-8", ["v7x-8", "tpu7x-8", "TPU7x-8", "tpu-v7x-8", "v7-8", "v7x_8"]),
        ("v5e-4", ["v5litepod-4", "v5lite-4", "TPU v5e-4"]),
    ],
)
def test_hosts_as_people_type_them(name, spellings):
    assert set(map(options._OPTIONS["simulate"].parse, spellings)) == {name}
