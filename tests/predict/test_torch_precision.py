"""--xla-predict=precision on the real torch_xla, against products that the host rounds itself."""

from importlib.metadata import version

import pytest

pytestmark = pytest.mark.xla

PREDICT = "--xla-predict=precision"

PRODUCTS = """
import torch.nn.functional as F
from torch_xla import _XLAC

def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))

def rounded(x):
    return torch.complex(rounded(x.real), rounded(x.imag)) if x.is_complex() else x.bfloat16().double()

def exact(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64)

def close(got, want):
    torch.testing.assert_close(exact(got.cpu()), want, atol=3e-5, rtol=0)

def with_gradients(function, inputs, prepare):
    inputs = [prepare(x).requires_grad_() for x in inputs]
    result = function(*inputs)
    result.backward(prepare(random(*result.shape, dtype=torch.complex64 if result.is_complex() else torch.float32)))
    return [result.detach(), *(x.grad for x in inputs)]

def check(function, inputs, model, on_the_device=None):
    got = with_gradients(on_the_device or function, inputs, lambda x: x.to("xla"))
    torch_xla.sync()
    for found, wanted in zip(got, with_gradients(function, inputs, model), strict=True):
        close(found, wanted)

@pytest.fixture(autouse=True)
def settings():
    yield
    _XLAC._xla_set_mat_mul_precision("default")
    torch_xla.experimental.eager_mode(False)

A, B = random(6, 8), random(8, 5)
BATCHES = random(3, 6, 8), random(3, 8, 5)
IMAGES = random(2, 4, 6, 6)
PRODUCTS = {
    "mm": (torch.mm, [A, B], rounded),
    "matmul": (torch.matmul, [BATCHES[0], B], rounded),
    "bmm": (torch.bmm, BATCHES, rounded),
    "complex": (torch.mm, [random(6, 8, dtype=torch.complex64), random(8, 5, dtype=torch.complex64)], rounded),
    "einsum": (lambda a, b: torch.einsum("bij, bjk -> bki", a, b), BATCHES, rounded),
    "ellipsis": (lambda a, b: torch.einsum("...ij,...jk->...ik", a, b), BATCHES, rounded),
    "conv1d": (F.conv1d, [random(2, 4, 9), random(3, 4, 2)], rounded),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=4), [IMAGES, random(4, 1, 3, 3)], rounded),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), [IMAGES, random(4, 3, 2, 2)], rounded),
    "mv": (torch.mv, [A, random(8)], exact),
    "dot": (torch.dot, [random(8), random(8)], exact),
    "outer": (lambda a, b: torch.einsum("i,j->ij", a, b), [random(8), random(5)], exact),
}
"""

NUMBERS = """
@pytest.mark.parametrize("name", PRODUCTS)
def test_forward_and_backward(name):
    check(*PRODUCTS[name])

@pytest.mark.parametrize("name", ["mm", "einsum", "depthwise"])
def test_eager(name):
    torch_xla.experimental.eager_mode(True)
    check(*PRODUCTS[name])

@pytest.mark.parametrize("name", ["einsum", "depthwise"])
def test_compiled(name):
    check(*PRODUCTS[name], torch.compile(PRODUCTS[name][0], backend="openxla"))

@pytest.mark.parametrize("name", ["mm", "einsum"])
def test_inference_mode(name):
    function, inputs, _ = PRODUCTS[name]
    with torch.inference_mode():
        close(function(*(x.to("xla") for x in inputs)), function(*map(rounded, inputs)))

BIASED = {
    "linear": (F.linear, [A, B.T, random(5)]),
    "baddbmm": (lambda a, b, c: torch.baddbmm(c, a, b, alpha=0.5, beta=2), [*BATCHES, random(3, 6, 5)]),
    "in place": (lambda a, b, c: c.clone().addmm_(a, b), [A, B, random(6, 5)]),
    "conv2d": (F.conv2d, [IMAGES, random(3, 4, 3, 3), random(3)]),
}

@pytest.mark.parametrize("name", BIASED)
def test_a_bias_is_not_rounded(name):
    function, (a, b, bias) = BIASED[name]
    got = with_gradients(function, [a, b, bias], lambda x: x.to("xla"))
    close(got[0], function(rounded(a), rounded(b), exact(bias)))
    close(got[3], with_gradients(function, [a, b, bias], exact)[3])

@pytest.mark.parametrize("name", BIASED)
def test_high_is_three_passes(name):
    _XLAC._xla_set_mat_mul_precision("high")
    function, (a, b, bias) = BIASED[name]
    def split(x):
        high = (x.contiguous().view(torch.int32) & -65536).view(torch.float32)
        return exact(high), rounded(x - high)
    (a1, a2), (b1, b2), zero = split(a), split(b), exact(bias) * 0
    want = function(a1, b1, exact(bias)) + function(a1, b2, zero) + function(a2, b1, zero)
    got = exact(function(a.to("xla"), b.to("xla"), bias.to("xla")).cpu())
    assert (got - want).abs().max() < (got - function(exact(a), exact(b), exact(bias))).abs().max() / 8

def test_high_keeps_infinity():
    _XLAC._xla_set_mat_mul_precision("high")
    assert (torch.full((2, 2), torch.inf).to("xla") @ torch.ones(2, 2).to("xla")).cpu().isposinf().all()

@pytest.mark.parametrize(("name", "model"), [("mm", exact), ("einsum", rounded)])
def test_what_highest_reaches(name, model):
    _XLAC._xla_set_mat_mul_precision("highest")
    check(*PRODUCTS[name][:2], model)

@pytest.mark.parametrize(("name", "models"), [("conv1d", [exact, rounded, rounded]), ("transposed", [rounded, exact, rounded])])
def test_what_highest_reaches_of_a_convolution(name, models):
    _XLAC._xla_set_mat_mul_precision("highest")
    function, inputs, _ = PRODUCTS[name]
    for n, got in enumerate(with_gradients(function, inputs, lambda x: x.to("xla"))):
        close(got, with_gradients(function, inputs, models[n])[n])

@pytest.mark.parametrize(("function", "inputs"), [
    (lambda *x: F.scaled_dot_product_attention(*x), [random(1, 2, 6, 8)] * 3),
    (F.bilinear, [A, random(6, 5), random(3, 8, 5)]),
    (lambda *x: torch.einsum("ij,jk,lk->il", *x), [A, B, B]),
    (lambda a, b: torch.func.grad(lambda a: torch.einsum("ij,jk->ik", a, b).sin().sum())(a), [A, B]),
])
def test_what_is_made_of_products(function, inputs):
    error = function(*(x.to("xla") for x in inputs)).cpu() - function(*inputs)
    assert 1e-3 < error.abs().max() < 0.3

def test_dot_general():
    close(_XLAC._xla_dot_general(A.to("xla"), B.to("xla"), (([1], [0]), ())), rounded(A) @ rounded(B))

@pytest.mark.parametrize(("function", "inputs"), [
    (torch.addbmm, [random(6, 5), *BATCHES]),
    (lambda *x: torch.addmm(*x, alpha=2), [random(6, 5), A, B]),
])
def test_a_fallback_is_the_hosts(function, inputs):
    import torch_xla.debug.metrics as met
    met.clear_counters()
    close(function(*(x.to("xla") for x in inputs)), function(*map(exact, inputs)))
    assert met.executed_fallback_ops()

def test_other_types_and_the_host():
    close(A @ B, exact(A) @ exact(B))
    close(torch.compile(torch.mm, backend="aot_eager")(A, B), exact(A) @ exact(B))
    close(exact(A).to("xla") @ exact(B).to("xla"), exact(A) @ exact(B))
    whole = torch.full((2, 2), 257, dtype=torch.int32)
    assert torch.equal((whole.to("xla") @ whole.to("xla")).cpu(), whole @ whole)

def test_wrong_shapes_are_still_torch_xlas_error():
    with pytest.raises(RuntimeError):
        torch.bmm(A.to("xla"), B.to("xla"))
"""

REPORTS = """
compiled = torch.compile(lambda a, b: (a @ b).relu(), backend="openxla")

def test_lines():
    a = A.to("xla").requires_grad_()
    loss = torch.einsum("ij,jk->ik", a, B.to("xla")).sum() + (a @ B.to("xla")).sum()
    loss.backward()
    torch.mv(a, random(8).to("xla"))
    assert not loss.item()

def test_compiles():
    first = compiled(A.to("xla"), B.to("xla"))
    assert first.cpu().any()

def test_reuses():
    with xla_budget(traces=0):
        second = compiled(A.to("xla"), B.to("xla"))
    assert not second.cpu().any()

def test_rounds_nothing():
    _XLAC._xla_set_mat_mul_precision("highest")
    assert not (A.to("xla") @ B.to("xla")).cpu().any()
"""


def test_numbers_and_reports(suite):
    suite.write(PRODUCTS, NUMBERS, REPORTS, xla=True)
    run = suite.run("--xla-isolate=shared", PREDICT)
    others = {name for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert others == {"test_lines", "test_reuses", "test_rounds_nothing"}, run.output
    lines, reuses = (
        run.text(f"test_{n}").partition("TPU precision")[2] for n in ("lines", "reuses")
    )
    assert "loss = torch.einsum" in lines
    assert "loss.backward()  (*)" in lines
    assert 'set_mat_mul_precision("highest")' in lines
    assert "torch.mv" not in lines
    assert "compiled = torch.compile(lambda" in reuses
    assert "loss" not in reuses
    assert "TPU precision" not in run.text("test_rounds_nothing")
    assert "could not predict precision for matrix products in float16 or float64 (1)" in run.output


def test_no_count_changes(suite):
    suite.write(
        PRODUCTS,
        """
        @pytest.mark.parametrize(("mode", "precision"), [("lazy", "default"), ("eager", "high"), ("compiled", "default")])
        @xla_isolated
        def test_it(mode, precision):
            torch_xla.experimental.eager_mode(mode == "eager")
            _XLAC._xla_set_mat_mul_precision(precision)
            cases = [(F.conv2d, [IMAGES, random(3, 4, 3, 3), random(3)]), (F.linear, [A, B.T, random(5)])]
            if mode == "compiled":
                cases = [(torch.compile(F.linear, backend="openxla"), cases[1][1])]
            else:
                cases.append(PRODUCTS["complex"][:2])
                if torch._C._dispatch_has_kernel_for_dispatch_key("aten::einsum", "XLA"):
                    cases.append(PRODUCTS["einsum"][:2])
            for n, (function, inputs) in enumerate(cases * 2):
                with xla_budget() as spent:
                    results = with_gradients(function, inputs, lambda x: x.to("xla"))
                    torch_xla.sync()
                    results[0].cpu()
                counts = spent.compiles, spent.graphs, spent.transfers, spent.fallbacks, spent.traces
                note(os.environ["RUN"], mode, n, *counts)
        """,
        xla=True,
    )
    for name, options in {"plain": [], "predicted": [PREDICT]}.items():
        run = suite.run(*options, RUN=name)
        assert set(run.outcomes.values()) == {"passed"}, run.output
    assert "convolutions" in run.output
    assert suite.notes("predicted") == suite.notes("plain") != []


def test_both_threads_of_a_rank_process(suite):
    suite.write(
        PRODUCTS,
        """
        @xla_spawn(2)
        def test_it(xla_device, xla_rank):
            for function, inputs, model in (PRODUCTS["mm"], PRODUCTS["einsum"]):
                got = with_gradients(function, inputs, lambda x: x.to(xla_device))
                for found, wanted in zip(got, with_gradients(function, inputs, model)):
                    close(xm.all_reduce("sum", found) / 2, wanted)
            assert xla_rank == 0, "only this"
        """,
        xla=True,
    )
    run = suite.run("--xla-simulate=v3-8", PREDICT).expect(test_it="failed")
    assert "AssertionError: only this" in run.text("test_it")
    count = 18 if version("torch_xla").startswith("2.6.") else 12  # its einsum comes back as bmm
    assert f"predicted precision in 1 torch_xla test: matrix products ({count})" in run.output
    assert "result = function(*inputs)" in run.text("test_it").partition("TPU precision")[2]


def test_variables_that_change_how_torch_xla_works(suite):
    suite.write(
        PRODUCTS,
        """
        @xla_isolated(env={"XLA_USE_BF16": "1"})
        def test_stored_as_bfloat16():
            close(A.to("xla") @ B.to("xla"), rounded(rounded(A) @ rounded(B)))

        @xla_isolated(env={"XLA_DISABLE_FUNCTIONALIZATION": "1"})
        def test_writing_to_a_tensor():
            a, b, out = A.to("xla"), B.to("xla"), torch.zeros(6, 5).to("xla")
            close(torch.mm(a, b, out=out), rounded(A) @ rounded(B))
            close(out.addmm_(a, b), 2 * rounded(A) @ rounded(B))
            check(*PRODUCTS["transposed"])
        """,
        xla=True,
    )
    suite.run(PREDICT).expect(test_stored_as_bfloat16="passed", test_writing_to_a_tensor="passed")


def test_a_missing_private_name_is_a_usage_error(suite):
    suite.write(
        """
        @xla_isolated(fresh=True)
        def test_it():
            import torch
            del torch._C._dispatch_keyset_full_after
            import torch_xla
        """
    )
    run = suite.run(PREDICT)
    assert run.code != 0
    assert "--xla-predict=precision does not work with" in run.output
