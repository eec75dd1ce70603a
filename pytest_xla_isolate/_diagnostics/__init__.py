"""The pytest process: from an attempt to the text of its failure. No pytest."""
