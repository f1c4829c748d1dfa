"""Static counts of the loads and stores in CUDA kernels, from a file or from a running process."""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bitforbit.audit.gpu import cupti_subscription, sass, toolkit
from bitforbit.audit.gpu.toolkit import demangled, tool
from bitforbit.core.errors import Error

__all__ = ["Collector", "collecting", "loads_and_stores", "tool"]

_CODE_SECTION = re.compile(rb"\.text\.([\w$.]+)\0")  # A cubin has one for each kernel.


def _listing(binary: bytes | Path, symbols: Iterable[str] = ()) -> str:
    command = [str(toolkit.required("cuobjdump")), "-sass"]
    if chosen := ",".join(symbols):
        command += ["-fun", chosen]
    # cuobjdump leaves the work to nvdisasm, which need not be installed beside it.
    environment = os.environ | {"NVDISASM_PATH": str(toolkit.required("nvdisasm").parent)}
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(binary, bytes | bytearray | memoryview):
            path = Path(folder, "code")
            path.write_bytes(binary)
        elif not (path := Path(binary).absolute()).is_file():
            raise Error(f"There is no file {path}. Give a cubin, a fatbin or a shared library.")
        done = subprocess.run(
            [*command, path], capture_output=True, text=True, errors="replace", env=environment, check=False
        )
    if done.returncode:
        raise Error(
            f"cuobjdump cannot read this code ({' '.join(done.stderr.split())}). Give a cubin, a fatbin or "
            "a shared library with CUDA kernels, from a compiler no newer than cuobjdump."
        )
    return done.stdout


def loads_and_stores(binary: bytes | Path, capability: int | None = None) -> dict[str, dict[str, int]]:
    """Count the memory instructions in the machine code of each kernel.

    An instruction counts once, even in a loop or in a branch that is never taken. This needs the `inspect`
    extra, and no GPU.

    There are always global, shared and local loads and stores, and global and shared atomics. Local accesses
    are spills and indexed private arrays, and an asynchronous copy from global to shared memory is a load and
    a store. Counts by width per thread, bulk copies, texture accesses and generic ones, whose space is known
    only at run time, appear if they are not zero.

    Args:
        binary: The path or the bytes of a cubin, a fatbin or a shared library.
        capability: The compute capability to count, such as 89. By default the newest in the file.

    Returns:
        For each demangled kernel name, counts keyed like "global loads" and "global loads, 128-bit".

    Raises:
        Error: If cuobjdump or nvdisasm is missing, or the file has no machine code for that capability.

    Examples:
        >>> from cuda.core import Program, ProgramOptions
        >>> from bitforbit.audit.machine_code import loads_and_stores
        >>> source = 'extern "C" __global__ void copy(float* a, float* b) { *a = *b; }'
        >>> cubin = Program(source, "c++", ProgramOptions(arch="sm_90")).compile("cubin").code
        >>> loads_and_stores(bytes(cubin))["copy"]["global loads"]
        1
    """
    kernels = sorted(sass.kernels(_listing(binary)), key=lambda kernel: kernel[:2])
    if not kernels:
        raise Error("This holds no kernel's machine code, at most PTX. Compile it for a GPU: -arch=sm_90.")
    if capability is not None and capability not in (present := {target for _, target, _ in kernels}):
        raise Error(f"There is no code for capability {capability!r}. Choose one of {sorted(present)}.")
    return {demangled(symbol): counts for symbol, target, counts in kernels if capability in (None, target)}


class _Module(ctypes.Structure):
    """CUpti_ModuleResourceData. The bindings read its code as text, which ends at the first zero byte."""

    _fields_ = (("id", ctypes.c_uint32), ("size", ctypes.c_size_t), ("code", ctypes.c_void_p))


class Collector:
    """The machine code that the driver loaded inside a `collecting` block.

    Attributes:
        unknown: Why some or all of the code could not be counted, or None.
        ambiguous: Names that `counts` left out because kernels with different counts share them.
    """

    def __init__(self) -> None:
        self.unknown: str | None = None
        self.ambiguous: list[str] = []
        self._cubins: set[bytes] = set()

    def _loaded(self, resource: Any) -> None:
        module = _Module.from_address(resource.resource_descriptor)
        if module.code and module.size:
            self._cubins.add(ctypes.string_at(module.code, module.size))

    def counts(self, kernel_names: Iterable[str]) -> dict[str, dict[str, int]]:
        """Count the loads and stores of some kernels, inside the block or after it.

        Args:
            kernel_names: Demangled names, such as the keys of `Trace.kernels`.

        Returns:
            Counts by name, as from `loads_and_stores`. Kernels whose code was not seen are left out.
        """
        variants: dict[str, list[dict[str, int]]] = {name: [] for name in kernel_names}

        def read(cubin: bytes) -> list[tuple[str, int, dict[str, int]]]:
            symbols = {symbol.decode() for symbol in _CODE_SECTION.findall(cubin)}
            wanted = [symbol for symbol in symbols if demangled(symbol) in variants]
            try:
                return list(sass.kernels(_listing(cubin, wanted))) if wanted else []
            except Error as error:
                self.unknown = str(error)
                return []

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for kernels in pool.map(read, tuple(self._cubins)):
                for symbol, _, counts in kernels:
                    if (known := variants.get(demangled(symbol))) is not None and counts not in known:
                        known.append(counts)
        # A trace gives only the name, so it cannot tell which of an autotuner's variants ran.
        self.ambiguous = [name for name, versions in variants.items() if len(versions) > 1]
        return {name: versions[0] for name, versions in variants.items() if len(versions) == 1}


@contextlib.contextmanager
def _listening(collector: Collector) -> Iterator[None]:
    cupti = cupti_subscription.library()
    with cupti_subscription.subscribed() as subscriber:
        try:
            loaded = cupti.CallbackDomain.RESOURCE, cupti.CallbackIdResource.MODULE_LOADED
            cupti.enable_callback(1, subscriber, *loaded)
        except cupti.cuptiError as error:
            raise Error(f"CUPTI does not report loaded code ({error}). Use a new process.") from None
        cupti_subscription.listeners.append(collector._loaded)
        try:
            yield
        finally:
            cupti_subscription.listeners.remove(collector._loaded)


@contextlib.contextmanager
def collecting() -> Iterator[Collector]:
    """Keep every cubin that the driver loads inside the block, whichever library compiled it.

    Code that was loaded earlier is not seen. This needs the `trace` and `inspect` extras. Without them the
    block still runs, and `Collector.unknown` says what is missing.

    Yields:
        The collector.

    Examples:
        >>> from bitforbit.audit.machine_code import collecting
        >>> with collecting() as collector:
        ...     pass  # GPU work goes here.
        >>> collector.counts([])
        {}
    """
    collector = Collector()
    with contextlib.ExitStack() as stack:
        try:
            cupti_subscription.library()
            toolkit.required("cuobjdump")
            toolkit.required("nvdisasm")
            stack.enter_context(_listening(collector))
        except Error as error:
            collector.unknown = str(error)
        yield collector
