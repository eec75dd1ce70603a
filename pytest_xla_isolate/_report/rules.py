"""The pytest process: the rules that a single test and the whole run are both held to."""

import re

from .._devices.hosts import Host
from .._settings.options import Options


def skip_is_allowed(reason: str, options: Options) -> bool:
    return not options.strict or any(re.search(each, reason) for each in options.allow_skip)


def refuse_host(host: Host, options: Options) -> str | None:
    found = host.kind == "CPU" or host.chips > 0
    if options.require is None or (host.kind == options.require and found):
        return None
    return f"--xla-require={options.require}, but the host is {host}"
