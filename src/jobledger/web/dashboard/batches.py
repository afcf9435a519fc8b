"""What the page of one batch reads."""

from jobledger.admin import Admin
from jobledger.web.dashboard.params import Context, Params, parse_id


def batch(admin: Admin, params: Params) -> Context:
    progress = admin.batch_progress(parse_id("a batch ID", params["id"]))
    return progress._asdict() | {"causes": admin.batch_causes(progress.batch.id)}
