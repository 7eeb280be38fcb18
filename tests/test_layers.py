"""Imports point one way and form no cycle, and heavy libraries load on first use."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import symdescent

PACKAGE_DIRECTORY = Path(symdescent.__file__).parent
LAYERS = [
    "errors", "threads", "ir", "frontend", "transforms", "autodiff", "derivation", "analysis", "data",
    "compiler", "backends", "runtime", "solvers", "printing", "api", "fitting", "plotting", "reporting",
    "sklearn", "cli", "__main__",
]  # fmt: skip
PRESENTATION_LAYERS = {"plotting", "reporting"}


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}


def get_layer(module):
    return module.partition(".")[2].partition(".")[0]


def find_imports(module):
    """Yield (imported module, is_lazy), including imports in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node.is_lazy) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module, node.is_lazy


def is_presentation_hook(module, imported, is_lazy):
    """The one exception to the layer order: a result draws and renders itself, through a lazy import."""
    return is_lazy and get_layer(module) in {"api", "fitting"} and get_layer(imported) in PRESENTATION_LAYERS


@pytest.fixture(scope="module")
def import_graph():
    return {
        module: {
            imported
            for imported, is_lazy in find_imports(module)
            if imported in MODULE_PATHS and not is_presentation_hook(module, imported, is_lazy)
        }
        for module in MODULE_PATHS
    }


def test_layers_import_only_earlier_layers(import_graph):
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in sorted(imports - {"symdescent"})
        if module != "symdescent" and LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(module))
    ]
    assert violations == []


def test_imports_form_no_cycle(import_graph):
    order = list(graphlib.TopologicalSorter(import_graph).static_order())  # raises CycleError
    assert sorted(order) == sorted(MODULE_PATHS)


@pytest.mark.parametrize(("package", "allowed"), [("core", {"core"}), ("optimality", {"core", "optimality"})])
def test_shared_solver_package_imports_no_solver(import_graph, package, allowed):
    imports = {
        (module, imported)
        for module in import_graph
        if module.startswith(f"symdescent.solvers.{package}")
        for imported in import_graph[module]
        if imported.startswith("symdescent.solvers.")
    }
    assert imports
    assert [pair for pair in sorted(imports) if pair[1].split(".")[2] not in allowed] == []


def test_only_backends_and_solvers_import_numba():
    layers = {
        get_layer(module)
        for module in MODULE_PATHS
        for imported, _ in find_imports(module)
        if imported.startswith(("numba", "llvmlite"))
    }
    assert layers <= {"backends", "solvers"}


def list_loaded_packages(code):
    """The top-level modules that a new process holds after this code."""
    script = f"import sys\n{code}\nprint(*{{name.partition('.')[0] for name in sys.modules}})"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True)
    return set(run.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    "code",
    [
        "import symdescent",
        "from symdescent.cli import main\ntry: main(['fit', '--help'])\nexcept SystemExit: pass",
    ],
)
def test_importing_and_help_load_nothing_heavy(code):
    assert not list_loaded_packages(code) & {
        "numpy",
        "sympy",
        "numba",
        "llvmlite",
        "scipy",
        "matplotlib",
        "pandas",
    }


def test_deriving_loads_no_compiler():
    loaded = list_loaded_packages(
        "from symdescent.cli import main\nmain(['derive', 'norm(X @ w - y)^2', '--wrt', 'w'])"
    )
    assert "sympy" in loaded
    assert not loaded & {"numba", "llvmlite", "scipy", "matplotlib", "pandas"}
