"""Reads the weight files of a folder that are from `torch.save`, such as pytorch_model.bin."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from shardkeep.backend import Box, CheckpointError, Chunk, FormatContext
from shardkeep_backends.formats.hf.documents import refuse_placeholder
from shardkeep_backends.formats.torch_save.archive import chunk_of, load_archive


def tensors_in(context: FormatContext, key: str, size: int) -> Iterator[tuple[str, str, Chunk]]:
    """Yield the name, the dtype and the chunk of each tensor in a file."""
    store = context.store
    refuse_placeholder(store, key, store.read_range(key, 0, min(size, 64)))
    state = load_archive(context, key, 0, size)
    if not isinstance(state, Mapping) or not all(isinstance(item, Tensor) for item in state.values()):
        raise CheckpointError(
            f"{store.where(key)} holds more than a flat dict of tensors. Give the URI of the file itself."
        )
    for name, tensor in state.items():
        chunk = chunk_of(context, key, 0, tensor, Box.whole(tuple(tensor.shape)))
        yield str(name), str(tensor.dtype).removeprefix("torch."), chunk
