"""Find out what a model really uses, and whether the finding survives its control."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so that --help is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.2.0"
