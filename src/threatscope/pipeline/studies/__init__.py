"""Many runs that answer one question: the papers' tables, a grid, or a search."""
