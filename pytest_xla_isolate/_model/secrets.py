"""What may be shown of a variable's value. Reports end up in public logs."""

import re
from collections.abc import Iterable

HIDDEN = "<hidden>"
_SECRET = re.compile(
    "TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|PASSCODE|CREDENTIAL|KEY|AUTH|COOKIE|PRIVATE|SIGNATURE"
    "|WEBHOOK|BEARER|CONNECTION_?STRING|_PWD|PASS(?![A-Z])"
    "|(?<![A-Z])(PW|PAT|JWT|DSN|SIG|SALT|CREDS?)(?![A-Z])",
    re.IGNORECASE,
)
_SHORTEST = 6  # value that is looked for in other text: not a switch's "1" or "true"
_LOGIN = re.compile(r"(?<=://)\S*(?=@)")  # a lone user name is often a token
_NAME = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[=:]""")


def is_secret(name: str) -> bool:
    """Whether a variable's name suggests that its value is a secret."""
    return _SECRET.search(name) is not None


def without_secrets(value: str) -> str:
    """Hide the login of a URL, and all that follows a name such as ``password=``."""
    value = _LOGIN.sub(HIDDEN, value)
    named = (found for found in _NAME.finditer(value) if is_secret(found[1]))
    return next((value[: found.end()] + HIDDEN for found in named), value)


def shown(name: str, value: str | None) -> str:
    """A variable's value, as a log may have it."""
    if value is None:
        return "unset"
    return HIDDEN if is_secret(name) else without_secrets(value)


class Secrets:
    """The secret values among some variables, which a test's id or a command may hold too."""

    def __init__(
        self, variables: Iterable[tuple[str, str | None]], known: Iterable[str] = ()
    ) -> None:
        values = {*known}
        for name, value in variables:
            if value and is_secret(name):
                values.add(value)
            elif value and (kept := without_secrets(value)) != value:
                values.update(
                    [*_LOGIN.findall(value), value.removeprefix(kept.removesuffix(HIDDEN))]
                )
        self._values = sorted((v for v in values if len(v) >= _SHORTEST), key=len, reverse=True)

    def and_those_of(self, variables: tuple[tuple[str, str | None], ...]) -> "Secrets":
        return Secrets(variables, self._values) if variables else self

    def hide(self, text: str) -> str:
        for value in self._values:
            in_an_id = value.encode("unicode_escape").decode()  # as pytest writes a parameter
            for form in (repr(in_an_id)[1:-1], in_an_id, repr(value)[1:-1], value):
                text = text.replace(form, HIDDEN)
        return text
