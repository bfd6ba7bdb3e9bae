"""What is asked afterwards: scans of files, `fits`, `compare`, and the summary of a run."""
