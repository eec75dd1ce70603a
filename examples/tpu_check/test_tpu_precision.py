"""Compares a device's products with the model behind --xla-predict=precision, computed by numpy.

    pytest examples/tpu_check/test_tpu_precision.py --xla-require=TPU

Each framework that is installed is checked. On the CPU, add --xla-predict=precision.
"""

import importlib.util

import numpy as np
import pytest

from pytest_xla_isolate import host, xla_isolated

SHAPES = {
    "matrices": [(256, 128), (128, 256)],
    "a vector": [(256, 128), (128,)],
    "a convolution": [(4, 16, 12, 12), (32, 16, 3, 3)],
}
PRECISIONS = ["default", "high", "highest"]
# Of the result's size. Sums in float32 stay below it, and the next precision is far above it.
ALLOWED = 1e-6


@pytest.fixture(autouse=True)
def _on_a_tpu_or_predicted(pytestconfig):
    predicted = str(pytestconfig.getoption("xla_predict") or pytestconfig.getini("xla_predict"))
    if host().kind != "TPU" and "precision" not in predicted and "all" not in predicted:
        pytest.skip("needs a TPU, or --xla-predict=precision")


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def cut_to_bfloat16(x, carry=0):
    return ((x.view(np.uint32) + np.uint32(carry)) & np.uint32(0xFFFF0000)).view(np.float32)


def round_to_bfloat16(x):
    return cut_to_bfloat16(x, 0x7FFF + (x.view(np.uint32) >> 16 & 1))  # a tie goes to the even one


def exact(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    if a.ndim < 4:
        return a @ b
    windows = np.lib.stride_tricks.sliding_window_view(a, b.shape[2:], axis=(2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, b)


def modelled(a, b, precision):
    if precision == "highest":
        return exact(a, b)
    if precision == "default":
        return exact(round_to_bfloat16(a), round_to_bfloat16(b))
    high_a, high_b = cut_to_bfloat16(a), cut_to_bfloat16(b)
    low_a, low_b = round_to_bfloat16(a - high_a), round_to_bfloat16(b - high_b)
    return exact(high_a, high_b) + exact(high_a, low_b) + exact(low_a, high_b)


def compare(multiply, precision, products=SHAPES):
    """A failure gives the distance to each precision's model, to show which the device is like."""
    random, wrong = np.random.default_rng(0), []
    for product in products:
        a, b = (random.standard_normal(shape, np.float32) for shape in SHAPES[product])
        found = np.asarray(multiply(a, b))
        distances = {
            name: float(np.linalg.norm(found - modelled(a, b, name)) / np.linalg.norm(found))
            for name in PRECISIONS
        }
        expected = "highest" if product == "a vector" else precision
        if not distances[expected] < ALLOWED:
            wrong.append(f"{product}: modelled as {expected}, but the distances are {distances}")
    assert not wrong, "\n".join(wrong)


def on_torch_xla(precision, function):
    import torch
    import torch_xla

    torch_xla._XLAC._xla_set_mat_mul_precision(precision)  # older releases have no public name
    return lambda *inputs: function(*(torch.from_numpy(x).to("xla") for x in inputs)).cpu()


@needs("torch_xla")
@pytest.mark.parametrize("precision", PRECISIONS)
@xla_isolated(timeout=120)
def test_torch_xlas_products(precision):
    """Do not rely on --xla-predict=precision for the products that it names."""
    import torch

    def multiply(a, b):
        return torch.conv2d(a, b) if a.ndim == 4 else a @ b

    compare(on_torch_xla(precision, multiply), precision)


@needs("torch_xla")
@xla_isolated(timeout=120)
def test_torch_xlas_einsum_ignores_the_setting():
    """Do not rely on --xla-predict=precision for einsum at a higher precision."""
    import torch

    multiply = on_torch_xla("highest", lambda a, b: torch.einsum("ij,jk->ik", a, b))
    compare(multiply, "default", ["matrices"])


@needs("jax")
@pytest.mark.parametrize("precision", PRECISIONS)
@xla_isolated(timeout=120)
def test_jaxs_products(precision):
    """Do not rely on --xla-predict=precision for the products that it names."""
    import jax

    def multiply(a, b):
        return jax.lax.conv(a, b, (1, 1), "VALID") if a.ndim == 4 else jax.numpy.matmul(a, b)

    with jax.default_matmul_precision(precision):
        compare(multiply, precision)
