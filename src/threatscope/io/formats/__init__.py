"""One module for each image format. `open_picture` reads a header, and gives a `Picture` that can be decoded."""
