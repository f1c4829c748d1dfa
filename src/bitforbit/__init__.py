"""GPU speed with the same bits as your laptop."""

from bitforbit.core.errors import Error

__all__ = ["Error", "__version__"]
__version__ = "0.1.0"
