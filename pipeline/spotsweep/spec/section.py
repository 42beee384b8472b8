"""What every section of the sweep file has in common."""

from collections.abc import Callable
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from spotsweep.errors import suggest

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def setting(default: Any, doc: str, **limits: Any) -> Any:
    """Declare a key of the sweep file. `doc` goes into the reference and the JSON Schema."""
    return Field(default, description=doc, **limits)


def refuse(key: str, problem: str) -> NoReturn:
    """Fail validation of a section, blaming one of its keys."""
    raise PydanticCustomError("refused", "{problem}", {"key": key, "problem": problem})


# A section is immutable, and refuses unknown keys with advice on what was meant.
class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for key in given:
                if key not in cls.model_fields:
                    refuse(key, f"unknown key. {cls._advise(key)}")
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_bool_as_number(cls, given: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ValueError("should be a number")
        return value

    @classmethod
    def _advise(cls, key: str) -> str:
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"Indent it under {name}."
        meant = "lr" if key == "learning_rate" else key
        return suggest(meant, cls.model_fields)
