"""One small function for each MIL op, a file for each family, and the builder they write to."""

import importlib
import pkgutil

from .builder import Builder
from .registry import lowers

# Importing a family registers its ops, so a new file needs no entry anywhere. The formulas register
# nothing, and are compiled ahead.
for _module in pkgutil.iter_modules(__path__):
    if _module.name != "formulas":
        importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Builder", "lowers"]
