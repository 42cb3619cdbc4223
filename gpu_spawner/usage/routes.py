"""The handler of `GET /hub/api/gpu/usage`."""

import time
from typing import Protocol

from jupyterhub import orm
from jupyterhub.handlers.base import BaseHandler
from jupyterhub.scopes import Scope
from jupyterhub.user import User
from tornado.web import HTTPError

from gpu_spawner.claims.routes import GpuApiHandler
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.store import LedgerError
from gpu_spawner.store.threads import in_thread
from gpu_spawner.usage.ledger import Ledger
from gpu_spawner.usage.period import file_name, read_period
from gpu_spawner.usage.reports import KEYS, to_csv, to_json

USAGE_SCOPE = "read:servers"


class Runtime(Protocol):
    ledger: Ledger


class UsageHandler(GpuApiHandler[Runtime]):
    async def get(self) -> None:
        users = visible_users(self)
        by, form = self._choice("by", *KEYS), self._choice("format", "json", "csv", "excel")
        try:
            period = read_period(self.get_argument("since", ""), self.get_argument("until", ""), time.time())
        except InputError as error:
            raise HTTPError(400, "%s", error) from None
        ledger = self.runtime.ledger
        try:
            rows = await ledger.usage(by, *period, users)
        except LedgerError as error:
            # Only the log gets the error, because it says where the database is.
            self.log.warning("%s", error)
            raise HTTPError(503, "The ledger cannot be read at the moment. The hub's log says why.") from None
        if form != "json":
            self.set_header("Content-Type", "text/csv; charset=utf-8")
            self.set_header("Content-Disposition", f'attachment; filename="{file_name(by, *period)}"')
            self.write(await in_thread(lambda: to_csv(by, rows, form == "excel")))
        else:
            is_current = ledger.is_writing
            self.write(await in_thread(lambda: to_json(by, rows, is_current)))

    def _choice(self, name: str, default: str, *others: str) -> str:
        value: str = self.get_argument(name, "").lower() or default
        if value not in (default, *others):
            raise HTTPError(400, f"{name} must be one of: {', '.join(map(repr, (default, *others)))}.")
        return value


def visible_users(handler: BaseHandler) -> set[str] | None:
    """Returns the users whose usage the caller may see. None means everyone, including deleted users."""
    filters = handler.parsed_scopes.get(USAGE_SCOPE, {})
    if filters == Scope.ALL:
        return None
    users = set(filters.get("user", ()))
    if groups := filters.get("group"):
        members = handler.db.query(orm.User.name).join(orm.User.groups).filter(orm.Group.name.in_(groups))
        users.update(name for (name,) in members)
    if isinstance(handler.current_user, User):
        users.add(handler.current_user.name)
    elif not users and not groups:
        raise HTTPError(403, f"Reading GPU usage needs the scope {USAGE_SCOPE}.")
    return users
