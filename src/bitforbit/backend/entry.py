"""What PyTorch loads for `backend="bitforbit"`.

A back end is shown only the graphs that Dynamo captures, and PyTorch gives it no say over the rest of a call.
So loading this module wraps `torch._dynamo.optimize`, which `torch.compile` calls next. Other back ends pass
through unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

from bitforbit.backend import versions  # noqa: F401

# isort: split
import torch
from torch._dynamo import eval_frame, external_utils, trace_rules
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from bitforbit.backend import exact, tokens
from bitforbit.backend.attention import known_blocks
from bitforbit.backend.generation import generate_with
from bitforbit.backend.partition import partitioned
from bitforbit.core.errors import Error

# Models of one library share the code that Dynamo counts by, and each needs about eight graphs.
_RECOMPILES = 256


def _without_fast_path() -> Callable[[], None]:
    """With it, PyTorch's transformer layers would be single operators."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    return functools.partial(torch.backends.mha.set_fastpath_enabled, before)


# Each makes a setting for one call, and returns what undoes it.
_SETTINGS = (
    _without_fast_path,
    torch._dynamo.config._make_closure_patcher(
        recompile_limit=_RECOMPILES, accumulated_recompile_limit=4 * _RECOMPILES, specialize_float=True
    ),
    # Sizes that happen to be equal in the first call would be taken for one.
    shape_config._make_closure_patcher(use_duck_shape=False),
)


def backend(module: torch.fx.GraphModule, example_inputs: Any, **options: Any) -> Callable[..., Any]:
    """The work waits for the first call, since Dynamo would wrap or suppress an error that is raised here."""
    prepared = functools.cache(functools.partial(partitioned, module))

    def run(*arguments: Any) -> Any:
        if options or not any(type(mode) is exact.Watch for mode in _get_current_dispatch_mode_stack()):
            raise Error('Use this back end as torch.compile(model, backend="bitforbit"), without options.')
        with _disable_current_modes():
            steps, gradients = prepared(torch.is_grad_enabled())  # Dynamo has a graph for each setting.
            token = known_blocks.set({})
            try:
                with torch.no_grad():
                    results = steps(*arguments)
            finally:
                known_blocks.reset(token)
        torch._C._set_grad_enabled(gradients)
        return results

    return run


class _Model(eval_frame.OptimizedModule):
    def __getattr__(self, name: str) -> Any:
        return (
            generate_with(self._orig_mod, self.forward) if name == "generate" else super().__getattr__(name)
        )


class _Context(eval_frame.OptimizeContext):
    def __call__(self, function: Any) -> Any:
        # After `module.compile()`, Dynamo would skip a module that is PyTorch's own.
        is_skipped = getattr(function, "__name__", "") == "_call_impl" and trace_rules.check(
            function.__self__.forward
        )
        # For a module, this comes back here with its `__call__`.
        compiled = super().__call__(external_utils.wrap_inline(function) if is_skipped else function)
        if isinstance(compiled, eval_frame.OptimizedModule):
            compiled.__class__ = _Model
        if isinstance(compiled, torch.nn.Module | type):
            return compiled

        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
                raise Error("Autocast chooses types by the device. Convert the model instead.")
            args, kwargs = tokens.prepared(function, args, kwargs)
            undo = [patch() for patch in _SETTINGS]
            try:
                with exact.Watch():
                    return compiled(*args, **kwargs)
            finally:
                for restore in undo:
                    restore()

        # Another torch.compile around this one must not trace through it, for its own back end.
        functools.update_wrapper(watched, function, updated=())
        guarded = torch.compiler.disable(watched)
        del guarded._torchdynamo_orig_callable
        return guarded


_optimize = torch._dynamo.optimize


@functools.wraps(_optimize)
def _optimize_strictly(*args: Any, **options: Any) -> Any:
    if getattr(options.get("backend"), "compiler_fn", None) is not backend or options.get("disable"):
        return _optimize(*args, **options)
    # Sizes are symbols from the first call on, so that the second length is not traced again.
    context = _optimize(*args, **options | {"dynamic": options.get("dynamic") is not False})
    if not isinstance(context, eval_frame.OptimizeContext):
        raise Error("Dynamo is turned off, so PyTorch would run the model. Unset TORCHDYNAMO_DISABLE.")
    context.__class__ = _Context
    return context


torch._dynamo.optimize = _optimize_strictly
