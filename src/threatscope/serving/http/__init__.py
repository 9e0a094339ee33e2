"""The HTTP server behind `threatscope serve`.

`server` listens and `app` has the routes. `uploads` receives an image, and `service` queues it and decides on it.
"""
