"""All that is special about each array library."""
