"""Reads a raw folder into a dataset's tables and shards."""
