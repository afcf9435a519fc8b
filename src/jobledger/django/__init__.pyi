from .backend import LedgerBackend as LedgerBackend
from .project import ledger as ledger
from .staff import dashboard as dashboard
