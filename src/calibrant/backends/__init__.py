"""How models are read, run and written. Backends stand side by side, behind the interface in `model`."""
