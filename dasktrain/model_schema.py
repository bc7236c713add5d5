"""Validators for the values in a model file. Kernels check neither types nor bounds.

An estimator declares one for each attribute in ``_stored_attributes``. Its ``_check_fitted_state``
then checks that the attributes are consistent with each other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from dasktrain.runtime.history import LEVEL_COLUMNS, History
from dasktrain.runtime.probe import CLIENT

Validator = Callable[[Any], bool]
Attributes = Mapping[str, Validator]
_MAX_LEVELS = 2**16


def instance_of(*kinds: type) -> Validator:
    return lambda value: type(value) in kinds


def integer_between(low: int, high: int) -> Validator:
    return lambda value: type(value) is int and low <= value <= high


def any_of(*validators: Validator) -> Validator:
    return lambda value: any(validator(value) for validator in validators)


def array_of(dtypes: str, *ranks: int) -> Validator:
    """Accept an array with one of ``dtypes``, as in ``"f4 f8"``, and an ``ndim`` in ``ranks``."""
    allowed = list(map(np.dtype, dtypes.split()))
    return lambda v: type(v) is np.ndarray and v.dtype in allowed and v.ndim in ranks


def sequence_of(validator: Validator) -> Validator:
    return lambda value: type(value) in (list, tuple) and all(map(validator, value))


def object_array_of(validator: Validator) -> Validator:
    return lambda value: array_of("O", 1)(value) and all(map(validator, value))


def mapping_of(key: Validator, validator: Validator) -> Validator:
    return lambda v: type(v) is dict and all(map(key, v)) and all(map(validator, v.values()))


def record_of(**validators: Validator) -> Validator:
    return lambda v: (
        type(v) is dict and all(validator(v.get(name)) for name, validator in validators.items())
    )


def is_label(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_label, value))
    return instance_of(str, int, float, bool, type(None))(value)


def is_class_array(value: Any) -> bool:
    if type(value) is not np.ndarray or value.ndim != 1 or len(value) < 2:
        return False
    if value.dtype.kind == "U":  # NumPy takes any four bytes for a character, and Python does not
        return bool(value.dtype.isnative and value.view(np.uint32).max() <= 0x10FFFF)
    return object_array_of(instance_of(int))(value) or (
        value.dtype.kind in "biufS" and value.dtype.isnative
    )


def is_column_type(value: Any) -> bool:
    date_formats = sequence_of(lambda text: STRING(text) and len(text) == 3)
    validators = (STRING, STRING, date_formats, any_of(NONE, STRING))
    is_record = isinstance(value, tuple) and len(value) == len(validators)
    return is_record and all(
        validator(field) for validator, field in zip(validators, value, strict=True)
    )


def is_finite_number(value: Any) -> bool:
    return instance_of(int, float, bool)(value) and abs(value) < 2**63


STRING, NONE, FLOAT, BOOL = (
    instance_of(str),
    instance_of(type(None)),
    instance_of(float),
    instance_of(bool),
)
NATURAL, FLOAT_VECTOR, STRING_ARRAY = (
    integer_between(0, 2**63 - 1),
    array_of("f4 f8", 1),
    object_array_of(STRING),
)
#: How the command line read the model's input file.
READER_OPTIONS = mapping_of(STRING, lambda _: True)


def check_attributes(fitted: Mapping[str, Any], validators: Attributes) -> None:
    """Raise ``ValueError`` for a fitted attribute that ``save`` could not have written."""
    for name, value in fitted.items():
        if name in validators and not validators[name](value):
            raise ValueError(f"its {name} has the wrong type or shape")
    for name in fitted.keys() & {"feature_names_in_", "_columns"}:
        if len(fitted[name]) != fitted["n_features_in_"]:
            raise ValueError(f"its {name} does not have a name for each column")


def _is_gpu_row(row: Any) -> bool:
    text, number = any_of(STRING, NONE), any_of(is_finite_number, NONE)
    found = [
        STRING,
        integer_between(0, 2**31),
        STRING,
        is_finite_number,
        is_finite_number,
        number,
        instance_of(bool),
        text,
    ]
    return type(row) is list and any(
        len(row) == len(validators)
        and all(validator(cell) for validator, cell in zip(validators, row, strict=True))
        for validators in (found, [STRING, *[NONE] * 5, instance_of(bool), text])
    )


def check_history(history: History) -> None:
    """Raise ``ValueError`` unless a report can be made of it."""
    by_type = {"str": STRING, "int": is_finite_number, "float": is_finite_number, "None": NONE}
    for field in fields(history):
        kinds = str(field.type).split(" | ")
        validators = [by_type[kind] for kind in kinds if kind in by_type]
        if len(validators) == len(kinds) and not any_of(*validators)(getattr(history, field.name)):
            raise ValueError(f"its report's {field.name} has the wrong type")
    if not sequence_of(_is_gpu_row)(history.gpus):
        raise ValueError("its report's table of GPUs is malformed")
    rounds, levels = history.rounds, history.levels
    is_valid = mapping_of(STRING, array_of("f8", 1))(rounds) and array_of("f8", 2)(levels)
    is_valid = is_valid and len(set(map(len, rounds.values()))) == 1 and history.seconds > 0
    is_valid = is_valid and levels.shape[1] == len(LEVEL_COLUMNS) and "loss" in rounds
    if is_valid:
        needed = ("round", "seconds", "bytes_moved", "cores_busy", "unattributed")
        is_valid = all(
            (np.abs(v) < 2**63).all() for v in [levels, *map(rounds.__getitem__, needed)]
        )
        is_valid &= not (np.abs(rounds.get("memory_bytes", 0)) >= 2**63).any()
        is_valid &= bool(((levels[:, 1] >= CLIENT) & (levels[:, 1] < _MAX_LEVELS)).all())
    if not is_valid:
        raise ValueError("its report's tables are malformed")
