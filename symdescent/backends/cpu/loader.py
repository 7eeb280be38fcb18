"""Machine code for generated source and for native functions, compiled at most once.

Numba compiles a function over raw pointers to an object file. The cache keeps that file, and a later
process links it with llvmlite alone, which saves importing and starting Numba.
"""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
lazy import numba

from symdescent.backends.cpu import cache, imports
from symdescent.backends.cpu.object_file import EXTERNAL_SYMBOL_PREFIX, ObjectFile
from symdescent.errors import Error
lazy from symdescent.backends.cpu.native import kernel_namespace
lazy from symdescent.backends.cpu.native.numba_compiler import compile_function

type _FunctionGetter = Callable[[], Callable[..., object]]

# The settings, after `NUMBA_`, that change machine code. Others, such as NUM_THREADS, are not in the key.
_CODE_GENERATION_SETTINGS = (
    "BOUNDSCHECK", "CPU_FEATURES", "CPU_NAME", "DEBUGINFO", "DISABLE_INTEL_SVML", "ENABLE_AVX",
    "ENABLE_PROFILING", "EXTEND_VARIABLE_LIFETIMES", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE",
)  # fmt: skip
_JIT_DISABLED_MESSAGE = (
    "NUMBA_DISABLE_JIT is set, but symdescent compiles every cost with Numba and has no interpreted mode. "
    "Unset NUMBA_DISABLE_JIT or set it to 0."
)
_C_TYPES: dict[str | None, Any] = {
    None: None,
    "pointer": ctypes.c_void_p,
    "int": ctypes.c_int64,
    "float": ctypes.c_double,
}


class NativeFunction(NamedTuple):
    """Machine code. `call` releases the GIL, and takes addresses for its pointer arguments."""

    address: int
    call: Callable[..., Any]
    owner: object  # keeps the code in memory


_hash_import_closure = functools.cache(imports.hash_import_closure)
_lock = threading.RLock()
_loaded_functions: dict[str, NativeFunction] = {}
_symbol_providers: dict[str, Callable[[], int]] = {}
_has_printed_compile_notice = False


def _recreate_lock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A child must not inherit a compilation that is in progress on another thread.
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_recreate_lock_after_fork,
    )


@functools.cache
def load_native_function(path: str) -> NativeFunction:
    """Load the function at `"package.module:function"`. Its annotations are its C signature."""
    module, name = path.split(":")

    def get_function() -> Callable[..., object]:
        _print_compile_notice_once()
        return getattr(importlib.import_module(module), name)

    return _load_or_compile(path + _hash_import_closure(module), get_function)


def load_generated_function(source: str, name: str) -> NativeFunction:
    """Load the function `name` of `source`, whose globals are those of `native.kernel_namespace`."""

    def get_function() -> Callable[..., object]:
        namespace = dict(vars(kernel_namespace))
        exec(compile(source, "<kernel>", "exec"), namespace)
        return namespace[name]

    return _load_or_compile(
        source + _hash_import_closure("symdescent.backends.cpu.native.kernel_namespace"), get_function
    )


def register_symbol_provider(name: str, find_address: Callable[[], int]) -> None:
    """Let native code call `declare_external(name)`. `find_address` is called at link time."""
    _symbol_providers[name] = find_address


def find_function_address(name: str) -> int:
    """The address of a provided symbol, of a native function, or of a function that Cython exports."""
    if name in _symbol_providers:
        return _symbol_providers[name]()
    if name.startswith("symdescent."):
        return load_native_function(name).address
    module, function = name.split(":")
    capsule = importlib.import_module(module).__pyx_capi__[function]
    name_getter = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_getter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule_name = name_getter(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return pointer_getter(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, capsule_name)


def try_register_linker_symbol(symbol: str) -> bool:
    """Make `symbol` known to the linker, which would otherwise abort the process."""
    if symbol.startswith(EXTERNAL_SYMBOL_PREFIX):
        llvm.add_symbol(symbol, find_function_address(symbol.removeprefix(EXTERNAL_SYMBOL_PREFIX)))
    return bool(llvm.address_of_symbol(symbol))


def _load_or_compile(content: str, get_function: _FunctionGetter) -> NativeFunction:
    key = hashlib.sha256((_build_toolchain_cache_key() + content).encode()).hexdigest()[:40]
    with _lock:
        if key not in _loaded_functions:
            entry = cache.read_entry(key)
            cached = _link_object_file(ObjectFile.from_bytes(entry)) if entry else None
            _loaded_functions[key] = cached or _compile_cache_and_link(key, get_function)
        return _loaded_functions[key]


def _compile_cache_and_link(key: str, get_function: _FunctionGetter) -> NativeFunction:
    if numba.config.DISABLE_JIT:  # set by the program or by Numba's configuration file
        raise Error(_JIT_DISABLED_MESSAGE)
    file = compile_function(get_function(), try_register_linker_symbol)
    cache.write_entry(key, file.to_bytes())
    function = _link_object_file(file)
    assert function is not None, f"{file.symbol} needs an undefined symbol among {file.external_symbols}"
    return function


def _link_object_file(file: ObjectFile) -> NativeFunction | None:
    """Return None if an external symbol is undefined."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # One engine per file: Numba numbers its symbols per process, so two files may hold the same name.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    if not all(try_register_linker_symbol(name) for name in file.external_symbols):
        return None
    engine.add_object_file(llvm.ObjectFileRef.from_data(file.code))
    engine.finalize_object()
    address = engine.get_function_address(file.symbol)
    prototype = ctypes.CFUNCTYPE(*(_C_TYPES[name] for name in file.signature))
    return NativeFunction(address, prototype(address), engine)


@functools.cache
def _build_toolchain_cache_key() -> str:
    """Every input of the machine code except the source of the function."""
    if os.environ.get("NUMBA_DISABLE_JIT", "").strip("0 "):  # the same error with a cold or a warm cache
        raise Error(_JIT_DISABLED_MESSAGE)
    numba_spec = importlib.util.find_spec("numba")
    assert numba_spec and numba_spec.origin
    configuration_file = Path(".numba_config.yaml")
    return repr([
        Path(numba_spec.origin).with_name("_version.py").read_text(),
        llvmlite.__version__,
        sys.implementation.cache_tag,
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        [os.environ.get(f"NUMBA_{name}") for name in _CODE_GENERATION_SETTINGS],
        configuration_file.is_file() and configuration_file.read_bytes(),
        _hash_import_closure("symdescent.backends.cpu.native.numba_compiler"),
    ])  # fmt: skip


def _print_compile_notice_once() -> None:
    global _has_printed_compile_notice
    if not _has_printed_compile_notice:
        _has_printed_compile_notice = True
        print("symdescent: compiling its solvers; later runs load them from the cache.", file=sys.stderr)
