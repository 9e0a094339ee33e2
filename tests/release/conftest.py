from registry_fixtures import project, registered  # noqa: F401
