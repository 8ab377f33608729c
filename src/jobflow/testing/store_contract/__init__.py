"""The tests that every `Store` must pass."""

from jobflow.testing.store_contract.claims import ClaimContract
from jobflow.testing.store_contract.lines import LineContract
from jobflow.testing.store_contract.parts import PartsContract
from jobflow.testing.store_contract.queries import QueryContract
from jobflow.testing.store_contract.records import RecordContract
from jobflow.testing.store_contract.searches import SearchContract
from jobflow.testing.store_contract.sharing import SharingContract
from jobflow.testing.store_contract.transitions import TransitionContract

__all__ = ["StoreContract"]


class StoreContract(
    RecordContract,
    TransitionContract,
    PartsContract,
    LineContract,
    ClaimContract,
    QueryContract,
    SearchContract,
    SharingContract,
):
    """Subclass this in a pytest module, and supply a fixture `store` that gives a new, empty store.

        @pytest.mark.anyio
        class TestMyStore(StoreContract):
            @pytest.fixture
            async def store(self):
                store = MyStore()
                yield store
                await store.close()

    It needs pytest.
    """
