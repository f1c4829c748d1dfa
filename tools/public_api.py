"""Lists the public API, for the generated reference, the compatibility test and the docstring test."""

import dataclasses
import importlib
import inspect

# The pages of the reference. A module shows its `__all__`, or the names given here.
PAGES = {
    "brain": {"bitforbit.brain": None},
    "shiu": {"bitforbit.brain.shiu": None},
    "audit": {
        "bitforbit.audit": None,
        "bitforbit.audit.tracing": ["tracing"],
        "bitforbit.audit.machine_code": ["collecting", "loads_and_stores"],
    },
    "fuse": {"bitforbit.fuse": None},
    "softmax": {"bitforbit.softmax": None},
    "rig": {"bitforbit.rig": None},
    "workloads": {
        "bitforbit.studies.rig.scenes": None,
        "bitforbit.studies.fuse.programs.isoneutral": None,
        "bitforbit.studies.fuse.programs.seawater": None,
        "bitforbit.studies.fuse.programs.shallow_water": None,
    },
    "errors": {"bitforbit": None},
}
# Members that other modules of the package use, and users do not.
INTERNAL = {
    "Connectome": "derived why_not_simulable",
    "Experiment": "config setup",
    "Fused": "__init__",
    "Layout": "ghost nbytes order span",
    "Parameters": "delay_steps exact_step of refractory_steps steps time_ms",
    "Poisson": "between table",
    "Current": "between table",
    "Request": "described_parameters traced_steps voltage_variable "
    "arguments check checked definition diverged neuron on pulses span state_columns "
    "stimulus_stop threshold_mv trace_columns traced_variables with_equations with_gain with_stimulus",
    "Light": "between by_column",
    "Screen": "design",
    "Sweep": "design",
}
SPECIAL = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def module_objects(path, names):
    """The dotted name and the value of each public function, class and constant of one module."""
    module = importlib.import_module(path)
    return [(f"{path}.{name}", getattr(module, name)) for name in names or module.__all__]


def objects():
    """The same, for every module of the reference."""
    for modules in PAGES.values():
        for path, names in modules.items():
            yield from module_objects(path, names)


def is_internal(cls, member):
    return member in INTERNAL.get(cls.__name__, "").split()


def is_constructed(cls):
    """Whether users call the class. Results have `Attributes` and no `Args`."""
    return "Args:" in (cls.__doc__ or "") and not is_internal(cls, "__init__")


def members(cls):
    """A class's public members by name: the method or property, or None for a plain attribute."""
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    found = {
        name: getattr(cls, name) if inspect.isroutine(value) or isinstance(value, property) else None
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("bitforbit")
        for name, value in vars(base).items()
    }
    return {
        name: value
        for name, value in (found | dict.fromkeys([*fields, *getattr(cls, "_fields", ())])).items()
        if (not name.startswith("_") or name in SPECIAL) and not is_internal(cls, name)
    }
