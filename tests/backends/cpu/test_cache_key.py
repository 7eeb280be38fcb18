"""The cache key changes with everything that changes machine code, and with nothing else."""

import ast
from pathlib import Path

import pytest

import symdescent as sd
from symdescent.backends.cpu import imports, loader

PACKAGE_DIRECTORY = Path(sd.__file__).parent
compute_toolchain_key = loader._build_toolchain_cache_key.__wrapped__


def clear_caches():
    imports._hash_module_and_list_imports.cache_clear()
    imports._find_source_file.cache_clear()


@pytest.fixture
def hash_sources(tmp_path, monkeypatch):
    """Write source files into a temporary package, and hash its module `native.entry`."""
    monkeypatch.setattr(imports, "_SOURCE_ROOT", str(tmp_path))

    def write_and_hash(sources):
        for name, source in sources.items():
            path = tmp_path / "symdescent" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, encoding="utf-8")
        clear_caches()
        return imports.hash_import_closure("symdescent.native.entry")

    yield write_and_hash
    clear_caches()


@pytest.mark.parametrize(
    "statement",
    [
        "from symdescent.core.limits import SIZE",
        "lazy from symdescent.core.limits import SIZE",
        "from symdescent.core.limits import *",
        "from symdescent.core import limits as bounds",
        "from symdescent.core import (\n    other,  # (a comment)\n    limits,\n)",
        "from symdescent.core import other, \\\n    limits",
        "import symdescent.core.limits",
        "lazy import math, symdescent.core.limits as limits",
        "import math; from symdescent.core import limits",
        "def function():\n    from symdescent.core import limits",
        "if True: from symdescent.core import limits",
        "from ..core import limits",
        "from ..core.limits import SIZE",
        "from . import sibling",
        "from symdescent.core import SIZE",
        "from symdescent.core.derived import DOUBLE_SIZE",
    ],
)
def test_key_follows_every_import_form(hash_sources, statement):
    ast.parse(statement)
    original = hash_sources(
        {
            "__init__.py": "from symdescent import unrelated",
            "unrelated.py": "",
            "native/__init__.py": "",
            "native/entry.py": statement,
            "native/sibling.py": "from symdescent.core import limits",
            "core/__init__.py": "from .limits import SIZE",
            "core/derived.py": "from .limits import SIZE\nDOUBLE_SIZE = 2 * SIZE",
            "core/other.py": "",
            "core/limits.py": "SIZE = 8",
        }
    )
    assert hash_sources({"unrelated.py": "SIZE = 4"}) == original
    assert hash_sources({"core/limits.py": "SIZE = 4"}) != original


def test_missing_module_is_an_error():
    with pytest.raises(ModuleNotFoundError, match="symdescent.moved"):
        imports.hash_import_closure("symdescent.moved")


def test_scanner_finds_every_import_that_the_parser_finds():
    paths = list(PACKAGE_DIRECTORY.rglob("native/[a-z]*.py"))
    assert paths
    for path in paths:
        expected = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("symdescent"):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    expected.add(submodule if imports._find_source_file(submodule) else node.module)
        module = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        assert set(imports._hash_module_and_list_imports(module)[1]) >= expected


@pytest.mark.parametrize(
    ("variable", "value", "changes_key"),
    [
        ("NUMBA_NUM_THREADS", "1", False),
        ("NUMBA_THREADING_LAYER", "workqueue", False),
        ("NUMBA_CACHE_DIR", "elsewhere", False),
        ("NUMBA_DISABLE_JIT", "0", False),
        ("NUMBA_CPU_NAME", "generic", True),
        ("NUMBA_CPU_FEATURES", "", True),
        ("NUMBA_OPT", "1", True),
    ],
)
def test_key_covers_only_code_generation_settings(monkeypatch, variable, value, changes_key):
    monkeypatch.delenv(variable, raising=False)
    original = compute_toolchain_key()
    monkeypatch.setenv(variable, value)
    assert (compute_toolchain_key() != original) == changes_key


def test_key_covers_numba_configuration_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = compute_toolchain_key()
    (tmp_path / ".numba_config.yaml").write_text("cpu_name: generic")
    assert compute_toolchain_key() != original
