"""Scanning in bulk: where images and video come from, and what is written about them."""
