"""Where the values of an OCDBT database lie in its data files."""

import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

from ...opening import beside


class Location(NamedTuple):
    """A range of a file."""

    file: Path
    offset: int
    size: int


def database_locations(tensorstore: Any, directory: Any, path: Path) -> dict[str, Location]:
    """Walk the index of the database in a directory, which is given as a store and as a path.

    A file that is missing or truncated is refused here, before any array is read. TensorStore would
    notice only on getting there, and would not say which file it was.
    """
    versions = tensorstore.ocdbt.dump(directory).result()["versions"]
    pending = [(b"", version["root"]) for version in versions[-1:]]
    locations = {}
    while pending:
        prefix, entry = pending.pop()  # the keys of a node leave out what they have in common
        if "indirect_value" in entry:  # a small value is in the index itself
            locations[(prefix + entry["key"]).decode()] = _checked(entry["indirect_value"], path)
        elif entry.get("location"):
            _checked(entry["location"], path)
            node = tensorstore.ocdbt.dump(directory, entry["location"]).result()
            prefix += entry.get("subtree_common_prefix", b"")
            pending += [(prefix, child) for child in node["entries"]]
    return locations


def _checked(reference: str, path: Path) -> Location:
    _, folder, name, offset, size = map(urllib.parse.unquote, reference.split(":"))
    file = beside(path, folder + name)
    if not file.is_file() or file.stat().st_size < int(offset) + int(size):
        msg = f"its file {folder}{name} is {'truncated' if file.is_file() else 'missing'}"
        raise ValueError(msg)
    return Location(file, int(offset), int(size))
