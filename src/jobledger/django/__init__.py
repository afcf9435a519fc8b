"""The Django app. `ledger` is the ledger on the project's default database."""

import lazy_loader

# Django imports this package before the ledger's settings can be read.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
