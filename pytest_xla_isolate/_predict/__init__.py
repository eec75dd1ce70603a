"""An extra: has tests on the CPU fail as they would on a TPU. Only ``--xla-predict`` loads it.

Each prediction is a module that patches one framework, and keeps every private name that it needs.
"""
