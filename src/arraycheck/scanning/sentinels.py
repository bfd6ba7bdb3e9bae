"""Telling the infinities of a healthy training state from those of a broken one.

A scheduler or a callback that tracks the best loss starts from infinity, and a config may set a
limit to it. Those are no findings. A NaN always is, and so is an infinity in any other array.
"""

import re

import numpy as np

from ..core.stats import Stats
from ..files.stored import Loaded, Member

# What Lightning's callbacks keep as a tensor of no axes, and what `jax.jit` makes one of.
_BEST_SO_FAR = re.compile(r"(.*[./])?(kth_value|mode_worse|best(_\w+)?)(#\d+)?", re.DOTALL)
# Where a list of plain numbers is a setting, such as a pair of bounds, and not data.
_SETTINGS = re.compile(
    r"(.*\.)?(\w*schedulers?|callbacks|hyper_parameters|hparams|args|config|cfg)\..*", re.DOTALL
)


def is_sentinel(member: Member, stats: Stats) -> bool:
    """Whether a member is not finite only because of an infinity that is there on purpose."""
    if stats.ok or stats.num_nan:
        return False
    if isinstance(member, Loaded):
        if member.is_literal or isinstance(member.leaf, (float, np.generic)):
            return True
        if isinstance(member.leaf, list) and _SETTINGS.fullmatch(member.name):
            return True
    return stats.shape == () and bool(_BEST_SO_FAR.fullmatch(member.name))
