"""Time CPU ranks' collectives, lazy against eager: python benchmarks/collectives.py

It installs what it needs into .venv-bench. The tests measure themselves, on their first rank.
"""

import statistics

from run import install, recorded

REPEATS = 3
SUITE = """
import resource, time
import psutil, torch, torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from pytest_xla_isolate import xla_spawn

@xla_spawn(4)
def test_step(xla_rank, xla_device, record_property):
    layers = [m for _ in range(4) for m in (torch.nn.Linear(128, 128), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).to(xla_device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in range(103):
        if step == 3:
            met.clear_all()
            began = time.perf_counter()
        optimizer.zero_grad()
        model(torch.randn(32, 128).to(xla_device)).square().mean().backward()
        xm.optimizer_step(optimizer)
        torch_xla.sync(wait=True)
    if xla_rank == 0:
        record_property("A training step on 4 ranks, ms", 10 * (time.perf_counter() - began))
        record_property("Compiles after the third step", met.counter_value("UncachedCompile") or 0)

@xla_spawn(4)
def test_memory(xla_rank, xla_device, record_property):
    xm.all_reduce("sum", torch.ones(1, device=xla_device)).item()
    before = psutil.Process().memory_info().rss
    value = torch.rand(25_000_000, device=xla_device)
    torch_xla.sync(wait=True)
    total = xm.all_reduce("sum", value)
    torch_xla.sync(wait=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if xla_rank == 0:
        record_property("A rank's peak for a 100 MB all-reduce, MB", (peak - before) / 1e6)
"""


def main() -> None:
    python = install()
    samples = {"lazy": [], "eager": []}
    for _ in range(REPEATS):
        for mode, found in samples.items():
            found.append(recorded(python, SUITE, f"--xla-collectives={mode}"))
    print("| Measure | `lazy` | `eager` |\n|---|---|---|")
    for name in samples["lazy"][0]:
        medians = (
            statistics.median(timing[name] for timing in found) for found in samples.values()
        )
        print(f"| {name} | {' | '.join(f'{median:.4g}' for median in medians)} |")


if __name__ == "__main__":
    main()
