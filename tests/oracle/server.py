"""A program that imports the modules named in its arguments, and forks a pytest run for each request.

A request is a line of JSON. The answer is the run's pid, and later its exit code.
"""

import gc
import importlib
import json
import os
import sys

import pytest


def serve():
    """Return a request in the fork that is to run it. The server itself exits here."""
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def become(directory, args, env, log):
    """Turn this fork into what `python -m pytest ARGS` would be."""
    os.setsid()
    os.chdir(directory)
    os.environ.update(env)
    with open(os.devnull) as nothing, open(log, "a") as output:
        for standard, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), standard)
    sys.path.insert(0, directory)
    sys.argv[:] = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *args]


if __name__ == "__main__":
    del sys.path[0]
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # pytest collects garbage several times as it ends
    become(**serve())
    sys.exit(pytest.main())
