"""Small tensor subclasses that keep codes and block scales, as low-bit libraries do."""

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

aten = torch.ops.aten


class Coded(torch.Tensor):
    """int8 codes, a scale for each block of elements in row-major order, and an offset that all share."""

    def __new__(cls, codes, scale, offset, shape, block_size):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)

    def __init__(self, codes, scale, offset, shape, block_size):
        self.codes, self.scale, self.offset, self.block_size = codes, scale, offset, block_size

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"{type(self).__name__}({self.decoded()})"

    @classmethod
    def of(cls, plain, block_size=4, offset=0.5):
        blocks = (plain.detach() - offset).reshape(-1, block_size)
        scale = blocks.abs().amax(1).clamp(min=1e-9) / 127
        codes = (blocks / scale[:, None]).round().to(torch.int8).flatten()
        return cls(codes, scale, torch.tensor(offset), plain.shape, block_size)

    def decoded(self):
        return (self.codes.view(-1, self.block_size) * self.scale[:, None] + self.offset).view(self.shape)

    def __tensor_flatten__(self):
        return ["codes", "scale", "offset"], {"shape": self.shape, "block_size": self.block_size}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(**inner, **context)

    def sliced(self, dim, start, stop):
        row = self.numel() // len(self)
        assert dim == 0 and not start * row % self.block_size and not stop * row % self.block_size
        scale = self.scale[start * row // self.block_size : stop * row // self.block_size]
        shape = torch.Size((stop - start, *self.shape[1:]))
        return type(self)(self.codes[start * row : stop * row], scale, self.offset, shape, self.block_size)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        this = args[0]
        if operator is aten.copy_.default:
            source = args[1].decoded() if isinstance(args[1], Coded) else args[1]
            if not isinstance(this, Coded):
                return this.copy_(source)
            same = isinstance(args[1], Coded) and args[1].block_size == this.block_size
            new = args[1] if same else Coded.of(source, this.block_size)
            for name in ("codes", "scale", "offset"):
                getattr(this, name).copy_(getattr(new, name))
            return this
        if operator is aten.is_pinned.default:
            return False
        if operator is aten.slice.Tensor:
            return this.sliced(*args[1:4])
        if operator in (aten.detach.default, aten.view.default, aten.clone.default, aten._to_copy.default):
            keep = aten.clone if operator is aten.clone.default else aten.detach
            return cls(keep(this.codes), keep(this.scale), keep(this.offset), this.shape, this.block_size)
        raise NotImplementedError(operator)


class Unsliceable(Coded):
    def sliced(self, dim, start, stop):
        raise NotImplementedError


def distributed(plain, mesh, placements, encode):
    """`plain` as a DTensor whose shards are each encoded."""
    shard = distribute_tensor(plain, mesh, placements, src_data_rank=None).to_local()
    return DTensor.from_local(encode(shard), mesh, placements, shape=plain.shape, stride=plain.stride())
