"""Any process: markers and options, from what the user typed to validated values."""
