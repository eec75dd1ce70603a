"""A CPU rank's process: follows the number by which torch_xla orders the collectives of a step.

torch_xla adds this token to the input of a collective, and multiplies it by the first element of
the result. It is meant to stay zero, but zero times infinity is NaN, which then spoils the later
collectives. An all_reduce leaves its input alone, and reduces the token along with it.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch


class Token:
    """The token after one collective, or at the start of a step: either zero or NaN."""

    def __init__(self, previous: "Token | None" = None) -> None:
        self._previous = previous  # stands in until the collective runs, which it may never do
        self._is_nan = False

    def is_nan(self) -> bool:
        token = self
        while token._previous is not None:
            token = token._previous
        return token._is_nan

    def settle(self, is_nan: bool) -> None:
        self._is_nan, self._previous = is_nan, None


def is_disabled() -> bool:
    value = os.environ.get("DISABLE_NUMERIC_CC_TOKEN", "")
    return value == "true" or bool(re.match(r"\s*[-+]?0*[1-9]", value))


def can_be_nan(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def with_nan_added(inputs: Sequence[Any]) -> list[Any]:
    """Add a NaN token to the inputs as torch_xla does: to the first tensor of each dtype."""
    dtypes = [tensor.dtype for tensor in inputs]
    return [
        tensor + torch.nan if can_be_nan(tensor) and dtypes.index(tensor.dtype) == index else tensor
        for index, tensor in enumerate(inputs)
    ]


def makes_nan(result: Any) -> bool:
    """Whether the token, a float32, becomes NaN when it is multiplied by the first element."""
    return not result.view(-1)[:1].real.float().isfinite().all()
