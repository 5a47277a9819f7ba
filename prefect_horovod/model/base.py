"""The two kinds of model: what users write, and what we store."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Settings(BaseModel):
    """Written by a user, so a misspelt field is an error. Errors omit the input, which may be a secret."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


class Record(BaseModel):
    """Written by us. Unknown fields are passed over, so that a release can add some."""

    model_config = ConfigDict(extra="ignore", defer_build=True)


def first_problem(error: ValidationError) -> str:
    """One line for a person, out of pydantic's several."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    field = ".".join(str(part) for part in problem["loc"])
    return f"{field}: {message}" if field else message
