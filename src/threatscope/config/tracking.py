"""Where runs and models are recorded."""

from threatscope.config.section import Section


class Tracking(Section):
    uri: str | None = None
    experiment: str = "threatscope"
    pixels: bool = False
