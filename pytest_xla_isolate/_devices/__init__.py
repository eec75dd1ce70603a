"""The host's devices: what there is, who gets which, and the locks. No pytest, no framework."""
