from tests.torch.conftest import seeded

__all__ = ["seeded"]
