"""At which layers does a vision-language model rely on an object's name, and on its region?"""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so reports need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
