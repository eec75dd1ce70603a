"""Names a setting to fall back on for each failed check, and ends with a block for a bug report."""

import importlib.metadata
import os
import platform

from pytest_xla_isolate import host

FALLBACKS = {}
PACKAGES = {"pytest-xla-isolate", "pytest", "torch", "torch-xla", "libtpu", "libtpu-nightly", "jax"}
# Only these are shown: other variables may hold a secret, or name a machine.
LAYOUT = (
    "TPU_ACCELERATOR_TYPE",
    "TPU_TOPOLOGY",
    "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_PROCESS_BOUNDS",
    "TPU_VISIBLE_CHIPS",
    "TPU_SKIP_MDS_QUERY",
)


def pytest_itemcollected(item):
    if item.path.parent.name == "tpu_check":
        FALLBACKS[item.name] = item.obj.__doc__


def pytest_terminal_summary(terminalreporter):
    def reports(*kinds):
        found = (report for kind in kinds for report in terminalreporter.getreports(kind))
        return [report for report in found if report.head_line in FALLBACKS]

    write = terminalreporter.write_line
    for report in reports("failed", "error"):
        write(f"{report.head_line} failed. {FALLBACKS[report.head_line]}")
    terminalreporter.section("for a bug report")
    installed = {
        package.name.replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }
    write(", ".join(f"{name} {installed[name]}" for name in sorted(PACKAGES & installed.keys())))
    write(f"Python {platform.python_version()}, Linux {platform.release().partition('-')[0]}")
    write(f"host: {host()}, nodes: {[node for chip in host().usable for node in chip.nodes]}")
    write(f"variables: { {name: os.environ[name] for name in LAYOUT if name in os.environ} }")
    chips = {value for r in reports("") for name, value in r.user_properties if name == "chip"}
    write(f"opened: {sorted(chips)}")
    write(f"passed: {len(reports('passed', 'xfailed'))}, skipped: {len(reports('skipped'))}")
    write(
        f"failed: {', '.join(report.head_line for report in reports('failed', 'error')) or 'none'}"
    )
