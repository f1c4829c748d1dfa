"""The parameters and buffers of a PyTorch model in a worker, which take the reference's values."""

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import FRAMEWORKS, framework_of
from bitforbit.audit.data.inputs import Case, Weight
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import Leaf, UnsupportedValue, Value, digest_of, leaf_of, map_leaves
from bitforbit.audit.data.variations import moved_weight

_TORCH = FRAMEWORKS["torch"]


@dataclass(frozen=True)
class Pairing:
    """How a candidate's weights correspond to the reference's."""

    is_model: bool  # If so, it has no weights but those that were found.
    paired: tuple[str, ...]  # by the reference's names
    guessed: bool  # whether some were paired by their order alone
    differed: bool  # whether some had other initial values


@dataclass
class _Held:
    """One weight. It is looked up each time, because a forward pass may replace a buffer."""

    module: Any
    attribute: str
    is_buffer: bool
    initial: np.ndarray
    leaf: Leaf
    loaded: object = None  # names the values that it holds, if they are not the initial ones
    kept: Any = None  # a buffer's values before a call

    @property
    def tensor(self) -> Any:
        return getattr(self.module, self.attribute)


def _referents(function: Any) -> dict[str, Any]:
    """Name the objects that a callable refers to directly."""
    if isinstance(function, sys.modules["torch"].nn.Module):
        return {"": function}
    if isinstance(function, functools.partial):
        bound = {str(i): argument for i, argument in enumerate(function.args)} | function.keywords
        return _referents(function.func) | bound
    if inspect.ismethod(function := inspect.unwrap(function)):
        return _referents(function.__self__)
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    with contextlib.suppress(ValueError):  # A closure variable may still be unbound.
        used = inspect.getclosurevars(function)
        defaults = {str(i): default for i, default in enumerate(function.__defaults__ or ())}
        return {**used.globals, **used.nonlocals, **defaults}
    return {}


def _is_writable(tensor: Any) -> bool:
    if not _TORCH.is_plain(tensor) or tensor.is_inference():
        return False
    return all(stride or length < 2 for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


class Weights:
    """The weights of a module, or of the modules that a function refers to directly."""

    def __init__(self, function: Callable[..., Any]) -> None:
        torch = sys.modules.get("torch")
        self._referents = _referents(function) if torch else {}
        roots = {key: part for key, part in self._referents.items() if isinstance(part, torch.nn.Module)}  # type: ignore[union-attr]
        self._modules = {
            name: module
            for key, root in roots.items()
            for name, module in root.named_modules(prefix=key if len(roots) > 1 else "")
        }
        self.is_model, self.training = "" in self._referents, any(root.training for root in roots.values())
        self._roots, self._modes = list(roots.values()), list[tuple[Any, bool]]()
        self._held: dict[str, _Held] = {}
        seen = set()
        for prefix, module in self._modules.items():
            for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
                skipped = (
                    attribute in getattr(module, "_non_persistent_buffers_set", ()) or id(tensor) in seen
                )
                if not skipped and tensor is not None and _is_writable(tensor):
                    seen.add(id(tensor))
                    name = f"{prefix}.{attribute}".replace("_orig_mod.", "").lstrip(".")  # from torch.compile
                    host = _TORCH.to_host(tensor)
                    is_buffer = attribute in module._buffers
                    self._held[name] = _Held(module, attribute, is_buffer, host, leaf_of(name, host))
        self._source: tuple[Weight, ...] = ()
        self._pairs: dict[str, tuple[_Held, bool]] = {}  # by the reference's name; and if it is transposed
        self._guessed = False
        self._narrow: list[tuple[Any, Any]] = []  # each tensor and its data, while the model is in float64

    def stored(self, store: Store) -> tuple[Weight, ...]:
        """Store the initial values, as the reference's."""
        weights = []
        for held in self._held.values():
            store.put(Value((held.leaf,), arrays=(held.initial,)))
            uniform = (
                held.initial.size > 1
                and held.initial.flat[0] == held.initial.flat[-1]
                and (held.initial == held.initial.flat[0]).all()
            )
            weights.append(Weight(held.leaf, held.tensor.requires_grad, held.is_buffer and not uniform))
        return tuple(weights)

    def _pair(self, source: tuple[Weight, ...]) -> None:
        """Pair by name, then by initial values, then by shape. Order decides only what is left."""
        theirs, ours = {weight.leaf.path: weight.leaf for weight in source}, dict(self._held)
        self._source, self._pairs, self._guessed = source, {}, False

        @functools.cache
        def transposed(name: str) -> str | None:
            initial = self._held[name].initial
            return digest_of(np.ascontiguousarray(initial.T)) if initial.ndim == 2 else None

        def pair_by(key: Callable[[Leaf], object], our_key: Any = None, in_order: bool = False) -> None:
            groups: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
            for name, leaf in theirs.items():
                groups[key(leaf), leaf.size, floats.is_float(leaf.dtype)][0].append(name)
            for name, leaf in ((name, held.leaf) for name, held in ours.items() if theirs):
                groups[(our_key or key)(leaf), leaf.size, floats.is_float(leaf.dtype)][1].append(name)
            for left, right in groups.values():
                if len(left) == len(right) and (in_order or len(left) == 1):
                    self._guessed |= len(left) > 1
                    for their_name, name in zip(left, right, strict=True):
                        leaf, held = theirs.pop(their_name), ours.pop(name)
                        flipped = (
                            held.leaf.shape != leaf.shape == held.leaf.shape[::-1] and len(leaf.shape) == 2
                        )
                        flipped |= held.leaf.digest != leaf.digest == transposed(name)
                        self._pairs[their_name] = held, flipped

        pair_by(lambda leaf: leaf.path)
        pair_by(lambda leaf: leaf.digest)
        pair_by(lambda leaf: leaf.digest, lambda leaf: transposed(leaf.path))
        pair_by(lambda leaf: (leaf.path.rpartition(".")[2], leaf.shape))
        pair_by(lambda leaf: leaf.digest, in_order=True)
        pair_by(lambda leaf: leaf.shape, in_order=True)
        if theirs:
            ours = self._loose({leaf.size for leaf in theirs.values()})
            loose = dict(ours)
            pair_by(lambda leaf: leaf.digest)
            pair_by(lambda leaf: leaf.digest, in_order=True)
            self._held |= {name: held for name, held in loose.items() if name not in ours}

    def _loose(self, sizes: set[int]) -> dict[str, _Held]:
        """Find tensors that are plain attributes or variables. They count as weights only if values match."""
        holders = {f"{name}.": module for name, module in self._modules.items()}
        holders[""] = SimpleNamespace(**{name: part for name, part in self._referents.items() if name})
        seen, found = {id(held.tensor) for held in self._held.values()}, {}
        for prefix, holder in holders.items():
            for attribute, tensor in vars(holder).items():
                is_tensor = framework_of(tensor) is _TORCH and id(tensor) not in seen
                if is_tensor and tensor.numel() in sizes and tensor.is_leaf and _is_writable(tensor):
                    seen.add(id(tensor))
                    name, host = prefix + attribute, _TORCH.to_host(tensor)
                    found[name] = _Held(holder, attribute, False, host, leaf_of(name, host))
        return found

    def pairing(self, source: tuple[Weight, ...]) -> Pairing:
        self._pair(source)
        digests = {weight.leaf.path: weight.leaf.digest for weight in source}
        differed = any(held.leaf.digest != digests[name] for name, (held, _) in self._pairs.items())
        return Pairing(self.is_model, tuple(self._pairs), self._guessed, differed)

    def load(self, case: Case, store: Store, own: bool) -> None:
        """Take a case's weights, or with `own` the initial ones, and undo what the last call did to them."""
        if case.inputs.weights != self._source:
            self._pair(case.inputs.weights)
        if not (self._modules or self._held):
            return
        self._evaluate(case.evaluating)
        self._widen(bool(case.wide))
        leaves = {weight.leaf.path: weight.leaf for weight in self._source}
        sources = {id(held): (leaves[name], flip) for name, (held, flip) in self._pairs.items() if not own}
        with sys.modules["torch"].no_grad():
            for held in self._held.values():
                leaf, flipped = sources.get(id(held), (held.leaf, False))
                moved, tensor = id(held) in sources and leaf.path in case.inputs.moved, held.tensor
                wanted = (
                    (leaf, moved, leaf.path in case.negated)
                    if moved or leaf.digest != held.leaf.digest
                    else None
                )
                if wanted != held.loaded or (held.is_buffer and held.kept is None):
                    unmoved = None if moved else store.get(leaf) if wanted else held.initial
                    host = moved_weight(leaf, store, case) if unmoved is None else unmoved
                    flat = np.ascontiguousarray(host.T if flipped and wanted else host).reshape(-1)
                    values = _TORCH.upload(flat, "cpu").view(held.leaf.shape)
                    if tensor.shape != values.shape:
                        tensor.data = values.to(tensor.device)
                    tensor.copy_(values)
                    held.loaded, held.kept = wanted, values.to(tensor.device) if held.is_buffer else None
                elif held.is_buffer:
                    if tensor.shape != held.kept.shape:  # as a cache that grows does
                        tensor.data = held.kept.clone()
                    tensor.copy_(held.kept)
                tensor.grad = None

    def _evaluate(self, evaluating: bool) -> None:
        if evaluating == bool(self._modes):
            return
        for module, mode in self._modes:  # Parents come first, and a model may override `train`.
            module.train(mode)
        self._modes = [(module, module.training) for module in self._modules.values() if evaluating]
        for root in self._roots if evaluating else ():
            root.eval()

    def _widen(self, wide: bool) -> None:
        if wide == bool(self._narrow):
            return
        for tensor, data in self._narrow:
            tensor.data = data
        modules = self._modules.values() if wide else ()
        found = (part for module in modules for part in (*module.parameters(False), *module.buffers(False)))
        self._narrow = [(part, part.data) for part in dict.fromkeys(found) if part.is_floating_point()]
        for tensor, data in self._narrow:
            tensor.data = data.double()
        for held in self._held.values():
            held.loaded = "unknown"

    def parameter(self, name: str) -> Any:
        """Return the tensor that is paired with one of the reference's."""
        return self._pairs[name][0].tensor

    def as_reference(self, name: str, tensor: Any) -> Any:
        """Give a weight, or its gradient, the shape that it has in the reference."""
        shape = next(weight.leaf.shape for weight in self._source if weight.leaf.path == name)
        return (tensor.T if self._pairs[name][1] else tensor).reshape(shape)

    def after_call(self, case: Case, store: Store) -> dict[str, Any]:
        """Return the weights by the reference's names. Those that it lacks are unchanged."""
        found = {}
        for leaf in (weight.leaf for weight in case.inputs.weights):
            if leaf.path.endswith("num_batches_tracked"):  # Only a batch norm without momentum reads it.
                continue
            if leaf.path in self._pairs:
                host = _TORCH.to_host(self.as_reference(leaf.path, self.parameter(leaf.path)))
            else:
                host = moved_weight(leaf, store, case) if leaf.path in case.inputs.moved else store.get(leaf)
            found[leaf.path] = host if case.wide else host.astype(leaf.dtype)
        for held in self._held.values():
            held.loaded = "unknown"
        return found

    @contextlib.contextmanager
    def others_spoilt(self) -> Iterator[None]:
        """Change the arrays that it holds beside the paired weights, which may be copies made from them."""
        paired, others = {id(held.tensor) for held, _ in self._pairs.values()}, {}

        def note(_: str, part: Any) -> None:
            framework = framework_of(part)
            if framework and framework.mutable and "float" in str(part.dtype) and id(part) not in paired:
                array = part.detach() if framework is _TORCH else part
                if len(array.reshape(-1)) > 1 and getattr(getattr(array, "flags", None), "writeable", True):
                    others[id(part)] = framework, array, framework.clone(array)

        for holder in self._referents, *map(vars, self._modules.values()):
            with contextlib.suppress(UnsupportedValue):
                map_leaves(holder, note)
        unpaired = {name: held for name, held in self._held.items() if id(held.tensor) not in paired}
        self._held = {name: held for name, held in self._held.items() if name not in unpaired}
        for framework, array, original in others.values():
            framework.copy(array, 1.5 * original + 0.25)
        try:
            yield
        finally:
            self._held |= unpaired
            for framework, array, original in others.values():
                framework.copy(array, original)
