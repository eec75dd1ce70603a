"""The process that runs a test: proof that its body was entered, and that it used the device."""
