"""The Python API, on which the command line and the flows are built. `threatscope` itself exports its names.

The modules here import the heavy libraries only inside the calls that need them, so that commands start quickly.
"""
