"""What the proofs add to a test: python benchmarks/proofs.py

Times each proof around an empty test function, inside a real pytest run. With torch_xla
installed, the proof of device use reads a started runtime.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import pytest

ROUNDS = 2000


def test_empty():
    pass


def median_ms(action) -> float:
    samples = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        action()
        samples.append(time.perf_counter() - began)
    return 1000 * statistics.median(samples)


class Measure:
    def pytest_runtest_call(self, item):
        from pytest_xla_isolate._worker.entry import EntryCheck
        from pytest_xla_isolate._worker.usage import UsageMeter

        def watched():
            check = EntryCheck(item)
            with check.watching():
                item.runtest()
            assert check.entered

        with contextlib.suppress(ImportError):
            import torch
            import torch_xla

            torch.ones(1, device=torch_xla.device()).item()
        with tempfile.TemporaryDirectory() as directory:
            print(f"\nproof of entry: {median_ms(watched) - median_ms(item.runtest):.3f} ms")
            print(f"proof of device use: {median_ms(UsageMeter(directory).read):.3f} ms")


if __name__ == "__main__":
    os.environ["PJRT_DEVICE"] = "CPU"
    sys.exit(
        pytest.main([__file__, "-qs", "-c", os.devnull, "-p", "no:cacheprovider"], [Measure()])
    )
