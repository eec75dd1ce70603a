"""Any process: the device that the user's variables choose.

Each framework reads only its own variables, and takes a TPU unless they say otherwise. A run has
one host, so one variable has to decide for both: the first of ``VARIABLES`` that is set.
"""

import importlib.util
import sys
from collections.abc import Mapping

VARIABLES = ("PJRT_DEVICE", "JAX_PLATFORMS", "JAX_PLATFORM_NAME")
Variables = Mapping[str, str | None]


def platforms(variables: Variables, name: str) -> list[str]:
    """Those that one variable lists, such as ["TPU", "CPU"]. torch_xla also takes "TPU_C_API"."""
    listed = (variables.get(name) or "").upper().split(",")
    return [word.strip().partition("_")[0] for word in listed if word.strip()]


def names_a_tpu(variables: Variables) -> bool:
    return any("TPU" in platforms(variables, name) for name in VARIABLES)


def has_torch_xla() -> bool:
    return "torch_xla" in sys.modules or bool(importlib.util.find_spec("torch_xla"))


def kind(variables: Variables) -> str | None:
    """The kind of host, "TPU" or "CPU". None leaves it to the machine."""
    torch, *others = (platforms(variables, name) for name in VARIABLES)
    listed = torch or next(filter(None, others), [])
    if "TPU" in listed:  # JAX opens every platform of its list, not only the first
        return "TPU"
    # Beside torch_xla, JAX is often kept on the CPU just to leave it the TPU.
    return "CPU" if torch or ({*listed} == {"CPU"} and not has_torch_xla()) else None
