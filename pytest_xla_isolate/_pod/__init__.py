"""The pytest process of each host of a slice: starting together, and agreeing on one verdict."""
