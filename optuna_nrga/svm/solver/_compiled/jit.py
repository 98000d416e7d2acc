"""Compilation decorators. All private numba API is used here, in `simd` and in `code_cache`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast, get_type_hints

import numba
from numba import types
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from optuna_nrga.svm.solver._compiled.code_cache import CodeCache

_JIT_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}


def compile_entry_point[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls, for its annotated types only.

    Compilation happens at import, so one signature serves all data and no timeout includes it.
    The compiled function releases the GIL.
    """
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    dispatcher: Any = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    dispatcher._cache = CodeCache(function.__name__)
    dispatcher.compile(_get_numba_types(function))
    dispatcher.disable_compile()
    return cast("F", dispatcher)


def compile_helper[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that only compiled code calls. It is linked into its callers.

    By default numba optimizes a helper and generates machine code for it, and repeats both for
    each transitive caller. Doing so only for the entry point halves the compilation time.
    """

    @functools.cache
    def compile_to_llvm(argument_types: tuple[Any, ...]) -> Any:
        typing_context = cpu_target.typing_context
        target_context = cpu_target.target_context
        library = target_context.codegen().create_library(function.__name__)
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        flags = cpu_target.options.parse_as_flags(Flags(), {"nopython": True, **_JIT_OPTIONS})
        flags.no_compile = True
        flags.no_cpython_wrapper = True
        return compile_extra(
            typing_context, target_context, function, argument_types, None, flags, {}, library
        )

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compile_result = compile_to_llvm(signature.args)
        context.add_linking_libs([compile_result.library])
        return context.call_internal(builder, compile_result.fndesc, signature, arguments)

    def infer_return_type(*argument_types: Any) -> Any:
        return compile_to_llvm(tuple(argument_types)).signature.return_type

    return cast("F", define_intrinsic(function, infer_return_type, emit_call))


def define_intrinsic(
    prototype: Any, infer_return_type: Callable[..., Any], emit_call: Callable[..., Any]
) -> Any:
    """Return a numba intrinsic with the parameters of the function `prototype`.

    Args:
        infer_return_type: Maps the numba types of the arguments to the return type.
        emit_call: Emits the LLVM IR of one call.
    """

    def resolve_call(context: Any, *argument_types: Any) -> Any:
        argument_types = tuple(map(types.unliteral, argument_types))
        return_type = infer_return_type(*argument_types)
        return return_type(*argument_types), emit_call

    names = "context", *inspect.signature(prototype).parameters
    resolve_call.__dict__["__signature__"] = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    return intrinsic(resolve_call)


def _get_numba_types(annotated: Any) -> tuple[Any, ...]:
    """Return the numba types of a function's parameters, or of a named tuple's fields."""
    annotations = get_type_hints(annotated, include_extras=True)
    return tuple(
        _convert_annotation(annotation)
        for name, annotation in annotations.items()
        if name != "return"
    )


def _convert_annotation(annotation: Any) -> Any:
    """Return the numba type of a scalar type, a named tuple, or an array alias of `records`."""
    if annotation in (bool, int, float):
        return numba.typeof(annotation())
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types(_get_numba_types(annotation), annotation)
    dtype_name, n_dimensions = annotation.__metadata__
    return types.Array(getattr(types, dtype_name), n_dimensions, "C")
