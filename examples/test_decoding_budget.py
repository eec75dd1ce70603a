"""A decoding loop that feeds a growing prefix compiles for every token. Buckets cure that."""

import pytest
import torch
import torch_xla

from pytest_xla_isolate import xla_budget, xla_isolated

VOCABULARY, WIDTH, BUCKET = 32, 16, 8


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        mask = torch.ones(len(tokens), len(tokens), device=tokens.device).triu(1).bool()
        return self.head(self.layer(self.embed(tokens), mask))


@torch.no_grad()
def decode(model, tokens, count, padded_length):
    for _ in range(count):
        padding = [0] * (padded_length(len(tokens)) - len(tokens))
        choices = model(torch.tensor(tokens + padding).to(torch_xla.device())).argmax(-1)
        torch_xla.sync()
        tokens = [*tokens, choices.tolist()[len(tokens) - 1]]
    return tokens


def exact(length):
    return length


def bucketed(length):
    return -(-length // BUCKET) * BUCKET


# To read the report: pytest examples/test_decoding_budget.py --runxfail
RECOMPILES = pytest.mark.xfail(raises=AssertionError, strict=True, reason="it pads to no bucket")


@xla_isolated
@pytest.mark.parametrize("padded_length", [pytest.param(exact, marks=RECOMPILES), bucketed])
def test_decoding_compiles_nothing_after_its_first_token(xla_device, padded_length):
    model = Decoder().to(xla_device)
    tokens = decode(model, [1, 2, 3], 1, padded_length)
    with xla_budget(compiles=0, graphs=3, transfers=3, fallbacks=0):
        tokens = decode(model, tokens, 3, padded_length)
    assert len(tokens) == 7
