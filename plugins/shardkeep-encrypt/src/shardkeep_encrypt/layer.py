"""AES-256-GCM for each block, with a key of its own for each object."""

import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from shardkeep.backend import Block, BlockLayer, Buffer, CheckpointError

_ID_BYTES = 8
_SALT_BYTES = 32
_NONCE_BYTES = 12


class EncryptLayer(BlockLayer):
    """An object's parameters are the id of the user's key, and a random salt that derives its own key.

    No two objects share that key, so a block's offset is a nonce that never repeats.
    """

    authenticates = True

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = {_derive(key, None, b"shardkeep-encrypt key id")[:_ID_BYTES]: key for key in keys}
        self._current = next(iter(self._keys))

    def begin(self) -> bytes:
        return self._current + os.urandom(_SALT_BYTES)

    def is_current(self, parameters: bytes) -> bool:
        return parameters[:_ID_BYTES] == self._current

    def encode(self, data: memoryview, block: Block) -> Buffer:
        return self._cipher(block).encrypt(block.offset.to_bytes(_NONCE_BYTES), data, _place(block))

    def decode(self, data: memoryview, size: int, block: Block) -> Buffer:
        try:
            return self._cipher(block).decrypt(block.offset.to_bytes(_NONCE_BYTES), data, _place(block))
        except InvalidTag:
            raise ValueError("it was changed or renamed after it was encrypted") from None

    def _cipher(self, block: Block) -> AESGCM:
        key_id, salt = block.parameters[:_ID_BYTES], block.parameters[_ID_BYTES:]
        if key_id not in self._keys:
            raise CheckpointError(
                f"Wrong key: {block.name or 'the file'} is encrypted with the key whose id is "
                f"{key_id.hex()}, and the given keys have the ids "
                f"{', '.join(known.hex() for known in self._keys)}. Add that key to encrypt_keys or to the "
                "encrypt_key_file."
            )
        return AESGCM(_derive(self._keys[key_id], salt, b"shardkeep-encrypt object key"))


def _derive(key: bytes, salt: bytes | None, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, purpose).derive(key)


def _place(block: Block) -> bytes:
    """The associated data: a block fails in an object of another name, or as a false last block."""
    return bytes([block.last]) + block.name.encode(errors="surrogateescape")
