"""Plain data and pure functions, for every process. No pytest.

Data goes one way round: a ``Job`` is run by processes, which send ``events``; ``judge`` makes an
``Outcome`` of those; and an ``Attempt`` carries that back, with the evidence for its report.
"""
