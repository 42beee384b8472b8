"""Opening the earlier sweep that a sweep file names, whether it lives on this disk or in S3."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from spotsweep.errors import BadInput
from spotsweep.state.sweep import Sweep, holds_sweep
from spotsweep.store import FolderStore, Store
from spotsweep_flows.access.accounts import Account, AwsAccount, RehearsalAccount
from spotsweep_flows.access.sweeps import read_pointer


@contextmanager
def open_earlier(key: str, address: str, account: Account) -> Iterator[Sweep]:
    """Open the sweep at the address that the setting `key` gives. An s3:// address belongs to `account`."""
    with ExitStack() as stack:
        store: Store = FolderStore(address)
        if address.startswith("s3://"):
            store = stack.enter_context(account.open_folder(address, None, writing=False))
        elif (pointer := read_pointer(store)) and pointer.url:
            account = RehearsalAccount() if pointer.on == RehearsalAccount.name else AwsAccount()
            store = stack.enter_context(account.open_folder(pointer.url, pointer.region, writing=False))
        if not holds_sweep(store):
            raise BadInput(
                f"{key}: {store.url} holds no sweep (paths are relative to the sweep file). "
                "Give the folder that an earlier `spotsweep run` wrote, such as runs/photos."
            )
        yield Sweep(store)
