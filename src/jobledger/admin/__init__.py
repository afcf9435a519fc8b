"""Queries and repairs for operators, as `ledger.admin`. Provisional: a release may change them."""

from jobledger.admin.access import TokenRow as TokenRow
from jobledger.admin.api import Admin as Admin
from jobledger.admin.doctor import Finding as Finding
from jobledger.admin.orphans import OrphanGroup as OrphanGroup
from jobledger.admin.recovery import Recovery as Recovery
from jobledger.admin.rows import AuditRow as AuditRow
from jobledger.admin.rows import DiagnosticRow as DiagnosticRow
from jobledger.admin.rows import EffectRow as EffectRow
from jobledger.admin.rows import FaultRow as FaultRow
from jobledger.admin.rows import HealthRow as HealthRow
from jobledger.admin.rows import HistoryRow as HistoryRow
from jobledger.admin.rows import IncarnationRow as IncarnationRow
from jobledger.admin.rows import JobDetail as JobDetail
from jobledger.admin.rows import JobPage as JobPage
from jobledger.admin.rows import JobRow as JobRow
from jobledger.admin.rows import JobSummary as JobSummary
from jobledger.admin.rows import KeyRow as KeyRow
from jobledger.admin.rows import ProgressRow as ProgressRow
from jobledger.admin.rows import QueueRow as QueueRow
from jobledger.admin.rows import RunRow as RunRow
from jobledger.admin.rows import SessionRow as SessionRow
from jobledger.admin.rows import Status as Status
from jobledger.admin.rows import StepRow as StepRow
from jobledger.admin.rows import TotalRow as TotalRow
from jobledger.admin.search import JobFilters as JobFilters
from jobledger.features.batches.importing import Imported as Imported
