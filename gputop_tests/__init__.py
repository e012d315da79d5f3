"""A live monitor for long GPU test runs. Everything that is not in ``__all__`` is internal."""

__version__ = "0.1.0"
__all__ = ["__version__"]
