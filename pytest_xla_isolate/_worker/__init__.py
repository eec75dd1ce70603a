"""A test's process: runs setup, call and teardown, and reports each step as an event."""
