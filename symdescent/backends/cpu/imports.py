"""The source files that a module depends on, found without importing or parsing it.

Importing a native module starts Numba, and parsing it takes milliseconds. A pattern finds its import
statements instead. A match inside a comment or a string can only add a file, which is harmless.
"""

import functools
import hashlib
import importlib.util
import os
import re
from collections.abc import Iterator

_PACKAGE = __name__.partition(".")[0]
_SOURCE_ROOT = os.path.abspath(os.path.join(__file__, *[os.pardir] * len(__name__.split("."))))
_PACKAGE_FILE = os.sep + "__init__.py"
_IMPORT_STATEMENT = re.compile(
    r"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\((?:#.*+|[^)])*+\)|[^\n;#]*)|import[ \t]+([^\n;#]*)"
)
_COMMENT_OR_ALIAS = re.compile(r"#.*|\bas\s+\w+")


def hash_import_closure(module: str) -> str:
    """A digest of `module` and its transitive imports in this package."""
    digests: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in digests:
            digests[name], dependencies = _hash_module_and_list_imports(name)
            pending += dependencies
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@functools.cache
def _hash_module_and_list_imports(module: str) -> tuple[bytes, list[str]]:
    """The digest of the source of `module`, and the modules of this package that it imports."""
    path = _find_source_file(module)
    if path is None:
        raise ModuleNotFoundError(f"No source file for the module {module!r}.", name=module)
    with open(path, encoding="utf-8") as file:
        source = file.read()
    package = module if path.endswith(_PACKAGE_FILE) else module.rpartition(".")[0]
    dependencies = [name for name in _find_imports(source, package) if _find_source_file(name)]
    return hashlib.sha256(source.encode()).digest(), dependencies


def _find_imports(source: str, package: str) -> Iterator[str]:
    for parent, members, modules in _IMPORT_STATEMENT.findall(source.replace("\\\n", " ")):
        names = re.findall(r"[\w.*]+", _COMMENT_OR_ALIAS.sub("", members or modules))
        if not parent:
            yield from names
            continue
        parent = importlib.util.resolve_name(parent, package)
        is_package = (_find_source_file(parent) or "").endswith(_PACKAGE_FILE)
        for name in names:
            submodule = f"{parent}.{name}"
            yield submodule if is_package and _find_source_file(submodule) else parent


@functools.cache
def _find_source_file(module: str) -> str | None:
    """The path of a module of this package, or None for any other name."""
    parts = module.split(".")
    if parts[0] != _PACKAGE or not all(parts):
        return None
    stem = os.path.join(_SOURCE_ROOT, *parts)
    return next(filter(os.path.isfile, (stem + _PACKAGE_FILE, stem + ".py")), None)
