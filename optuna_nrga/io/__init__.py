"""Reading data files, saving and loading models, and conversion to scikit-learn's classes.

`__init__.pyi` lists the exports, which are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
