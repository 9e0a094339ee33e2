"""Puts a detector to work: on files and folders (`scanning`), and behind an HTTP server (`http`)."""
