"""Small, seeded changes to JSON values and to bytes."""

import copy
import json

NUMBERS = [0, 1, -1, -2, 2, 63, 64, 255, 2**31, 2**63, -(2**63), 10**30, 0.5, 1e-300, 1e308, -1e308]
TEXTS = ["", " ", "\0", "\ud800", "\n\n", "é日本🙂", "{{ 1 }}", "<think>", "</s>", "NaN", "-1", "{"]


def odd_value(random):
    maker = random.choice(
        [
            lambda: random.choice(NUMBERS),
            lambda: random.choice(NUMBERS),
            lambda: random.choice(TEXTS),
            lambda: random.choice([None, True, False, [], {}, float("nan"), float("inf")]),
            lambda: random.choice(TEXTS) * random.choice([100, 20_000]),
            lambda: [random.choice(NUMBERS + TEXTS)] * random.choice([1, 3, 5000]),
            lambda: {random.choice(TEXTS): random.choice(NUMBERS + TEXTS)},
            lambda: _nested(random.choice([3, 100, 400]), random.random() < 0.5),
        ]
    )
    return maker()


def mutated(random, value):
    """A copy, with up to three parts replaced, dropped, doubled or moved."""
    root = [json.loads(json.dumps(value))]  # Unlike a deep copy, it shares no part between places.
    places = list(_places(root))
    for parent, key in random.sample(places, min(len(places), random.choice([1, 1, 1, 2, 3]))):
        if key not in (parent if isinstance(parent, dict) else range(len(parent))):
            continue
        kind = random.random()
        if type(parent[key]) in (int, float) and random.random() < 0.7:
            parent[key] = random.choice([*NUMBERS, parent[key] + 1, parent[key] - 1])
        elif kind < 0.65 or parent is root:
            parent[key] = odd_value(random)
        elif kind < 0.8:
            del parent[key]
        elif kind < 0.9:
            parent[key] = [parent[key]] * 2
        else:
            source, name = random.choice(list(_places([value])))
            parent[key] = copy.deepcopy(source[name])
    return root[0]


def mutated_bytes(random, data):
    """Half of the changes fall near an end, where headers are."""
    data = bytearray(data)
    for _ in range(random.randint(1, 4)):
        near = random.randrange(min(len(data), 400) + 1)
        at = random.choice([near, len(data) - near, *[random.randrange(len(data) + 1)] * 2])
        length = random.choice([1, 1, 4, 50, len(data)])
        data[at : at + length] = random.choice([b"", b"\xff" * 4, bytes(4), random.randbytes(1)])
    return bytes(data)


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 6)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _nested(depth, is_list):
    value = 1
    for _ in range(depth):
        value = [value] if is_list else {"a": value}
    return value
