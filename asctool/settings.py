"""Conversion between frozen dataclasses and parsed JSON or TOML, with validation of keys and types."""

import dataclasses
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

PoolMethod = Literal["folded", "mean", "product", "vote"]
"""A method of pooling a clip's windows into one row. Recipes, models, tables and the CLI share these names."""
POOL_METHODS: tuple[PoolMethod, ...] = get_args(PoolMethod)


def parse_settings[Settings](settings_class: type[Settings], values: object) -> Settings:
    """Build an instance of the dataclass `settings_class` from the dictionary `values`.

    Raises ValueError for an unknown key or an invalid value. The message names the key, and the caller adds the file.
    """
    if not isinstance(values, dict):
        raise ValueError(f"expected a mapping of settings, not {values!r}")
    field_types = get_type_hints(settings_class)
    field_names = {_get_stored_key(field): field.name for field in dataclasses.fields(cast(Any, settings_class))}
    if unknown_keys := [key for key in values if key not in field_names]:
        raise ValueError(f"unknown setting {unknown_keys[0]!r}; the valid settings are {', '.join(field_names)}")
    return settings_class(
        **{field_names[key]: _convert_value(key, value, field_types[field_names[key]]) for key, value in values.items()}
    )


def require_valid_setting(condition: bool, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true. Settings classes call this in `__post_init__`."""
    if not condition:
        raise ValueError(message)


def _convert_value(key: str, value: Any, expected_type: Any) -> Any:
    """Validate `value`, the value of the setting `key`, and convert it to `expected_type`."""
    origin = get_origin(expected_type)
    type_arguments = get_args(expected_type)
    if origin is Union:
        return None if value is None else _convert_value(key, value, type_arguments[0])
    if origin is Literal:
        require_valid_setting(
            value in type_arguments, f"{key} is {value!r}, but must be one of {', '.join(map(repr, type_arguments))}"
        )
        return value
    if origin is tuple:
        require_valid_setting(isinstance(value, list | tuple), f"{key} must be a list, not {value!r}")
        return tuple(_convert_value(key, item, type_arguments[0]) for item in value)
    if isinstance(expected_type, type) and dataclasses.is_dataclass(expected_type):
        return parse_settings(expected_type, value)
    if (
        expected_type in (int, float)
        and type(value) in (int, float)
        and abs(value) < 1e15
        and expected_type(value) == value
    ):
        return expected_type(value)
    require_valid_setting(
        type(value) is expected_type and expected_type is not float,
        f"{key} must be of type {expected_type.__name__}, not {value!r}",
    )
    return value


def define_optional_field(default: Any, key: str | None = None) -> Any:
    """Declare a setting that was added after format 1. `default` must reproduce the behaviour without the setting.

    `serialize_settings` omits the default value, so that the receipts of older outputs still match. `key` is the name
    in stored files, if it differs from the attribute's.
    """
    return dataclasses.field(default=default, metadata={"key": key, "omit_default": True})


def _get_stored_key(field: dataclasses.Field[Any]) -> str:
    return field.metadata.get("key") or field.name


def serialize_settings(settings: Any) -> Any:
    """Convert a settings dataclass into JSON-compatible values. This is the inverse of `parse_settings`."""
    if isinstance(settings, tuple):
        return [serialize_settings(item) for item in settings]
    if not dataclasses.is_dataclass(settings):
        return settings
    return {
        _get_stored_key(field): serialize_settings(getattr(settings, field.name))
        for field in dataclasses.fields(settings)
        if not (field.metadata.get("omit_default") and getattr(settings, field.name) == field.default)
    }
