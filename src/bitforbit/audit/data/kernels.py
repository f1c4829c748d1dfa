"""Pickles what kernel writers define in a notebook or a script, and cloudpickle cannot send as it is."""

import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import inspect
import io
import linecache
import sys
import types
from typing import Any

import cloudpickle

_Reduced = tuple[Any, ...] | None  # as `__reduce__` returns, or None for an object of another kind
_OPERATOR_RULES = ("_init_fn", "_abstract_fn", "_setup_context_fn", "_backward_fn")
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_loaded: dict[str, types.ModuleType] = {}  # A library cannot be initialised twice in one process.


def _triton_kernel(kind: type, function: Any, options: dict[str, Any], lines: list[str]) -> Any:
    """Triton compiles a kernel's source, which for a notebook's cell is only in the line cache."""
    file = function.__code__.co_filename
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    return kind(function, **options)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _extension(name: str, path: str) -> types.ModuleType:
    if path not in _loaded:
        importlib.import_module("torch")  # It loads the libraries that the extension links to.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        _loaded[path] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(_loaded[path])
    return _loaded[path]


def _is_loose_extension(part: object) -> bool:
    """Whether it is a compiled module that no import would find, as `load_inline` makes."""
    if type(part) is not types.ModuleType or not str(vars(part).get("__file__")).endswith(_EXTENSIONS):
        return False
    return "." not in part.__name__ and not importlib.machinery.PathFinder.find_spec(part.__name__)


def _of_extensions(part: Any) -> _Reduced:
    if "torch" in sys.modules and _is_loose_extension(part):
        return _extension, (part.__name__, part.__file__)
    if "torch" in sys.modules and isinstance(part, types.BuiltinFunctionType):
        home = part.__module__ or "builtins"
        if "." not in home and (home not in sys.modules or _is_loose_extension(sys.modules[home])):
            for module in filter(_is_loose_extension, gc.get_objects()):
                if vars(module).get(part.__name__) is part:
                    return getattr, (module, part.__name__)
    return None


def _is_a(part: object, library: str, *names: str) -> bool:
    """Test for a library's class without importing it."""
    return any(
        one.__name__ in names and str(one.__module__).startswith(library) for one in type(part).__mro__
    )


def _of_triton(part: Any) -> _Reduced:
    if not _is_a(part, "triton.", "JITCallable", "JITFunction", "InterpretedFunction"):
        return None
    kind, function = type(part), part.fn
    if function.__module__.startswith("triton."):
        return _imported, (function.__module__, function.__name__)
    names = list(inspect.signature(kind).parameters)[1:]
    known = {"repr": vars(part).get("_repr")} | {
        key: value for key, value in vars(part).items() if key != "repr"
    }
    options = vars(part).get("kwargs") or {
        name: known[name] for name in names if name in known and name != "kwargs"
    }
    return _triton_kernel, (kind, function, options, linecache.getlines(function.__code__.co_filename))


def _is_local(function: Any) -> bool:
    """Whether a worker cannot import a function."""
    module, by_value = function.__module__, cloudpickle.list_registry_pickle_by_value()
    return module in ("__main__", *by_value) or module not in sys.modules or "<" in function.__qualname__


def _operator(namespace: str, name: str, schema: str) -> Any:
    return _imported("torch.library", "CustomOpDef")(namespace, name, schema, None)


def _register(operator: Any, state: tuple[dict[str | None, Any], dict[str, Any]]) -> None:
    for device, kernel in state[0].items():
        operator.register_kernel(device, kernel)
    vars(operator).update(state[1])


def _load_operators(operators: Any, state: tuple[list[str], list[Any]]) -> None:
    """Load the libraries. Unpickling the rest of the state has registered the operators in Python."""
    for library in state[0]:
        operators.load_library(library)


def _torchscript(saved: bytes) -> Any:
    return _imported("torch.jit", "load")(io.BytesIO(saved))


def _compiled(function: Any, options: dict[str, Any]) -> Any:
    return _imported("torch._dynamo", "optimize")(**options)(function)


def _compiled_in_place(module: Any, state: tuple[Any, dict[str, Any]]) -> None:
    module.__setstate__(state[0])
    module._compiled_call_impl = _compiled(module._call_impl, state[1])


def _compiler_options(wrapper: Any) -> dict[str, Any] | None:
    """Return what `torch.compile` was given, or None if this is not the function that it returned."""
    if not (inspect.isfunction(wrapper) and vars(wrapper).get("_torchdynamo_wrapper_id") == id(wrapper)):
        return None
    context = wrapper.__closure__[wrapper.__code__.co_freevars.index("self")].cell_contents  # type: ignore[index]
    return _options_of(context)


def _options_of(context: Any) -> dict[str, Any] | None:
    if not _is_a(context, "torch.", "OptimizeContext"):
        return None
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return {"backend": backend, "nopython": context.fullgraph, "dynamic": context._dynamic}


def _of_torch_compile(part: Any) -> _Reduced:
    """PyTorch's own pickles lose `dynamic`, and that a module was compiled in place."""
    if options := _compiler_options(part):
        return _compiled, (part._torchdynamo_orig_callable, options)
    if _is_a(part, "torch.", "OptimizedModule") and (options := _options_of(part.dynamo_ctx)):
        return _compiled, (part._orig_mod, options)
    if _is_a(part, "torch.nn", "Module") and (options := _compiler_options(part._compiled_call_impl)):
        return _bare, (type(part),), (part.__getstate__(), options), None, None, _compiled_in_place
    return None


def _of_pytorch(part: Any) -> _Reduced:
    """Operators get their functions afterwards, as state, since those may refer to the operator."""
    if _is_a(part, "torch.", "CustomOpDef"):
        if not _is_local(first := inspect.unwrap(_body(part))):
            return _imported_operator, (first.__module__, part._qualname)
        kernels = {device: _closed_over(wrapper) for device, wrapper in part._backend_fns.items()}
        rules = {name: vars(part)[name] for name in _OPERATOR_RULES}
        return _operator, (part._namespace, part._name, part._schema), (kernels, rules), None, None, _register
    if _is_a(part, "torch.", "_Ops"):  # Code names an operator through it, and so refers to none.
        defined = sys.modules["torch._library.custom_ops"].OPDEFS.values()
        users = [one for one in defined if not _body(one).__module__.startswith("torch.")]
        return (
            _imported,
            ("torch", "ops"),
            (sorted(part.loaded_libraries), users),
            None,
            None,
            _load_operators,
        )
    if _is_a(part, "torch.", "ScriptFunction", "RecursiveScriptModule", "TopLevelTracedModule"):
        return _torchscript, (part.save_to_buffer(),)
    return None


def _imported_operator(module: str, name: str) -> Any:
    importlib.import_module(module)
    return _imported("torch._library.custom_ops", "OPDEFS")[name]


def _closed_over(wrapper: Any) -> Any:
    """Return the user's function inside one of PyTorch's wrappers, or else the argument."""
    inner = inspect.unwrap(wrapper)
    is_wrapper = inspect.isfunction(inner) and inner.__module__.startswith("torch.")
    return inspect.getclosurevars(inner).nonlocals.get("fn", wrapper) if is_wrapper else wrapper


def _body(operator: Any) -> Any:
    return _closed_over(operator._init_fn)  # `triton_op` wraps it.


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _of_modules(part: Any) -> _Reduced:
    """Modules that a library makes itself, such as `torch.backends.cudnn`, go by name."""
    if not issubclass(type(part), types.ModuleType):
        return None
    if type(part) is not types.ModuleType:
        names = (name for name, module in list(sys.modules.items()) if module is part)
        return next(((importlib.import_module, (name,)) for name in names), None)
    parent, _, name = part.__name__.rpartition(".")
    is_attribute = part.__name__ not in sys.modules and getattr(sys.modules.get(parent), name, None) is part
    return (_imported, (parent, name)) if is_attribute else None


def _of_wrappers(part: Any) -> _Reduced:
    if _is_a(part, "functools", "_lru_cache_wrapper") and _is_local(part):
        return _cached, (part.__wrapped__, part.cache_parameters())
    if _is_a(part, "jax.", "custom_vjp"):  # Its `__new__` requires arguments.
        return _bare, (type(part),), vars(part)
    return None


def _bare(kind: type) -> Any:
    return object.__new__(kind)


def reduced(part: Any) -> _Reduced:
    """Return how to rebuild a kernel, an extension, an operator or a wrapper; or None for anything else."""
    kinds = _of_extensions, _of_triton, _of_torch_compile, _of_pytorch, _of_modules, _of_wrappers
    return next(filter(None, (of_kind(part) for of_kind in kinds)), None)
