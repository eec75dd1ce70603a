"""Tests whose ranks span the hosts of a TPU pod. The controller knows these only as ``Peers``."""
