"""Seeded changes to documents that keep their syntax, so that they reach the code behind the parser."""

import copy
import io
import pickle
import pickletools
import zipfile

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 8, 16, 64, 65, 255, 1000, 1 << 16, 1 << 20, (1 << 20) + 1, 1 << 22]
NUMBERS += [(1 << 31) - 1, 1 << 32, 1 << 40, 1 << 62, (1 << 63) - 1, 1 << 63, 1 << 64, -(1 << 63), 10**30]
TEXTS = ["", ".", "..", "/", "../canary", "a/../../canary", "..\\canary", "a\0b", "é", "x" * 300, "0"]
TEXTS += ["tensor", "value", "own", "list", "tuple", "deque", "optimizer", "boxes", "mesh", "cuda"]
TEXTS += ["uint8", "bool", "float64", "complex128", "int4", "U8", "F4", "F64", "F8_E4M3", "I32", "O"]
OTHERS = [None, True, False, 0.5, 1e300, [], {}, [[]], [0], [0, 0], [[0, 1]], {"value": "[]", "text": "k"}]


def mutated(document, random, fields=()):
    """A JSON-like document with one to three changes. `fields` are keys that may be added to its objects."""
    root = [copy.deepcopy(document)]
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        slots = list(_slots(root))
        parent, key = random.choice(slots)
        others = [p[k] for p, k in slots]
        if parent is not root and random.random() < 0.15:
            _restructure(parent, key, random, others)
        elif isinstance(parent[key], dict) and fields and random.random() < 0.8:
            name, like = random.choice(list(fields.items()))
            parent[key][name] = _replacement(like, random, others) if random.random() < 0.6 else like
        else:
            parent[key] = _replacement(parent[key], random, others)
        root = copy.deepcopy(root)
    return root[0]


def _slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _slots(node[key])


def _restructure(parent, key, random, others):
    roll = random.random()
    if roll < 0.4:
        del parent[key]
    elif isinstance(parent, dict):
        parent[_replacement(key, random, [], "text")] = parent.pop(key) if roll < 0.7 else parent[key]
    elif roll < 0.8:
        parent[key:key] = [parent[key]] * random.choice([1, 1, 1, 70])
    else:
        random.shuffle(parent)


def _replacement(value, random, others, only=None):
    roll = random.random()
    alike = [other for other in others if type(other) is type(value)]
    if roll < 0.3 and alike:
        return copy.deepcopy(random.choice(alike))
    if roll < 0.9 and type(value) is int:
        return random.choice([random.choice(NUMBERS), value + random.choice([-1, 1]), value * 2])
    if only or (roll < 0.9 and isinstance(value, str)):
        return random.choice([random.choice(TEXTS), value[:-1], value + "_", value.upper()])
    if roll < 0.6 and isinstance(value, list):
        return [_replacement(item, random, others) for item in value]
    return copy.deepcopy(random.choice([*OTHERS, random.choice(NUMBERS), random.choice(TEXTS)]))


def mutated_bytes(data, random, start=0, stop=None):
    """The same length, with a byte or a little-endian number changed between `start` and `stop`."""
    data = bytearray(data)
    at = random.randrange(start, len(data) if stop is None else stop)
    width = min(random.choice([1, 1, 2, 4, 8]), len(data) - at)
    number = random.choice([*NUMBERS, data[at] ^ 1 << random.randrange(8)])
    data[at : at + width] = (number % (1 << 8 * width)).to_bytes(width, "little")
    return bytes(data)


_GLOBALS = [
    *(b"collections\nOrderedDict", b"collections\nCounter", b"builtins\nset", b"builtins\nbytearray"),
    *(b"_codecs\nencode", b"torch\nSize", b"torch\nTensor", b"torch\nByteStorage", b"torch\nDoubleStorage"),
    *(b"torch.storage\nUntypedStorage", b"torch\nint8", b"torch._utils\n_rebuild_tensor", b"builtins\nlen"),
]


def mutated_pickle(data, random):
    """One or two opcodes changed, mostly for others that leave the stack as it was."""
    found = list(pickletools.genops(data))
    ends = [*(position for _, _, position in found[1:]), len(data)]
    codes = [(info, data[at:end]) for (info, _, at), end in zip(found, ends, strict=True)]
    codes = [(info, code) for info, code in codes if info.name != "FRAME"]
    pushes = [n for n, (info, _) in enumerate(codes) if not info.stack_before and len(info.stack_after) == 1]
    pushes = [n for n in pushes if codes[n][0].name != "MARK"]
    result = [code for _, code in codes]
    for _ in range(random.choice([1, 1, 2])):
        roll, at = random.random(), random.choice(pushes)
        info = codes[at][0]
        if roll < 0.1:
            at = random.randrange(len(result))
            result[at] = random.choice([b"", result[at] * 2, mutated_bytes(result[at] or b"0", random)])
        elif roll < 0.4:
            result[at] = random.choice([codes[n][1] for n in pushes if codes[n][0] is info])
        elif info.name == "GLOBAL":
            result[at] = b"c" + random.choice(_GLOBALS) + b"\n"
        else:
            like = NUMBERS if "INT" in info.name else TEXTS if "UNICODE" in info.name else OTHERS[:7]
            result[at] = _opcodes(random.choice(like if roll < 0.9 else OTHERS))
    return b"".join(result)


def _opcodes(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def rezipped(archive, change, compression=zipfile.ZIP_STORED):
    """A `torch.save` archive with `change(name, data)` for each record, and with right CRCs."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(out, "w", compression) as target:
        # Without this record torch looks offsets up, and does not assume its own padding.
        for name in (name for name in source.namelist() if not name.endswith(".format_version")):
            target.writestr(name, change(name.partition("/")[2], source.read(name)))
    return out.getvalue()
