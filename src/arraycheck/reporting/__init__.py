"""What happens to a result: levels and errors."""
