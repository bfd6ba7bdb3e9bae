"""What the sparse formats of every library share."""

import math

from ..core.dtypes import DType
from ..core.partial import Partial, merge

NOT_DENSE = "it is sparse; pass a dense copy, or its values and indices as a tree"


def with_implicit_zeros(stored: Partial, shape: tuple[int, ...], dtype: DType) -> Partial:
    """Add the elements that a sparse array does not store."""
    count = math.prod(shape) - stored.size
    zero = 0.0 if dtype.is_float else 0
    zeros = Partial(count, num_zero=count, min=zero, max=zero, terms=count * dtype.parts)
    return merge([stored, zeros])
