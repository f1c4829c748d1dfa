"""Converts per-row arguments to dense arrays of the type that kernels read, without synchronising a GPU."""

import sys
from typing import Any

import numpy as np

from bitforbit.core.arrays import CUPY, NUMPY, TORCH, Layout, Library, library_of
from bitforbit.core.devices import index_of
from bitforbit.core.errors import Error
from bitforbit.softmax import validation
from bitforbit.softmax.geometry import without

INT64 = np.dtype(np.int64)


def scalar_temperature(temperature: Any) -> float | None:
    """The temperature as a number, or None if it is an array that the kernel must read."""
    library = library_of(temperature)
    if library is None:
        validation.check_local("temperature", temperature)
        return None if isinstance(temperature, list | tuple) else validation.temperature_of(temperature)
    if temperature.ndim == 0 and library.device(temperature) == "cpu":
        library.layout(temperature)  # This raises for a tensor whose gradient would be lost.
        return validation.temperature_of(temperature.item())
    return None


def checked_token(token: int, width: int) -> int:
    if not 0 <= token < width:
        raise Error(
            f"tokens holds {token}, and rows have {width} elements. Give tokens from 0 to {width - 1}, or "
            "name a label to skip as ignore_index."
        )
    return token


def host_array(name: str, given: Any, dtype: np.dtype) -> np.ndarray:
    """A dense copy of a list or a NumPy array."""
    array = given if library_of(given) is NUMPY else _from_list(name, given, dtype)
    _check_type(name, array.dtype, dtype)
    return array.astype(dtype, "C")


class RowArguments:
    """Converts one plan's arguments. Values are checked only on the CPU; a GPU gives NaN for bad ones."""

    def __init__(
        self, library: Library, device: str, shape: tuple[int, ...], axis: int, real: np.dtype
    ) -> None:
        self.library = NUMPY if device == "cpu" else library
        self._device, self._shape, self._axis, self._real = device, shape, axis, real
        self._batch = without(shape, axis)
        self._ready: set[tuple | None] = set()  # Kinds of array that need no conversion.

    def temperatures(self, given: Any) -> Any:
        dense = self.dense("temperature", given, self._real)
        if self._device == "cpu" and not (valid := validation.is_temperature(dense)).all():
            raise validation.wrong_temperature(dense[~valid][0].item())
        return dense

    def tokens(self, given: Any, ignore_index: int) -> Any:
        width = self._shape[self._axis]
        if isinstance(given, int | np.integer) and not isinstance(given, bool):
            token = int(given)
            return self._repeated(token if token == ignore_index and width else checked_token(token, width))
        dense = self.dense("tokens", given, INT64)
        if self._device == "cpu" and (outside := dense.view(np.uint64) >= width).any():
            for token in dense[outside & (dense != ignore_index) if width else outside][:1]:
                checked_token(token.item(), width)
        return dense

    def upstream(self, given: Any) -> Any:
        return self.dense("the gradient", given, self._real)

    def _repeated(self, token: int) -> Any:
        if self.library is TORCH:
            return sys.modules["torch"].full(self._batch, token, device=self._device)
        if self.library is CUPY:
            with self._cupy_device():
                return sys.modules["cupy"].full(self._batch, token, INT64)
        return np.full(self._batch, token, INT64)

    def _cupy_device(self) -> Any:
        return sys.modules["cupy"].cuda.Device(index_of(self._device))

    def dense(self, name: str, given: Any, dtype: np.dtype) -> Any:
        library = library_of(given)
        if library is None:
            library, given = NUMPY, _from_list(name, given, dtype)
        kind = (name, library, library.facts(given)) if library is not TORCH or _is_strided(given) else None
        if library is self.library and kind in self._ready:
            return given
        layout, device = library.layout(given), library.device(given)
        if device != self._device or (device != "cpu" and library is not self.library):
            raise Error(
                f"{name} is a {library.name} array on {device}, and x is on {self._device}. Move it there, "
                "as an array of the same library: copying it here would wait for the GPU."
            )
        _check_type(name, layout.dtype, dtype)
        shape = validation.row_argument_shape(name, layout.shape, self._shape, self._axis)
        if library is self.library and shape == self._batch and layout == Layout.dense(dtype, layout.shape):
            self._ready.add(kind)
            return given
        return self._converted(library.download(given) if device == "cpu" else given, shape, dtype)

    def _converted(self, given: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        if self.library is TORCH:
            typed = given.detach().to(getattr(sys.modules["torch"], dtype.name))
            return typed.reshape(shape).expand(self._batch).contiguous()
        if self.library is CUPY:
            cupy = sys.modules["cupy"]
            with self._cupy_device():
                return cupy.broadcast_to(given.reshape(shape), self._batch).astype(dtype, "C", copy=False)
        with np.errstate(over="ignore"):
            return np.broadcast_to(given.reshape(shape), self._batch).astype(dtype, "C", copy=False)


def _check_type(name: str, given: np.dtype, wanted: np.dtype) -> None:
    is_integer = wanted == INT64
    if given.kind not in "iu" and (is_integer or (given.kind != "f" and given.name != "bfloat16")):
        raise Error(f"{name} holds {given}. Give {'whole' if is_integer else 'real'} numbers.")


def _is_strided(tensor: Any) -> bool:
    return tensor.layout == sys.modules["torch"].strided and not tensor.is_nested


def _from_list(name: str, given: Any, dtype: np.dtype) -> np.ndarray:
    validation.check_local(name, given)
    try:
        if isinstance(given, list | tuple):
            array = np.array(given)
            if dtype == INT64 and array.dtype.kind == "f":  # So NumPy reads seeds on both sides of 2**63.
                exact = np.array(given, object)
                if all(type(value) is int for value in exact.flat):
                    return (exact % 2**64).astype(np.uint64)
            return array if array.size else array.astype(dtype)
    except ValueError:
        pass
    raise Error(f"{name} is {given!r:.80}. Give an array with one value for each row.")
