"""Starting, watching and ending processes. Knows nothing of pytest or of devices."""
