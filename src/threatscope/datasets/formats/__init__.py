"""One module a label format. Each has `recognises(tree)` and `read(tree)`, and opens none of the dataset's images."""
