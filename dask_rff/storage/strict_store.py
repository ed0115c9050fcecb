"""The store through which `reading.py` reads an array whose chunks must all exist."""

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import WrapperStore


class StoreRequiringChunks(WrapperStore[Store]):
    """A store in which an absent chunk is an error. Zarr would read it as the fill value."""

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer:
        chunk = await super().get(key, prototype, byte_range)
        if chunk is None:
            raise ValueError(f"{key} is gone")
        return chunk
