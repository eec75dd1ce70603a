"""The pytest process: which test runs where, its deadline, and the publishing of its reports."""
