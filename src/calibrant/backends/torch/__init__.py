"""PyTorch modules: calling, observing, exporting, and the modules that replace their layers."""
