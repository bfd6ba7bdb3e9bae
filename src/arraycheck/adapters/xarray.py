"""xarray: a DataArray is the array that it wraps. A Dataset is a mapping, and so a tree."""

from typing import Any

import xarray as xr

from . import registry
from .base import Adapter, Source
from .generic import open_sliced
from .numpy import CONVERSION_BLOCK


class XarrayAdapter(Adapter):
    """Hands the data to its own library's adapter. Coordinates are labels, and are not read."""

    name = "xarray"

    def handles(self, cls: type) -> bool:
        return issubclass(cls, (xr.DataArray, xr.Variable))

    def _open(self, x: Any) -> Source:
        variable = getattr(x, "variable", x)
        if variable.size > CONVERSION_BLOCK and variable.chunks is None and "source" in x.encoding:
            # It came from a file, and `.data` would load all of it.
            return open_sliced(variable, variable.dtype, variable.shape).held_by(self.name)
        return registry.open_array(variable.data).held_by(self.name)


ADAPTER = XarrayAdapter()
