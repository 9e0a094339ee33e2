"""`threatscope upgrade`: brings the files that a project copied, and what it stored, up to this version."""
