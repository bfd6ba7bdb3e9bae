"""The log line: its format, its writer and its readers.

`format` turns statistics into a line, and a line into its words or a `Record`. `alerts` has the
line of a monitor's alert. `writer` appends lines to a file, under a lock from `locks`. `reader`
finds the lines in a file, for `read_log` and for `columns`, which holds a whole run in arrays for
`compare` and ``arraycheck report``.
"""

from collections.abc import Callable

# A check that has not waited for its device has not written its line either. Whoever holds such
# checks adds a function here that finishes them, and readers call it first.
finish_writing: list[Callable[[], None]] = []
