"""Modules that the first release saved whole with `torch.save` name this class, so it stays."""


class Product:
    """It held nothing that was saved. `Int8Linear` drops it when it is loaded."""
