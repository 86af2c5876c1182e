"""Editors can see the public API: its annotations say something, and its stubs are current."""

import functools
import importlib
import inspect
import re
import typing

import pytest

import cospan as cs
from docs import reference
from scripts import stubs
from tests.typing import user_script

PROTOCOLS = re.compile(r"__(array|class)")
"""What NumPy and Python call, and users never do."""


def functions_of(name, value):
    if not inspect.isclass(value):
        yield name, value
        return
    for owner in value.__mro__:
        for member, item in vars(owner).items() if owner.__module__.startswith("cospan") else ():
            if re.fullmatch(r"[^_].*|__\w+__", member) and not PROTOCOLS.match(member):
                item = item.func if isinstance(item, functools.cached_property) else item
                item = item.fget if isinstance(item, property) else item
                yield f"{owner.__name__}.{member}", getattr(item, "__func__", item)


def faults(name, value):
    for title, function in functions_of(name, value):
        # What dataclasses and named tuples write has no source file.
        if not inspect.isfunction(function) or "cospan" not in function.__code__.co_filename:
            continue
        for variant in (*typing.get_overloads(function), function):
            signature = inspect.signature(variant)
            if is_vague(signature.return_annotation):
                yield f"{title} returns Any"
            for parameter in signature.parameters.values():
                if parameter.kind is parameter.VAR_KEYWORD and is_vague(parameter.annotation):
                    yield f"{title} takes **{parameter.name}: Any"


def is_vague(annotation):
    return annotation in (inspect.Signature.empty, typing.Any, "Any")


@pytest.mark.parametrize("module_name", [*reference.MODULES, "cospan.models.encoder"])
def test_nothing_public_returns_any_or_takes_untyped_options(module_name):
    module = importlib.import_module(module_name)
    names = getattr(module, "__all__", ["Encoder"])
    assert sorted({fault for name in names for fault in faults(name, getattr(module, name))}) == []


def test_the_walk_finds_vague_annotations():
    def vague(**options: typing.Any) -> typing.Any: ...

    vague.__code__ = vague.__code__.replace(co_filename=cs.__file__)
    assert list(faults("f", vague)) == ["f returns Any", "f takes **options: Any"]


def test_the_stubs_are_up_to_date():
    for path, text in stubs.stubs().items():
        assert path.read_text("utf-8") == text, "run: python scripts/stubs.py"


def test_the_script_that_mypy_checks_runs():
    user_script.main()
