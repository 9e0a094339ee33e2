"""What all settings share: strict types, no unknown keys, and errors that name the key."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic_core import ErrorDetails

from threatscope.core.errors import ThreatscopeError

NAME_RULE = "letters, digits, '_' and '-', starting with a letter or digit"
# Names become folders, DVC stages, parts of shell commands and MLflow models.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=100)]
Share = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**30)]


class Section(BaseModel):
    """The base of every group of settings and every stored description. It is strict and cannot be changed."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validate `values`, which came from `source`, and name every bad key in the error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            lines = [f"{source}: {_explain(problem)}" for problem in error.errors()]
            raise ThreatscopeError("\n".join(lines)) from None


def _explain(problem: ErrorDetails) -> str:
    """Return one of pydantic's complaints as a sentence that names the key and says what to do."""
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    match problem["type"]:
        case "extra_forbidden":
            return (
                f"{key} is not a setting. Correct its spelling or remove it; or, if it is a newer version's, upgrade."
            )
        case "missing":
            return f"{key} is missing. Add it."
        case "value_error":
            return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
        case "string_pattern_mismatch":
            return f"{key}: {problem['input']!r} cannot be a name. Use {NAME_RULE}."
        case "model_type" | "dict_type":
            return f"{key or 'the top level'} is {problem['input']!r}, but should be a map of settings."
    return f"{key} is {problem['input']!r}, but {problem['msg'].removeprefix('Input ')}."
