"""An extra: keeps JAX's compiled programs in a directory. Only ``--xla-cache`` loads it."""
