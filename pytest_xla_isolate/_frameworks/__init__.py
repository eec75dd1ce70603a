"""Any process: the frameworks that drive a device. No other part of the plugin names one."""

import importlib.machinery
import re
import sys

from .._errors import Unsupported
from .base import Framework, Release
from .jax import Jax
from .torch_xla import TorchXla

ALL: tuple[Framework, ...] = (TorchXla(), Jax())
# The prefixes of the environment variables that the frameworks read.
VARIABLES = ("CLOUD_TPU_", "CPU_NUM_", "JAX_", "LIBTPU_", "MEGASCALE_", "PJRT_", "TPU_", "XLA_")


def imported() -> list[Framework]:
    return [framework for framework in ALL if sys.modules.get(framework.module)]


def first_imported() -> str | None:
    """The name of the framework to import ahead of tests like this process's."""
    return next((framework.module for framework in imported()), None)


def by_module(name: str) -> Framework:
    return next(framework for framework in ALL if framework.module == name)


def of_ranks(name: str | None) -> Framework:
    """The framework of a test's ranks, given its ``framework=``."""
    return by_module(name) if name else ALL[0]


def of_the_device(name: str | None) -> Framework:
    """The framework of ``xla_device``: that of the ranks, or else the first one installed."""
    return by_module(name) if name else next((f for f in ALL if f.is_installed()), ALL[0])


def named_in(source: str) -> str | None:
    """The installed framework that a file's source mentions. A wrong guess costs only time."""
    for framework in ALL:
        is_named = re.search(rf"\b({'|'.join(framework.packages)})\b", source)
        if is_named and importlib.machinery.PathFinder.find_spec(framework.module):
            return framework.module
    return None


def cpu_variables(devices: int | None) -> dict[str, str]:
    return {k: v for framework in ALL for k, v in framework.cpu_variables(devices).items()}


def graph_dump_variables(directory: str, flags: str) -> dict[str, str]:
    """The variables that make XLA dump its graphs to ``directory``. ``flags`` is XLA_FLAGS."""
    # The flags may also be the name of a file.
    if "xla_dump" not in flags and flags.strip()[:2] in ("", "--") and not {*'"\\'} & {*directory}:
        return {"XLA_FLAGS": f'{flags} --xla_dump_to="{directory}" --xla_dump_hlo_as_text'}
    return {}


def without_graph_dumps(flags: str) -> str:
    """XLA_FLAGS as they were before ``graph_dump_variables``."""
    ours = r' --xla_dump_to="[^"]*/graphs" --xla_dump_hlo_as_text'
    return re.sub(ours, "", flags) if "/graphs" in flags else flags  # a pattern is slow to compile


def take_compiling() -> tuple[tuple[str, int], ...]:
    """Empty each ``Framework.compiling``. Return its counts, and 1 for each started framework."""
    tallies = (framework.compiling for framework in ALL)
    taken = [(name, tally.pop(name)) for tally in tallies for name in list(tally)]
    return (*taken, *((found.module, 1) for found in imported() if found.runtime_started()))


def started_runtime() -> str | None:
    """The name of a framework whose runtime has started in this process."""
    return next((framework.module for framework in imported() if framework.runtime_started()), None)


def started_backends() -> list[str | None]:
    return [framework.backend() for framework in imported() if framework.runtime_started()]


def shortfalls() -> list[str]:
    started = (framework for framework in imported() if framework.runtime_started())
    return [text for framework in started if (text := framework.shortfall())]


def check_releases() -> None:
    """Raises Unsupported if an imported framework is too old."""
    for framework in imported():
        if problem := too_old(framework, _version(framework)):
            raise Unsupported(problem)


def too_old(framework: Framework, version: str) -> str | None:
    """An error message if that version of the framework is too old, or else None."""
    if framework.tested and (_release(version) or framework.tested[0]) < framework.tested[0]:
        return (
            f"{framework.module} {version} is too old for pytest-xla-isolate, which works with"
            f" {' to '.join(map(_text, framework.tested))}"
        )
    return None


def untested_releases() -> list[str]:
    """A note for each release that is newer than we have tested. Nightly builds may still run."""
    return [
        f"{framework.module} {_version(framework)} is newer than the {_text(framework.tested[1])}"
        " that this plugin has been tested with"
        for framework in imported()
        if framework.tested and (_release(_version(framework)) or ()) > framework.tested[1]
    ]


def _version(framework: Framework) -> str:
    return str(getattr(sys.modules[framework.module], "__version__", ""))


def _release(version: str) -> Release | None:
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def _text(release: Release) -> str:
    return ".".join(map(str, release))
