"""Numba, configured for code over raw pointers: no allocation, no exceptions and IEEE arithmetic."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, Any, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from symdescent.backends.cpu.object_file import EXTERNAL_SYMBOL_PREFIX, ObjectFile

Floats = Annotated[Any, types.CPointer(types.float64)]
Ints = Annotated[Any, types.CPointer(types.int64)]

_NUMBA_OPTIONS = {
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_SCALAR_TYPES = {int: (types.int64, "int"), float: (types.float64, "float"), type(None): (types.void, None)}
_symbol_resolver: ContextVar[Callable[[str], bool]] = ContextVar("symbol_resolver")

# Decorators for functions that only other native code calls.
compiled = numba.njit(**_NUMBA_OPTIONS)
always_inlined = numba.njit(forceinline=True, **_NUMBA_OPTIONS)


def compile_function(
    function: Callable[..., object], try_register_linker_symbol: Callable[[str], bool]
) -> ObjectFile:
    """Compile to a C function. An annotation is int, float, None or `Annotated[Any, a pointer type]`."""
    hints = get_type_hints(function, include_extras=True)
    annotations = [hints.pop("return"), *hints.values()]
    signature = [_SCALAR_TYPES.get(hint) or (hint.__metadata__[0], "pointer") for hint in annotations]
    result_type, *argument_types = (numba_type for numba_type, _ in signature)
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, {"nopython": True, **_NUMBA_OPTIONS})
    flags.no_compile = True  # the library stays open for the entry point
    with global_compiler_lock, _symbol_resolver.set(try_register_linker_symbol):
        contexts = cpu_target.typing_context, cpu_target.target_context
        compilation = compiler.compile_extra(*contexts, function, argument_types, result_type, flags, {})
        symbol = _add_c_abi_wrapper(compilation)
        compilation.library.get_pointer_to_function(symbol)
    module = compilation.library._final_module
    declared = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    return ObjectFile(
        symbol=symbol,
        signature=[type_name for _, type_name in signature],
        external_symbols=[name for name in declared if not name.startswith("llvm.")],
        code=compilation.library._get_compiled_object(),
    )


def resolve_external_symbol(name: str) -> str:
    """Resolve `name` now, and return its linker symbol: Numba links a function once it is lowered."""
    symbol = EXTERNAL_SYMBOL_PREFIX + name
    _symbol_resolver.get()(symbol)
    return symbol


def _add_c_abi_wrapper(compilation: compiler.CompileResult) -> str:
    """Like the wrapper of `numba.cfunc`, without its exception reporting, which needs Numba at link time."""
    context, descriptor = compilation.target_context, compilation.fndesc
    module = context.create_module("entry")
    signature = descriptor.restype, descriptor.argtypes
    body = ir.Function(module, context.call_conv.get_function_type(*signature), descriptor.llvm_func_name)
    prototype = ir.FunctionType(
        context.get_value_type(descriptor.restype), [*map(context.get_value_type, descriptor.argtypes)]
    )
    entry = ir.Function(module, prototype, descriptor.llvm_cfunc_wrapper_name)
    builder = ir.IRBuilder(entry.append_basic_block())
    _, result = context.call_conv.call_function(builder, body, *signature, entry.args, attrs=("noinline",))
    builder.ret(result)
    compilation.library.add_ir_module(module)
    return entry.name
