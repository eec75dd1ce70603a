"""Time pytorch/xla's files against its shell runner: python benchmarks/pytorch_xla.py CHECKOUT

The runner starts an interpreter for each file and environment, one after the other. So does this,
from the rules in examples/pytorch_xla. It uses the Python that runs it, which needs torch_xla and
expecttest. Every file must pass both ways.
"""

import argparse
import fnmatch
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tomllib

RULES = Path(__file__).resolve().parents[1] / "examples/pytorch_xla/rules.toml"
# They pretend to have a TPU, open servers, need more packages, or compute for minutes.
LEFT_OUT = """
    pjrt/ stablehlo/ scan/ assume_pure pallas jax gru profiler persistent_cache test_xla_sharding.py
    test_operations.py test_ops.py core_aten python_ops test_dynamo.py test_bridge ddp fsdp zero1
    checkpoint initialization_error sync_batch_norm spmd_debugging linear_model as_stride
    test_metrics dynamo_dynamic_shape dynamo_graph_dump
""".split()  # noqa: SIM905
VARIABLES = {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu", "XLA_DUMP_FATAL_STACK": "1"}


def patterns(rule):
    return [rule["match"]] if isinstance(rule["match"], str) else rule["match"]


def commands(file, rules):
    """Each with its variables."""
    given = {}
    for rule in rules:
        if any(fnmatch.fnmatch(file, pattern) for pattern in patterns(rule)):
            given |= rule
    envs = given.get("env", {})
    for env in envs if isinstance(envs, list) else [envs]:
        yield [file, *given["args"]], env | {"CPU_NUM_DEVICES": str(given["devices"])}


def timed(checkout, runs):
    """Seconds by the clock, and of CPU time."""
    for dump in re.findall(r'_FILE = "(.*?)"', RULES.read_text()):  # the runtime appends to them
        Path(dump).unlink(missing_ok=True)
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    for command, env in runs:
        run = subprocess.run(
            [sys.executable, *command],
            cwd=checkout,
            env=os.environ | VARIABLES | env,
            capture_output=True,
            text=True,
        )
        if run.returncode:
            sys.exit(f"{command} failed:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, sum(after[:2]) - sum(before[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth file")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--runs", nargs="+", default=["shell", "pytest", "two-jobs"])
    parser.add_argument("--options", default="", help="more for pytest, such as --xla-trace=FILE")
    arguments = parser.parse_args()
    rules = tomllib.loads(RULES.read_text())["rule"]
    files = [file for file in patterns(rules[0]) if not any(part in file for part in LEFT_OUT)]
    files = files[:: arguments.every]
    copy = arguments.checkout / "benchmark-rules.toml"  # its paths start from where it is
    copy.write_text(RULES.read_text())
    pytest = [
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", "--xla-isolate=imports"),
        *(f"--xla-rules={copy.name}", "-o", "python_functions=", "-o", "python_classes="),
        *arguments.options.split(),
        *files,
    ]
    ways = {
        "shell": [run for file in files for run in commands(file, rules)],
        "pytest": [(pytest, {})],
        "two-jobs": [([*pytest, "--xla-jobs=2"], {})],
    }
    print(f"{len(files)} files, in {len(ways['shell'])} interpreters of the shell's")
    samples = {name: [] for name in arguments.runs}
    try:
        for repeat in range(arguments.repeats):
            for name in reversed(samples) if repeat % 2 else samples:
                samples[name].append(timed(arguments.checkout, ways[name]))
    finally:
        copy.unlink()
    print("| Run with | Wall, s | Ratio | CPU, s |\n|---|---|---|---|")
    medians = {
        name: [*map(statistics.median, zip(*found, strict=True))] for name, found in samples.items()
    }
    for name, (wall, cpu) in medians.items():
        print(f"| {name} | {wall:.0f} | {wall / medians[arguments.runs[0]][0]:.2f} | {cpu:.0f} |")


if __name__ == "__main__":
    main()
