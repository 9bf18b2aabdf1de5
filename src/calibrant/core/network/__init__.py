"""A model as plain records, whatever framework it came from."""
