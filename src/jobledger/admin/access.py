"""The server's tokens, the database role's access, and acting for another person."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple

from jobledger.admin.queries import Queries
from jobledger.checks import check_audit, check_name, check_optional_text, check_word
from jobledger.db.callers import acting_as
from jobledger.db.operation import call
from jobledger.errors import InvalidRequest
from jobledger.registry import check_task_name

TOKEN_ACCESSES = ("metrics", "read", "repair", "submit", "agent", "signal")
# The accesses that can be limited to some tasks.
TASK_ACCESSES = ("submit", "agent", "signal")
# The prefix lets people and secret scanners recognise a token.
TOKEN_PATTERN = re.compile(r"jl_[0-9a-f]{64}")


class TokenRow(NamedTuple):
    """A token, without its secret. `tasks` is None if it reaches every task."""

    name: str
    access: list[str]
    tasks: list[str] | None
    created_at: datetime
    created_by: str


def digest_of(secret: str) -> bytes:
    """A token is 256 random bits, so its hash needs neither salt nor stretching."""
    return hashlib.sha256(secret.encode()).digest()


class Access(Queries):
    def create_token(
        self,
        name: str,
        access: str | Iterable[str],
        *,
        tasks: str | Iterable[str] | None = None,
        why: str | None = None,
        who: str | None = None,
    ) -> str:
        """Make a token for the server and return its secret, which cannot be shown again.

        `access` is one or more of "metrics", "read", "repair", "submit", "agent" and "signal".
        `tasks` limits the last three to those tasks. Raises InvalidRequest if the name is taken.

            secret = admin.create_token("shop", "submit", tasks=["charge"])
        """
        words = {check_word("access", word, *TOKEN_ACCESSES) for word in _several(access)}
        if not words:
            raise InvalidRequest(f"a token needs some access: {', '.join(TOKEN_ACCESSES)}")
        names = None if tasks is None else sorted(set(map(check_task_name, _several(tasks))))
        if names == []:
            raise InvalidRequest("tasks is empty; name some, or pass None for every task")
        if names and (wide := words.difference(TASK_ACCESSES)):
            raise InvalidRequest(
                f"{min(wide)} covers the whole ledger, so it takes no task; "
                f"only {', '.join(TASK_ACCESSES)} do"
            )
        secret = f"jl_{secrets.token_hex(32)}"
        token = _check_token_name(name), digest_of(secret), sorted(words), names
        if not self._execute(call("_create_token", *token, *check_audit(why, who)))[0][0]:
            raise InvalidRequest(f"there is a token {name!r}; revoke it, or choose another name")
        return secret

    def tokens(self) -> list[TokenRow]:
        """List the tokens by name, without their secrets."""
        return self._read(TokenRow, "select * from {schema}.tokens order by name")

    def revoke_token(self, name: str, *, why: str | None = None, who: str | None = None) -> str:
        """Have every server refuse the token. Answers "revoked" or "not_found"."""
        query = call("_revoke_token", _check_token_name(name), *check_audit(why, who))
        return "revoked" if self._execute(query)[0][0] else "not_found"

    def access(self) -> set[str]:
        """Return the accesses of the ledger's database role. The owner has all, and "owner"."""
        return set(self._execute(call("_list_access"))[0][0])

    def acting_as(
        self, who: str | None, *, payloads: bool = True, access: Iterable[str] | None = None
    ) -> AbstractContextManager[None]:
        """Act for someone else inside a `with` block: `who` is the default name in the audit.

        With `payloads=False`, queries hide arguments, results and contexts, as they do from the
        access `read`. If `access` is given, it must list both "submit" and "repair" for a call that
        needs both.

            with admin.acting_as("ann"):
                admin.cancel([42])
        """
        words = None if access is None else list(_several(access))
        return acting_as(check_optional_text("who", who), payloads, access=words)


def _several(given: str | Iterable[str]) -> Iterable[str]:
    return [given] if isinstance(given, str) else given


def _check_token_name(name: str) -> str:
    if TOKEN_PATTERN.search(check_name("a token's name", name)):
        raise InvalidRequest("that is a token's secret; give its name")
    if not name.isprintable() or name != name.strip():
        raise InvalidRequest(f"a token's name is printable and not padded, unlike {name!r}")
    return name
