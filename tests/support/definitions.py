"""The product's own classes, for tests that hold for all of a kind."""

import importlib
import pkgutil

from opkiln import codegen


def kinds_of(base):
    for module in pkgutil.walk_packages(codegen.__path__, "opkiln.codegen."):
        importlib.import_module(module.name)
    return {kind for kind in _derived(base) if kind.__module__.startswith("opkiln.")}


def _derived(base):
    return {each for kind in base.__subclasses__() for each in (kind, *_derived(kind))}
