"""`watch`, `locate` and `guard`. Nothing here knows a library; adapters record and re-run."""
