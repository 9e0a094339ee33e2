"""Each module measures one thing beside its peer, in one run, and holds its own target."""

import threatscope  # noqa: F401  It turns the libraries' telemetry off, which must come before they are imported.
