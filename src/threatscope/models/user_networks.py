"""Loads the class of a user's own network, and checks that it follows the model protocol."""

import inspect

from threatscope.config.parts import Part
from threatscope.core.errors import format_list
from threatscope.models.protocol import Model
from threatscope.user_code.loading import check_call, definition_error, load_part


def user_model_class(part: Part) -> type[Model]:
    """Return the subclass of `Model` that a part names, or the one that builds an Ultralytics model YAML."""
    if part.is_layout:
        from threatscope.models.ultralytics.user_layout import UserLayoutModel

        return UserLayoutModel
    loaded = load_part(part)
    if not (inspect.isclass(loaded) and issubclass(loaded, Model)):
        raise definition_error(part, "a network must be a subclass of threatscope.Model, and this is not one.")
    if inspect.isabstract(loaded):
        raise definition_error(part, f"the class still needs {format_list(sorted(loaded.__abstractmethods__))}.")
    check_call(part, loaded, ("network", "class_count"))
    return loaded
