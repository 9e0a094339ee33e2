"""Each module measures one thing beside its peer, in one run, and holds its own target."""
