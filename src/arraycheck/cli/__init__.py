"""The ``arraycheck`` command.

`main` parses the arguments and calls ``run(options)`` in the subcommand's module: `scan`,
`compare`, `report` or `doctor`. That returns the exit status. `terminal` prints, `exports` writes
JSON and CSV, `json_logs` the JSON of long logs, and `page` HTML.
"""
