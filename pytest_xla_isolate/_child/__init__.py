"""A test's process: running setup, call and teardown, and telling the pytest process of them."""
