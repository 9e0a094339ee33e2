"""One module a stage. Each gets only its own settings, and reruns when a module that it imports changes."""
