"""What happens to a result: options, levels, log lines, dumps and errors."""
