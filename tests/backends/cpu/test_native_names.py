"""Native functions are named in strings, which rename tools and mypy do not check."""

import importlib
import re
from pathlib import Path

import pytest

import symdescent

PACKAGE_DIRECTORY = Path(symdescent.__file__).parent
SOURCE = "\n".join(path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py"))
NATIVE_NAMES = sorted(set(re.findall(r'"(symdescent[\w.]*\.native\.[\w.:]*:\w*)"', SOURCE)))


@pytest.mark.parametrize("name", NATIVE_NAMES)
def test_native_name_resolves_to_annotated_function(name):
    module, function = name.split(":")
    assert "return" in getattr(importlib.import_module(module), function).__annotations__


def test_every_native_directory_has_a_named_function():
    directories = {path.relative_to(PACKAGE_DIRECTORY.parent) for path in PACKAGE_DIRECTORY.rglob("native")}
    assert {Path(*name.split(".")[:-1]) for name in NATIVE_NAMES} == directories
