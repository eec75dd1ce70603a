"""A shared process: whether the device still computes, after a test has failed.

It asks in a new thread, which has none of the modes, meshes and guards that tests have entered.
"""

import threading

from .. import _frameworks
from .._process import wire


def why_the_device_is_lost() -> str | None:
    """The error of a small computation, or None if it works. The test's deadline covers a hang."""
    started = [framework for framework in _frameworks.imported() if framework.runtime_started()]
    errors: list[str] = []

    def compute() -> None:
        try:
            for framework in started:
                framework.compute_something()
        except BaseException as error:
            errors.append(f"{type(error).__name__}: {wire.text(error)}")

    thread = threading.Thread(target=compute, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # no more threads, which a runtime needs too
        return str(error)
    thread.join()
    return errors[0].partition("\n")[0][:200] if errors else None
