"""--xla-predict=precision for torch_xla: python benchmarks/torch_precision.py CHECKOUT

CHECKOUT has the test/ and examples/ of pytorch/xla v2.9.0. First its test of matmul precision,
which has a TPU's bounds, runs with and without the prediction. Then its example decoder is trained,
with and without in turn. Times are medians. That of the command includes all its processes.
"""

import argparse
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import PLUGIN, environment

PREDICT = "--xla-predict=precision"

# That test skips itself off a TPU, so its body is called from here.
BOUNDS = """\
import pytest, torch
import test_mat_mul_precision as theirs

@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("setting", ["default", "high", "highest"])
def test_it(setting, seed):
    torch.manual_seed(seed)
    case = theirs.TestMatMulPrecision()
    case.setUp()
    getattr(case, f"test_{setting}").__wrapped__(case)
"""
TRAINING = """\
import time, torch, torch_xla
from decoder_only_model import DecoderOnlyConfig, DecoderOnlyModel

def test_it():
    began = time.process_time()
    torch.manual_seed(0)
    sizes = DecoderOnlyConfig(hidden_size=128, intermediate_size=512, vocab_size=512)
    model = DecoderOnlyModel(sizes).to("xla")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    tokens, losses = torch.randint(512, (4, 64)).to("xla"), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    print(f"body: {time.process_time() - began}")
"""


def run(checkout: Path, source: str, *options: str) -> str:
    paths = [checkout / "test", checkout / "examples", os.environ.get("PYTHONPATH", "")]
    variables = {"PJRT_DEVICE": "CPU", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "pytest.ini").touch()
        Path(directory, "test_it.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-qs", *PLUGIN, "--xla-isolate=all", *options]
        return subprocess.run(
            command, cwd=directory, env=environment() | variables, capture_output=True, text=True
        ).stdout


def train(checkout: Path, *options: str) -> tuple[float, float, float]:
    """Seconds: the command's wall time and CPU time, and the CPU time of the test's body."""

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, output, after = clocks(), run(checkout, TRAINING, *options), clocks()
    if "1 passed" not in output:
        sys.exit(output)
    return after[0] - before[0], after[1] - before[1], float(re.findall(r"body: (\S+)", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name, options in {"with": [PREDICT], "without": []}.items():
        lines = run(args.checkout, BOUNDS, "--tb=no", *options).splitlines()
        failed = sorted({found for line in lines for found in re.findall(r"test_it\[(\w+)", line)})
        print(f"a TPU's bounds, {name}: {lines[-1]}; outside them: {failed}", flush=True)
    pairs = [(train(args.checkout), train(args.checkout, PREDICT)) for _ in range(args.repeats)]
    for index, name in enumerate(("command, wall", "command, CPU", "test's body, CPU")):
        plain, predicted = (statistics.median(pair[n][index] for pair in pairs) for n in (0, 1))
        print(f"{name}: {plain:.2f} s without, {predicted:.2f} s with: {predicted / plain:.2f}")


if __name__ == "__main__":
    main()
