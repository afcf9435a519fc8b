"""An editor's hover must say something about every public name."""

import functools
import inspect
from importlib import import_module

import pytest

PACKAGES = ["", ".admin", ".alembic", ".delivery", ".logging", ".testing", ".web"]
# The public names of modules that also have private ones.
SINGLE_NAMES = {".tracing": ["trace_headers"], ".web.api": ["create_api"]}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("jobledger")


def exported(package):
    module = import_module(f"jobledger{package}")
    visible = [name for name in vars(module) if name[0] != "_"]
    names = SINGLE_NAMES.get(package) or getattr(module, "__all__", visible)
    return {name: value for name in names if is_ours(value := getattr(module, name))}


def has_docstring(value):
    """Python makes one up for a named tuple or a dataclass, from its fields."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def undocumented_members(cls):
    """An override may rely on the docstring of what it overrides, as editors do."""
    for name in {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}:
        member = inspect.getattr_static(cls, name)
        is_code = inspect.isfunction(member) or isinstance(
            member, property | functools.cached_property | classmethod | staticmethod
        )
        if name[0] != "_" and is_code and not inspect.getdoc(getattr(cls, name)):
            yield name


@pytest.mark.parametrize("package", [*PACKAGES, *SINGLE_NAMES])
def test_every_public_name_has_a_docstring(package):
    values = exported(package)
    assert values
    bare = [name for name, value in values.items() if not has_docstring(value)]
    for name, value in values.items():
        if inspect.isclass(value):
            bare += [f"{name}.{member}" for member in undocumented_members(value)]
    assert not bare, " ".join(sorted(bare))
