"""Any process: parsers for single settings, in the forms that people type them.

Each takes a value from a marker, an ini file or the command line, and raises ValueError with
what it expected. The caller adds the setting's name.
"""

import math
import os
import re
import shlex
import signal
from collections.abc import Callable, Mapping
from typing import Any

from .._model.settings import Environment

_SECONDS_PER = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTES_PER = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_QUANTITY = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z]*)")


class SettingsError(Exception):
    """A test cannot run as it is marked."""


def parse_keyword(marker: str, keyword: str, value: object, parser: Callable[[object], Any]) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        raise SettingsError(f"{marker}({keyword}={value!r}): {error}") from None


def _text(value: str) -> str:
    """Drop what ini files leave on a value: a comment, a trailing comma, quotes."""
    return re.sub(r"\s[#;].*", "", value).strip().rstrip(",").strip().strip("'\"")


def _quantity(value: object, units: Mapping[str, float]) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    match = _QUANTITY.fullmatch(_text(value).lower()) if isinstance(value, str) else None
    if match is None or match[2] not in units:
        return None
    amount = float(match[1]) * units[match[2]]
    return amount if math.isfinite(amount) else None


def seconds(value: object) -> float:
    amount = _quantity(value, _SECONDS_PER)
    if amount is None:
        raise ValueError("expected seconds, 0 or more, such as 90 or '5m'")
    return amount


def size(value: object) -> int:
    amount = _quantity(value, _BYTES_PER)
    if amount is None or amount < 1e6:  # a small bare number was meant as megabytes, or gigabytes
        raise ValueError("expected a size of 1 MB or more, such as '2GB' or '512 MiB'")
    return int(amount)


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected True or False")
    return value


def switch(value: object) -> bool:
    """Parse a flag that may be given as text, as in an ini file."""
    answers = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
        ("false", "no", "off", "0"), False
    )
    if (answer := answers.get(_text(str(value)).lower())) is None:
        raise ValueError("expected true or false")
    return answer


def number(least: int, most: int = 10**9) -> Callable[[object], int]:
    def parse(value: object) -> int:
        digits = re.sub(r"(?<=\d)[,_](?=\d{3})", "", _text(str(value)))
        if not re.fullmatch(r"[0-9]{1,12}", digits) or not least <= int(digits) <= most:
            raise ValueError(f"expected a whole number from {least} to {most:,}")
        return int(digits)

    return parse


def auto_or(parser: Callable[[object], Any]) -> Callable[[object], Any]:
    def parse(value: object) -> Any:
        try:
            return "auto" if _text(str(value)).lower() == "auto" else parser(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse


def lines(value: object) -> tuple[str, ...]:
    """A list of texts, or one to a line. Empty ones are dropped."""
    if isinstance(value, str):
        # Quotes and a trailing comma are how a list gets typed into an ini file.
        typed = (line.strip().removesuffix(",") for line in value.splitlines())
        value = [re.sub(r"""^(["'])(.*)\1$""", r"\2", line) for line in typed]
    if not isinstance(value, list) or not all(isinstance(line, str) for line in value):
        raise ValueError("expected a list of strings")
    return tuple(filter(None, value))


def patterns(value: object) -> tuple[str, ...]:
    for pattern in lines(value):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return lines(value)


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        for choice in choices:
            if isinstance(value, str) and _text(value).lower() == choice.lower():
                return choice
        raise ValueError(f"expected one of {', '.join(choices)}")

    return parse


def some_of(*choices: str) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        given = {*map(one_of(*choices, "all", "none"), words(value) or [""])}
        return tuple(choice for choice in choices if given & {choice, "all"})

    return parse


def host_name(*names: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        typed = re.sub(r"^tpu[-_ ]?v?", "v", _text(str(value)).lower()).replace("_", "-")
        return one_of(*names)(re.sub("v5lite(pod)?", "v5e", typed).replace("v7-", "v7x-"))

    return parse


def words(value: object) -> tuple[str, ...]:
    """A list, or text split at commas and white space."""
    parts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("expected a list of names")
    texts = (_text(line) for part in parts for line in str(part).splitlines())
    return tuple(word for line in texts for word in re.findall(r"[^\s,'\"\[\]]+", line))


def marker_names(value: object) -> tuple[str, ...]:
    names = words(value)
    if not all(name.replace("-", "_").isidentifier() for name in names):
        raise ValueError("expected marker names, such as 'tpu, forked'")
    return names


def count(value: object) -> int:
    """Parse a marker's number. There, a string is more likely a mistake, so it is refused."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError("expected a whole number, 1 or more")
    return int(value)


def counts(value: object) -> int | list[int]:
    if not isinstance(value, list | tuple | range):
        return count(value)
    if not value:
        raise ValueError("an empty list would leave no test")
    return list(dict.fromkeys(map(count, value)))


def addresses(value: object) -> tuple[str, ...]:
    names = words(value)
    if not names or not all(
        re.fullmatch(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", name) for name in names
    ):
        raise ValueError("expected host names or addresses, without ports")
    return names


def path(value: object) -> str:
    if not isinstance(value, str) or "\0" in value or not (text := value.strip().strip("'\"")):
        raise ValueError("expected a path")
    return os.path.expanduser(text)


def exit_code(value: object) -> int:
    if isinstance(value, signal.Signals):
        raise ValueError(f"a signal is negative: use -signal.{value.name}")
    if isinstance(value, bool) or not isinstance(value, int) or not -signal.NSIG < value < 256:
        raise ValueError("expected 0 to 255, or a negated signal number")
    return int(value)


def arguments(value: object) -> tuple[str, ...]:
    """A list, or one string as a shell would split it."""
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(type(word) in (str, int, float) for word in words):
        raise ValueError("expected a list of strings")
    return tuple(map(str, words))


def each(parsed: Any) -> list[Any]:
    """The values of a keyword that takes one value, or a list of them."""
    return parsed if isinstance(parsed, list) else [parsed]


def environments(value: object) -> Environment | list[Environment]:
    if not isinstance(value, list | tuple):
        return variables(value)
    if not value:
        raise ValueError("an empty list would leave no test")
    return list(dict.fromkeys(map(variables, value)))


def variables(value: object) -> Environment:
    if not isinstance(value, Mapping):
        raise ValueError("expected a dict of variable names and values")
    return tuple(sorted(_variable(name, setting) for name, setting in value.items()))


def _variable(name: object, value: object) -> tuple[str, str | None]:
    if not isinstance(name, str) or not name or "=" in name or "\0" in name:
        raise ValueError(f"{name!r} cannot be the name of a variable")
    if value is None:
        return name, None
    # A bool is refused: some readers want "1" and others "true".
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"the value of {name} must be a string, a number, a path or None")
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else str(value)
    if "\0" in text:
        raise ValueError(f"the value of {name} has a null character")
    # Plain str, also from a str subclass; raises a ValueError if it cannot be encoded.
    return os.fsdecode(os.fsencode(name)), os.fsdecode(os.fsencode(text))
