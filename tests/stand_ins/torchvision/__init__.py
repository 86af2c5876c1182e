"""Stands in for torchvision, which timm imports and its models do not use. Its names are empty classes.

The published torchvision loads only beside the build of torch that it was made for.
"""

import sys
import types


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return name


def _member(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(name, (), {})


for _name in ("ops", "ops.misc", "datasets", "transforms", "transforms.functional"):
    _module = sys.modules[f"{__name__}.{_name}"] = types.ModuleType(f"{__name__}.{_name}")
    _module.__getattr__ = _member
    _parent, _, _last = _module.__name__.rpartition(".")
    setattr(sys.modules[_parent], _last, _module)
