"""Measuring the members of a file, for `scan` and for `compare`."""

from ..adapters import registry
from ..core.blocks import BlockIndex, HostArray, origin_of
from ..core.deferred import complete
from ..core.errors import UnsupportedError
from ..core.partial import EVERYTHING, Partial, merge
from ..core.stats import Description, Stats
from ..kernels import host
from .checkpoints import cause_of
from .stored import Loaded, Member, Stored, Unread


def unreadable(member: Loaded) -> Unread | None:
    """Say why a leaf of a checkpoint cannot be read. One that is no array is not a failure."""
    try:
        registry.open_array(member.leaf)
    except UnsupportedError as error:
        return Unread(member.name, str(error), registry.adapter_for(member.leaf) is not None)
    except ValueError as error:
        return Unread(member.name, str(error), is_failure=True)
    return None


def damaged(member: Member) -> Unread | None:
    """Verify a member's checksum, if it has one, and say what is wrong."""
    if isinstance(member, Stored) and member.verify is not None:
        try:
            member.verify()
        except Exception as error:  # each format's library fails in its own way
            return Unread(member.name, cause_of(error), is_failure=True)
    return None


def partial_of(tensor: Stored, block: HostArray, index: BlockIndex) -> Partial:
    """Measure a block that has been fetched."""
    partial = complete(host.read(block, tensor.dtype, EVERYTHING), EVERYTHING)
    return partial.shifted(origin_of(index))


def stats_of(name: str, tensor: Stored, partials: list[Partial]) -> Stats:
    """Join the results of a tensor's blocks."""
    description = Description(tensor.backend, tensor.device, tensor.dtype.name, tensor.shape)
    return Stats(name or None, description, merge(partials))
