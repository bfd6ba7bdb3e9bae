"""What a result is and how the Array API computes it. Imports nothing else of the package."""
