"""What the page of one batch reads."""

import re
from collections.abc import Mapping
from typing import Any

from jobledger.admin import Admin
from jobledger.errors import InvalidRequest


def batch(admin: Admin, params: Mapping[str, str]) -> dict[str, Any]:
    if not re.fullmatch(r"[0-9]{1,19}", given := params["id"]):
        raise InvalidRequest(f"a batch ID must be a whole number above 0, not {given!r}")
    progress = admin.batch_progress(int(given))
    return progress._asdict() | {"causes": admin.batch_causes(progress.batch.id)}
