"""The package's lazy imports and its `__all__` agree."""

import ast
from pathlib import Path

import symdescent as sd


def test_all_lists_exactly_the_imported_public_names():
    statements = ast.parse(Path(sd.__file__).read_text("utf-8")).body
    imports = [statement for statement in statements if isinstance(statement, ast.ImportFrom)]
    names = [alias.asname or alias.name for statement in imports for alias in statement.names]
    assert all(statement.is_lazy for statement in imports)
    assert sorted(name for name in names if not name.startswith("_")) == sd.__all__
    assert all(callable(getattr(sd, name)) for name in sd.__all__)
