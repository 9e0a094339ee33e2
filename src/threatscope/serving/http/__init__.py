"""The HTTP server behind `threatscope serve`."""
