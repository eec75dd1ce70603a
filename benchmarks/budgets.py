"""Time the counting of costs: python benchmarks/budgets.py

It installs what it needs into .venv-bench. The tests measure themselves.
"""

from run import install, recorded

SUITE = """
import contextlib, statistics, time
import pytest, torch, torch_xla
from pytest_xla_isolate import xla_budget, xla_isolated
from pytest_xla_isolate._model import baseline
from pytest_xla_isolate._model.costs import Costs
from pytest_xla_isolate._worker import usage

def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - began)

def trainer():
    layers = [m for _ in range(4) for m in (torch.nn.Linear(128, 128), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def step(rows=32):
        optimizer.zero_grad()
        loss = model(torch.randn(rows, 128).to("xla")).square().mean()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        loss.item()
    return step

@xla_isolated
def test_always(record_property):
    step = trainer()
    for _ in range(1100): step()  # a metric keeps 1,024 samples, and all are copied
    times = [timed(usage._spent) for _ in range(200)]
    record_property("The counts that are always taken, ms per test", 2 * statistics.median(times))

def test_load(record_property):
    tests = {f"tests/test_{n // 50}.py::test_{n}": Costs(n) for n in range(50000)}
    text = baseline.dump({"CPU": tests})
    record_property("Loading a baseline of 50,000 tests, ms", timed(baseline.parse, text))
"""
# Only a file that names the budget has its graphs written out, so each way is a run of its own.
STEPS = """
@xla_isolated
def test_steps(record_property):
    step = trainer()
    for _ in range(3): step()
    with {block}:
        record_property("step", statistics.median(timed(step) for _ in range(1500)))
        record_property("compile", statistics.median(timed(step, n) for n in range(2, 12)))
"""


def main() -> None:
    python = install()
    print("| Measure | Result |\n|---|---|")
    for name, figure in recorded(python, SUITE).items():
        print(f"| {name} | {figure:.3g} |")
    top = SUITE.partition("@xla_isolated")[0]
    plain = top.replace("xla_budget, ", "") + STEPS.format(block="contextlib.nullcontext()")
    budgeted = top + STEPS.format(block="xla_budget()")
    pairs = [(recorded(python, budgeted), recorded(python, plain)) for _ in range(3)]
    for key, name in {
        "step": "A training step with a read",
        "compile": "One that compiles",
    }.items():
        _, median, _ = sorted(a[key] / b[key] for a, b in pairs)
        print(f"| {name}, under `xla_budget` against without | {median:.2f} |")


if __name__ == "__main__":
    main()
