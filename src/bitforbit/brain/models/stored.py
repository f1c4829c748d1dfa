"""A definition as runs, screens and checkpoints save it: its parameters and a digest, and never code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.brain.models.choice import definition_of
from bitforbit.brain.models.definition import CLOCK, Definition, Setting, fields_of
from bitforbit.brain.models.neuron_model import NeuronModel
from bitforbit.brain.models.values import ByCell, value_of
from bitforbit.core.errors import Error, finite_number


def encoded(definition: Definition, arrays: dict[str, Any]) -> dict[str, Any]:
    """The definition as JSON. Values by cell go to `arrays`."""

    def plain(name: str, value: Any) -> Any:
        if not isinstance(value, ByCell):
            return value
        found: dict[str, Any] = {"selections": [list(entry) for entry in value.selections]}
        if value.array is not None:
            arrays[f"parameter_{name}"] = value.array
            found |= {"array": f"parameter_{name}", "shape": list(value.array.shape)}
        return found

    parameters = {name: plain(name, value) for name, value in definition.parameters.items()}
    return {"digest": definition.digest, "gain": definition.gain, "parameters": parameters}


def decoded(name: str, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Definition:
    """A user's model comes back without its equations; see `with_equations`."""

    def value(key: str, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given if isinstance(given, Setting) else finite_number(given, key)
        selections = tuple((str(text), finite_number(number, key)) for text, number in given["selections"])
        by_cell = value_of(arrays[given["array"]].ravel(), key) if "array" in given else None
        return ByCell(by_cell.array if isinstance(by_cell, ByCell) else None, selections)

    parameters = {key: value(key, given) for key, given in sorted(fields["parameters"].items())}
    saved = Definition(
        str(name), parameters, str(fields["digest"]), None, finite_number(fields["gain"], "gain")
    )
    return replace(definition_of("lif", parameters), gain=saved.gain) if name == "lif" else saved


def with_equations(name: str, saved: Definition | None, model: Any) -> Definition | None:
    """What was saved under this name, with the equations of the class or the model that a user gave."""
    if model is None:
        return saved
    cls = model if isinstance(model, type) else type(model)
    if saved is None or name == "lif":
        if (model if isinstance(model, str) else getattr(model, "name", cls.__name__.lower())) != name:
            raise Error(f"The saved model is {name}, which is built in. Leave out the model.")
        if saved and not isinstance(model, str | type):
            _check_parameters(definition_of(model), saved)
        return saved
    if isinstance(model, Definition):
        given = model
    elif not issubclass(cls, NeuronModel):
        raise Error(f"model is {model!r:.80}. Give the class {name}, with which the result was made.")
    elif model is cls:
        fields = {*CLOCK, *(field.name for field in fields_of(cls) if field.init)} & saved.parameters.keys()
        given = definition_of(cls, {key: _as_given(saved.parameters[key]) for key in fields})
    else:
        given = definition_of(model)
    _check_parameters(given, saved)
    if given.digest != saved.digest or given.parameters.keys() != saved.parameters.keys():
        raise Error(
            f"{given.name} has other equations or fields than the saved {name}: its digest is "
            f"{given.digest[:16]}, not {saved.digest[:16]}. Give the class as it was then."
        )
    return replace(saved, _trace=given.trace)


def _check_parameters(given: Definition, saved: Definition) -> None:
    for key in sorted(saved.parameters.keys() & given.parameters.keys()):
        if not _is_same(saved.parameters[key], given.parameters[key]):
            raise Error(
                f"{given.name} has {key} = {given.parameters[key]}, and the saved {saved.name} has "
                f"{saved.parameters[key]}. Give the same; or give the class, to use the saved parameters."
            )


def _as_given(value: Any) -> Any:
    if not isinstance(value, ByCell):
        return value
    return dict(value.selections) if value.array is None else value.array


def _is_same(a: Any, b: Any) -> bool:
    if not (isinstance(a, ByCell) and isinstance(b, ByCell)):
        return bool(a == b)
    return (
        a.selections == b.selections
        if a.array is None or b.array is None
        else np.array_equal(a.array, b.array)
    )
