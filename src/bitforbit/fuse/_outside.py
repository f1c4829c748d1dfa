"""Calls to other libraries' routines from within a fused function."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core import arrays
from bitforbit.core.errors import Error


class _Outside:
    """A class of ours has no hooks, so a run computes what is pending and then calls it with real arrays."""

    def __init__(self, function: Callable[..., Any], on_host: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__module__, self._function, self._on_host = __name__, function, on_host

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        moved: list[
            tuple[Any, np.ndarray, np.ndarray]
        ] = []  # An array, its copy on the host, and that as it was.

        def downloaded(value: Any) -> Any:
            library = arrays.library_of(value)
            if library is None or library is arrays.NUMPY:
                return value
            host = library.download(value)
            moved.append((value, host, host if library.device(value) == "cpu" else host.copy()))
            return host

        if self._on_host:
            args, kwargs = _mapped(downloaded, args), _mapped(downloaded, kwargs)
        result = self._function(*args, **kwargs)
        for array, host, before in moved:
            if host is not before and host.tobytes() != before.tobytes():
                array[...] = _like(array, host)

        def uploaded(value: Any) -> Any:
            if type(value) is not np.ndarray or value.dtype.kind in "OUSMm":
                return value
            given = [array for array, host, _ in moved if host is value]
            return given[0] if given else _like(moved[0][0], value)

        return _mapped(uploaded, result) if moved else result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _like(array: Any, host: np.ndarray) -> Any:
    library = arrays.library_of(array) or arrays.NUMPY
    return library.upload(np.ascontiguousarray(host), library.device(array)).reshape(host.shape)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) is list or isinstance(value, tuple):
        items = [_mapped(function, item) for item in value]
        return items if type(value) is list else tuple.__new__(value.__class__, items)  # type: ignore[type-var]
    return function(value)


def outside(function: Callable[..., Any], /, *, on_host: bool = True) -> Callable[..., Any]:
    """Let a fused function call a routine that cannot be fused, such as one of LAPACK's.

    The kernels before the call finish, the routine runs as it is, and new kernels go on from its results. Its
    bits are its own, so from there on results may differ between machines. It also works as a decorator.

    Args:
        function: The routine.
        on_host: Whether it gets NumPy arrays wherever the function runs. What it returns or changes in place
            then goes back to the GPU. If not, it gets CuPy's arrays or PyTorch's tensors as they are.

    Returns:
        A function to call in the routine's place, within a fused function or anywhere else.

    Raises:
        Error: `function` is not callable.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import fuse
        >>> eigenvalues = fuse.outside(np.linalg.eigvalsh)
        >>> fuse.jit(lambda a: eigenvalues(a + a.T) / 2)(np.diag([3.0, 1.0])).tolist()
        [1.0, 3.0]
    """
    if not callable(function):
        raise Error(
            f"{function!r:.80} is not a function. Give outside the function itself, without calling it."
        )
    return _Outside(function, on_host)
