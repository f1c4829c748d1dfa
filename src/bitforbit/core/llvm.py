"""Cached compilation of LLVM IR for this processor, or the one that NUMBA_CPU_NAME and _FEATURES name."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import binding
from numba import config
from numba.core.compiler_lock import global_compiler_lock

from bitforbit.core import cache


@functools.cache
def _target() -> tuple[str, str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name, features = config.CPU_NAME, config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if name is None else ""
    return binding.get_process_triple(), binding.get_host_cpu_name() if name is None else name, features


def _machine() -> Any:
    triple, name, features = _target()
    # IR without fast-math flags is never contracted to FMA.
    return binding.Target.from_triple(triple).create_target_machine(name, features, opt=2, jit=True)


def vector_bytes() -> int:
    """The width of a vector: one register, or two 128-bit ones, which hides their latency."""
    return 64 if "+avx512f" in _target()[2].split(",") else 32


@contextlib.contextmanager
def _parsed(text: str) -> Iterator[Any]:
    """Parse and verify IR. The module is closed explicitly, since it must be freed before its context."""
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple = _target()[0]
        module.verify()
        yield module


@contextlib.contextmanager
def _scheduled(in_order: bool) -> Iterator[None]:
    """Turn off LLVM's scheduler, which undoes interleaving to save registers. The switch is global."""
    if in_order:
        binding.set_option("bitforbit", "-enable-misched=false")
    try:
        yield
    finally:
        if in_order:
            binding.set_option("bitforbit", "-enable-misched=true")


def assembly(text: str, in_order: bool = False) -> str:
    with global_compiler_lock, _scheduled(in_order), _parsed(text) as module:
        return _machine().emit_assembly(module)


class Function:
    """Machine code, which stays at `address` for as long as this object lives.

    With `in_order`, its instructions keep the order of the IR.
    """

    def __init__(self, text: str, name: str, in_order: bool = False) -> None:
        machine, key = _machine(), cache.key(text, in_order, _target(), binding.llvm_version_info)
        if (code := cache.load(key)) is None:
            with global_compiler_lock, _scheduled(in_order), _parsed(text) as module:
                cache.store(key, code := machine.emit_object(module))
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(name)
