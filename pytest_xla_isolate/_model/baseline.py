"""The cost baseline, in format 2 or 1. docs/formats.md describes it."""

import json
import re
from dataclasses import dataclass, field

from .costs import Costs

FORMAT = 2
_REQUIRED = Costs._fields[:4]  # format 1 had no traces, and its records outlive an update

# By runtime, such as "CPU torch_xla 2.9.0", and then by test.
Records = dict[str, dict[str, Costs]]


@dataclass(frozen=True)
class Baseline:
    """The counts that tests must stay within."""

    file: str = ""  # as it is shown
    records: Records = field(default_factory=dict)

    def record(self, runtime: str, test: str) -> Costs | None:
        return next((table[test] for table in tables(self.records, runtime) if test in table), None)


def tables(records: Records, runtime: str) -> list[dict[str, Costs]]:
    """Return the tables of a runtime. Given only a backend, such as "CPU", or "", all that fit."""
    if " " in runtime:
        return [records.get(runtime, {})]
    return [table for name, table in records.items() if name.startswith(runtime)]


def exceeded(costs: Costs, record: Costs) -> list[str]:
    """Name the counts that a record does not allow.

    A null in the record allows an unknown count, or zero. A number allows no unknown count.
    """
    pairs = ((name, getattr(costs, name), most) for name, most in _recorded(record).items())
    return [name for name, n, most in pairs if (most is not None if n is None else n > (most or 0))]


def _recorded(record: Costs) -> dict[str, int | None]:
    return {name: n for name, n in record._asdict().items() if name in _REQUIRED or n is not None}


def undercut(costs: Costs, record: Costs) -> list[str]:
    """The names of the counts that are known to be lower than their record."""
    pairs = zip(Costs._fields, costs, record, strict=True)
    return [name for name, n, most in pairs if n is not None and n < (most or 0)]


def parse(text: str) -> Records:
    """Read the text of a baseline. Raises ValueError, with the cause."""
    try:
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        if conflict := re.search(r"(?m)^(<{7}|={7}|>{7})", text):
            line = text.count("\n", 0, conflict.start()) + 1
            raise ValueError(f"it has a merge conflict at line {line}") from None
        raise ValueError(f"it is damaged: {error}") from None
    number = document.get("format") if isinstance(document, dict) else None
    if type(number) is int and number > FORMAT:
        raise ValueError(f"its format {number} is newer than this plugin's {FORMAT}: upgrade that")
    runtimes = document.get("records") if number in (1, FORMAT) else None
    if not isinstance(runtimes, dict) or not all(isinstance(v, dict) for v in runtimes.values()):
        raise ValueError(f'it is damaged: expected "format": {FORMAT} and a table of "records"')
    return {
        runtime: {test: _costs(test, counts) for test, counts in tests.items()}
        for runtime, tests in runtimes.items()
    }


def _costs(test: str, counts: object) -> Costs:
    if (
        isinstance(counts, dict)
        and counts.keys() - {"traces"} == set(_REQUIRED)
        and all(n is None or (type(n) is int and n >= 0) for n in counts.values())
    ):
        return Costs(**{"traces": None} | counts)
    raise ValueError(f"it is damaged: {test} needs a count for {', '.join(_REQUIRED)}")


def dump(records: Records) -> str:
    """Write the records sorted, with a line for each test, so that a diff shows what changed."""
    tables = []
    for runtime, tests in sorted(records.items()):
        lines = (
            f"      {json.dumps(test)}: {json.dumps(_recorded(costs))}"
            for test, costs in sorted(tests.items())
        )
        tables.append(f"    {json.dumps(runtime)}: {{\n" + ",\n".join(lines) + "\n    }")
    return f'{{\n  "format": {FORMAT},\n  "records": {{\n' + ",\n".join(tables) + "\n  }\n}\n"
