"""Errors in closures, loaders and caught collectives, and early backward passes, on torch_xla."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.xla

OUTCOMES = {"passes": "passed", "fails": "failed", "xfails": "xfailed"}
REPORTS = {
    "test_fails_in_an_async_closure": ["diverged at 1.0", "asynchronous step closure"],
    "test_fails_by_pytest_fail": ["gave up"],
    "test_fails_in_a_late_closure[True]": ["diverged at 1.0", "after the last sync"],
    "test_fails_in_a_loader": ["bad shard", "ended the epoch early"],
    "test_fails_in_one_ranks_loader": ["rank 1: failed during call: OSError: bad shard"],
    "test_fails_though_it_swallows": ["rank 1", "RankLeft", "This error was caught"],
    "test_fails_though_it_expects_a_base_class": ["disagree", "This error was caught"],
    "test_fails_with_a_collective_in_a_closure": ["RankLeft", "all_reduce"],
    "test_fails_in_its_own_launch": ["diverged at 1.0"],
    "test_fails_after_its_own_early_backward": ["Call torch_xla.device() first"],
}


def test_no_error_is_lost(suite):
    source = Path(__file__).with_name("collectives") / "lost_errors.py"
    shutil.copy(source, suite.path / "test_it.py")
    run = suite.run("--xla-timeout=240")
    assert len(run.outcomes) == source.read_text().count("def test_") + 1, run.output
    run.expect(**{name: OUTCOMES[name.split("_")[1]] for name in run.outcomes})
    for name, fragments in REPORTS.items():
        assert all(fragment in run.text(name) for fragment in fragments), run.text(name)
    assert "did not end cleanly" not in run.output
    assert "uneven number" not in run.text("test_fails_in_one_ranks_loader")


def test_a_backward_pass_at_import_and_ranks_as_threads(suite):
    suite.write(
        """
        def gradient(device):
            x = torch.ones(1, device=device, requires_grad=True)
            (x * 5).sum().backward()
            return x.grad.item()
        EXPECTED = gradient("cpu")
        @xla_isolated
        def test_isolated(): assert gradient("xla") == EXPECTED
        @xla_spawn(8)
        def test_ranks(xla_device): assert gradient(xla_device) == EXPECTED
        @xla_spawn(8)
        def test_closure(xla_rank):
            xm.add_step_closure(lambda: 1 / (xla_rank - 1))
        """,
        xla=True,
    )
    run = suite.run("--xla-simulate=v3-8")
    run.expect(test_isolated="passed", test_ranks="passed", test_closure="failed")
    assert run.text("test_closure").startswith("rank 1: failed during call: ZeroDivisionError")
