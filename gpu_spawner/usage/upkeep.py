"""Corrects records that are already written, when users change or the ledger is lost or moved."""

import logging
import shutil
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_spawner.cluster.users import Roster
from gpu_spawner.store import LedgerError
from gpu_spawner.store.threads import in_thread
from gpu_spawner.usage.buffer import Buffer
from gpu_spawner.usage.queries import Store


class Upkeep:
    def __init__(
        self, store: Store, former_file: Path | None, buffer: Buffer, roster: Roster, log: logging.Logger
    ) -> None:
        self.lost_at: float | None = None
        """When the ledger was last found to have been deleted, or replaced with an older one."""
        self._store, self._former_file, self._log = store, former_file, log
        self._buffer, self._roster = buffer, roster
        self._times_created = 0
        self._roster_version: int | None = None

    async def open(self) -> None:
        """Opens the ledger and imports an earlier file.

        Call it before the first read. Raises `LedgerError`.
        """
        store, file = self._store, self._former_file
        await in_thread(store.open)
        if store.times_created > self._times_created:
            self._times_created = store.times_created
            self._log.info("gpu-spawner found no ledger at %s, and has started one.", store.name)
        if file is None or not await in_thread(file.exists):
            return
        try:
            count, new_name = await in_thread(partial(_import_file, file, store))
        except (LedgerError, OSError) as error:
            self._log.error(
                "gpu-spawner cannot move %s into its ledger, and tries again at the hub's next start. %s",
                file,
                error,
            )
        else:
            self._log.info(
                "gpu-spawner has copied %d records from %s to %s, and has renamed that file to %s.",
                count,
                file,
                store.name,
                new_name.name,
            )

    async def restore(self, now: float) -> None:
        """Makes the ledger and memory agree on the recent records. `Buffer.settle` comes first."""
        store, buffer = self._store, self._buffer
        stored = await in_thread(partial(store.recent_claims, now))
        missing = [each for each in buffer.written.values() if each.claim_id not in stored]
        if missing:
            await in_thread(partial(store.add, missing))
        if missing or store.times_created > self._times_created:
            self._times_created, self._roster_version, self.lost_at = store.times_created, None, time.time()
            buffer.is_due.set()  # The open records must be written again too.
            self._log.error(
                "gpu-spawner's ledger at %s has been deleted or replaced. The hub has written this week's "
                "records and this month's costs again, so weekly limits and budgets still hold. Earlier "
                "records can only come from a backup.",
                store.name,
            )
        if stored - buffer.written.keys() - buffer.ended.keys() - buffer.open.keys():
            buffer.learn(map(self._roster.follow, await in_thread(partial(store.recent, now))))
            self._roster_version = None

    async def follow_users(self) -> None:
        """Applies renames and deletions to the ledger.

        Call it after a write, which may have used older names.
        """
        if self._roster_version == (version := self._roster.version):
            return
        owners = await in_thread(self._store.owners)
        if changes := {old: new for old in owners if (new := self._roster.resolve(*old)) != old}:
            await in_thread(partial(self._store.change_owners, changes))
        self._roster_version = version


def _import_file(file: Path, store: Store) -> tuple[int, Path]:
    """Imports a ledger file, and returns its number of records and its new name. It is safe to repeat."""
    with TemporaryDirectory() as folder:
        # A copy is read, because reading migrates a ledger and the earlier release should still be able to
        # read the original.
        for part in file.parent.glob(f"{file.name}*"):  # A hub that was killed leaves a journal file too.
            shutil.copyfile(part, Path(folder, part.name))
        records = Store(str(Path(folder, file.name))).read()
    store.add(records)
    return len(records), file.rename(file.with_stem(f"{file.stem}-imported-{time.time():.0f}"))
