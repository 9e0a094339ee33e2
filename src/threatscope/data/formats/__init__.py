"""One module a label format. Each has `recognises(tree)` and `read(tree)`, and opens no image."""
