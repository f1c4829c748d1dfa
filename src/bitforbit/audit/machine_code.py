"""Static counts of loads and stores: of the kernels in a file, or of those that a process has loaded."""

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
from bitforbit.audit.gpu.symbols import demangled
from bitforbit.audit.gpu.toolkit import tool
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
    """The memory instructions of each kernel in a cubin, fatbin or shared library, by demangled name.

    Of code for several GPUs the newest is counted, unless a `capability` such as 89 is given.
    """
    found = sorted(sass.kernels(_listing(binary)), key=lambda kernel: kernel[:2])
    if not found:
        raise Error("This holds no kernel's machine code, at most PTX. Compile it for a GPU: -arch=sm_90.")
    if capability is not None and capability not in (present := {each for _, each, _ in found}):
        raise Error(f"There is no code for capability {capability!r}. Choose one of {sorted(present)}.")
    return {demangled(symbol): counts for symbol, each, counts in found if capability in (None, each)}


class _Module(ctypes.Structure):
    """CUpti_ModuleResourceData. The bindings read its code as text, which ends at the first zero byte."""

    _fields_ = (("id", ctypes.c_uint32), ("size", ctypes.c_size_t), ("code", ctypes.c_void_p))


class Collector:
    """The machine code that was loaded during a block. It can be asked inside the block or after it."""

    def __init__(self) -> None:
        self.unknown: str | None = None  # why nothing, or not everything, could be counted
        self.ambiguous: list[str] = []  # names that `counts` left out because different kernels bear them
        self._cubins: set[bytes] = set()

    def _loaded(self, resource: Any) -> None:
        module = _Module.from_address(resource.resource_descriptor)
        if module.code and module.size:
            self._cubins.add(ctypes.string_at(module.code, module.size))

    def counts(self, kernel_names: Iterable[str]) -> dict[str, dict[str, int]]:
        """As `loads_and_stores`, for names out of `Trace.kernels`. Those not found are left out."""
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
                    if (same := variants.get(demangled(symbol))) is not None and counts not in same:
                        same.append(counts)
        # A trace gives only the name, so it cannot tell which of an autotuner's variants ran.
        self.ambiguous = [name for name, found in variants.items() if len(found) > 1]
        return {name: found[0] for name, found in variants.items() if len(found) == 1}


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
    """Keep every cubin that the driver loads, whoever compiled it. Code loaded earlier is not seen.

    Where that is not possible the block still runs, and `collector.unknown` says why.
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
