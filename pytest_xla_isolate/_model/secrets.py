"""What may be shown of a variable's value. Reports end up in public logs."""

import re

HIDDEN = "<hidden>"
_SECRET = re.compile(
    "TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|PASSCODE|CREDENTIAL|KEY|AUTH|COOKIE|PRIVATE|SIGNATURE"
    "|WEBHOOK|BEARER|CONNECTION_?STRING|_PWD|PASS(?![A-Z])"
    "|(?<![A-Z])(PW|PAT|JWT|DSN|SIG|SALT|CREDS?)(?![A-Z])",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<=://)\S*(?=@)")  # a lone user name is often a token
_NAME = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[=:]""")


def is_secret(name: str) -> bool:
    """Whether a variable's name suggests that its value is one."""
    return _SECRET.search(name) is not None


def without_secrets(value: str) -> str:
    """Without the login of a URL, and without all that follows a name such as ``password=``."""
    value = _LOGIN.sub(HIDDEN, value)
    named = (found for found in _NAME.finditer(value) if is_secret(found[1]))
    return next((value[: found.end()] + HIDDEN for found in named), value)
