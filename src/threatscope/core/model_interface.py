"""What serving must know of a model in order to run it without the model's code."""

from typing import Annotated

from pydantic import Field

from threatscope.core.settings import Section


class ModelInterface(Section):
    """The input that a model takes, and what it puts out. A bundle's manifest stores this."""

    stride: Annotated[int, Field(ge=1)] = 32  # The input's height and width are multiples of this many pixels.
    square_input: bool = False  # The input must be a square of the size that the model was trained at.
    needs_nms: bool = True  # One object gives several candidates, which non-maximum suppression reduces to one.
    has_masks: bool = False  # Candidates come with mask coefficients and prototypes.
    has_heat_maps: bool = False  # A detection can be traced to a feature map, as a heat map requires.
