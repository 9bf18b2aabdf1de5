"""Files, threads, progress and validation, for all other folders."""
