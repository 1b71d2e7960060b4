"""Rejecting pickles that would exhaust memory, stack or time, even in an unpickler that runs no code.

A few bytes can allocate a 64 GiB memo table, nest tuples until hashing one overflows the stack, or double an
object forty times by reference. This module simulates the opcodes, tracking only each object's size and
depth.
"""

import pickle as op
import pickletools
import struct
from typing import Any

from shardkeep_backends.limits import MAX_PICKLE_DEPTH, most_repeated

_WORD = 16
_CONTAINER = 64

_Object = Any
"""A simulated object: its size in bytes, its depth, whether it may still be modified, and its `_role`."""
_ATOM = (_WORD, 0, False, None)
_MESH = [_WORD, 0, False, None]
"""The class DeviceMesh, or an instance. Meshes form cycles, and no reader walks into one."""
_OTHER, _PUT, _FIXED, _SIZED, _EMPTY, _SKIP, _LINE, _TUPLE, _CALL, _FILL, _GLOBAL, _WRAP = range(12)
"""The kinds of opcode. `_TUPLE` and all later kinds pop objects off the stack."""
_TO_MARK = -1
_KNOWN = {
    code[0]: (action, operand)
    for action, operands in {
        _PUT: {op.BINPUT: 1, op.LONG_BINPUT: 4},
        _FIXED: {op.NONE: 0, op.NEWTRUE: 0, op.NEWFALSE: 0, op.BININT2: 2, op.BININT: 4} | {op.BINFLOAT: 8},
        _SIZED: dict.fromkeys((op.SHORT_BINUNICODE, op.SHORT_BINSTRING, op.SHORT_BINBYTES, op.LONG1), 1)
        | dict.fromkeys((op.BINUNICODE, op.BINSTRING, op.BINBYTES, op.LONG4), 4)
        | dict.fromkeys((op.BINUNICODE8, op.BINBYTES8, op.BYTEARRAY8), 8),
        _EMPTY: dict.fromkeys((op.EMPTY_LIST, op.EMPTY_DICT, op.EMPTY_SET), 0),
        _TUPLE: {op.EMPTY_TUPLE: 0, op.TUPLE1: 1, op.TUPLE2: 2, op.TUPLE3: 3, op.TUPLE: _TO_MARK},
        _WRAP: {op.BINPERSID: 1, op.FROZENSET: _TO_MARK},
        _CALL: {op.REDUCE: 2, op.NEWOBJ: 2, op.NEWOBJ_EX: 3},
        _FILL: {op.BUILD: 1, op.APPEND: 1, op.SETITEM: 2}
        | dict.fromkeys((op.APPENDS, op.SETITEMS, op.ADDITEMS), _TO_MARK),
        _SKIP: {op.PROTO: 1, op.FRAME: 8},
        _GLOBAL: {op.STACK_GLOBAL: 2},
        _LINE: {op.GLOBAL: 0},
    }.items()
    for code, operand in operands.items()
}
_OPCODES = [_KNOWN.get(code, (_OTHER, 0)) for code in range(256)]
_uint32 = struct.Struct("<I").unpack_from
_TORCH = (b"torch", b"torch.storage", b"torch.cuda", b"torch.sparse", b"torch.cuda.sparse")
_HINT = "allow_pickle lifts this check"
_VALID = {ord(opcode.code) for opcode in pickletools.opcodes}
_BYTES_BUILDERS = (b"bytearray", b"encode")
_LATIN1, _BYTES = "latin1", "bytes"
_NOTHING, _ONLY_BYTES, _TEXT_AND_LATIN1 = "()", "(bytes,)", "(text, latin1)"


class UnusualPickleError(ValueError):
    """The pickle may be healthy, but has a structure that only an unrestricted unpickler reads."""


def validate_pickle(data: bytes | bytearray, start: int = 0) -> int:
    """Return where the pickle at `start` ends. Raises `ValueError` if it is malformed or over a limit."""
    try:
        return _follow(data, start)
    except (IndexError, KeyError, struct.error):
        raise ValueError("its pickle is truncated or malformed") from None


def _follow(data: bytes | bytearray, position: int) -> int:
    # One flat loop, since DCP's metadata has about a hundred opcodes for each tensor.
    stack: list[_Object] = []
    marks: list[int] = []
    memo: dict[int, _Object] = {}
    end, opcodes, number = len(data), _OPCODES, int.from_bytes
    spare = allowed = most_repeated(end - position)
    push = stack.append
    while True:
        code = data[position]
        position += 1
        # The commonest opcodes are tested for first, by their numbers.
        if code == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
            continue
        if code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
            if code == 0x68:
                found = memo[data[position]]
                position += 1
            else:
                found = memo[_uint32(data, position)[0]]
                position += 4
            if found[2]:
                # This reference is charged at the object's current size, so the object must not grow later.
                found[2] = False
            if (spare := spare - found[0]) < 0:
                raise UnusualPickleError(f"its pickle repeats objects of more than {allowed} bytes; {_HINT}")
            push(found)
            continue
        if code == 0x28:  # MARK
            marks.append(len(stack))
            continue
        if code == 0x4B:  # BININT1
            position += 1
            push(_ATOM)
            continue
        if code == 0x29 and data[position] == 0x81 and stack[-1] is _ATOM:  # A class's empty instance
            position += 1
            stack[-1] = [_CONTAINER, 1, True, None]
            continue
        if code == 0x29 and data[position] == 0x81 and stack[-1] is _MESH:
            position += 1
            continue
        action, operand = opcodes[code]
        if action >= _TUPLE:
            cut = marks.pop() if operand == _TO_MARK else len(stack) - operand
            if cut < 0 or (marks and cut - (action == _FILL) < marks[-1]):
                raise IndexError
            items = stack[cut:]
            del stack[cut:]
            size = depth = 0
            role = None
            for its_size, its_depth, _, its_role in items:
                size += its_size
                if its_depth > depth:
                    depth = its_depth
                if its_role:
                    role = its_role
            if depth >= MAX_PICKLE_DEPTH:
                raise ValueError(f"its pickle is nested too deeply: the limit is {MAX_PICKLE_DEPTH} levels")
            if role:
                role = _role(action, [item[3] for item in items])
            if action == _FILL:
                target = stack[-1]
                if target is _MESH and code == op.BUILD[0]:
                    continue
                if not target[2]:
                    raise UnusualPickleError(f"its pickle changes a class, or has a cycle; {_HINT}")
                target[0] += size
                if depth >= target[1]:
                    target[1] = depth + 1
            elif action == _GLOBAL:
                push(_ATOM)
            else:
                push([_CONTAINER + size, depth + 1, action == _CALL, role if items else _NOTHING])
        elif action == _EMPTY:
            push([_CONTAINER, 1, True, None])
        elif action == _PUT:
            index = data[position] if operand == 1 else _uint32(data, position)[0]
            position += operand
            if index > position:
                raise ValueError("its pickle numbers more objects than it has")
            memo[index] = stack[-1]
        elif action == _FIXED:
            position += operand
            push(_ATOM)
        elif action == _SIZED:
            size = data[position] if operand == 1 else number(data[position : position + operand], "little")
            position += operand + size
            is_latin1 = size == 6 and data[position - 6 : position] == b"latin1"
            push((_WORD + size, 0, False, _LATIN1 if is_latin1 else None))
        elif action == _SKIP:
            if operand == 8 and number(data[position : position + 8], "little") > end - position:
                raise IndexError
            position += operand
        elif action == _LINE:
            first = data.index(b"\n", position) + 1
            last = data.index(b"\n", first)
            module, name, position = data[position : first - 1], bytes(data[first:last]), last + 1
            allocates = module in _TORCH and name.endswith((b"Tensor", b"Storage"))
            other = _MESH if (module, name) == (b"torch.distributed.device_mesh", b"DeviceMesh") else _ATOM
            push((_WORD, 0, False, name) if allocates or name in _BYTES_BUILDERS else other)
        elif code == op.STOP[0]:
            return position
        elif code in _VALID:
            raise UnusualPickleError(f"its pickle has the opcode {code:#04x}, which is not read; {_HINT}")
        else:
            raise ValueError(f"its pickle has the opcode {code:#04x}, which does not exist")


def _role(action: int, roles: list[Any]) -> str | None:
    """Return the tag of the object that an opcode builds from objects tagged `roles`, or raise `ValueError`.

    torch's safe loader lets a pickle name tensor and storage classes, and build bytes as
    `bytearray(encode(text, "latin1"))`. With other arguments these callables can allocate any amount of
    memory. The tags track the permitted pattern, and every other call of them raises.
    """
    callee, *rest = roles if action == _CALL else (None, *roles)
    builds_bytes = (callee, *rest[:1]) in (
        (b"encode", _TEXT_AND_LATIN1),
        (b"bytearray", _ONLY_BYTES),
        (b"bytearray", _NOTHING),
        (b"bytearray", _TEXT_AND_LATIN1),
    )
    named = (
        callee
        if type(callee) is bytes and not builds_bytes
        else next((r for r in rest if r in _BYTES_BUILDERS), None)
    )
    if named:
        raise ValueError(f"its pickle uses {named.decode(errors='replace')} as torch.save never does")
    if callee == b"encode":
        return _BYTES
    if action == _TUPLE and len(roles) == 2 and roles[1] == _LATIN1:
        return _TEXT_AND_LATIN1
    return _ONLY_BYTES if action == _TUPLE and roles == [_BYTES] else None
