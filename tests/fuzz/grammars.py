"""Seeded GBNF texts and JSON schemas: most are nearly valid, with an odd or a huge part.

Every schema is plain JSON of at most about 2 MB and 150 levels, and none names a real host.
"""

import random as randomness

Random = randomness.Random

SIZES = [0, 1, 2, 3, 63, 64, 65, 499, 1001, 13_000, 40_000]
NUMBERS = [
    *(0, 1, -1, 2, 7, 100, 0.5, -0.25, 0.1, 1e-7, 5e-324, 1e21, 1.797e308, -1.797e308),
    *(2**31, 2**32, 2**53 - 1, 2**53, 2**63, -(2**63), 10**400),
]
TEXTS = ["a", "b", "c", "", " ", "é", "🦊", '"', "\\", "\n", "\0", "\x7f", "a/b~", "$ref", "</s>"]
JUNK = [None, True, False, -1, 1.5, "", "x", [], [[]], [None], {}, {"": {}}, ["a", 1]]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
FORMATS = ["date", "date-time", "time", "email", "uri", "uuid", "ipv6", "hostname", "binary"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/items", "#a", "#/$defs/a/0", "a"]
ATOMS = [
    *("a", "b", ".", "é", "[a-z]", "[^a]", r"\d", r"\W", r"\s", r"\p{L}", r"[\w-.]", r"[a[\]]"),
    *("{", "}", "]", "/", '"', r"\\", r"\/", r"\u0041", r"\ud83e\udd8a", r"\0", "[^]"),
]
ODD_ATOMS = [
    *("^", "$", r"\b", "(?=a)", "(?<!a)", r"\1", "[]", "[z-a]", "(", ")", "[", "\\", r"\ud800"),
    *(r"\p{Nothing}", "(?i)", "*", "[[:alpha:]]", r"[^\s\S]", r"\u{110000}"),
]
ITEMS = ['"a"', '"b"', '"ab"', '""', '"é🦊"', "[a-z]", '[^"]', ".", r'"\n\x00"', r"[\u0100-\u0200]"]
ODD_ITEMS = [
    *("[]", "[^]", "[z-a]", "[a-]", "[--a]", "[[]", r'"\ud800"', r'"\UFFFFFFFF"', r'"\q"', "<a>"),
    *("missing", "()", "(|)", "\\", '"', "[", "(", "{1}", "# a note\n", "\n|", "\0", "::="),
]
COSTLY_PATTERNS = ["a?", "(a|b)*a.", "(a*)*", "(", "[a-z]{9}", r"\p{L}*", "a|", "(a{1,99}){99}"]


def gbnf(random: Random) -> str:
    names = ["root", *(f"r-{at}" for at in range(random.randrange(4)))]
    is_recursive = random.random() < 0.4
    rules = []
    for at, name in enumerate(names):
        body = _alternatives(random, names if is_recursive else names[at + 1 :], 2)
        rules.append(f"{name} ::= {body}")
    if random.random() < 0.2:
        rules[0] += random.choice([" ", " | ", ' [ab] "c" ']) + "r0"
        rules += _huge_rules(random)
    text = random.choice(["\n", "\n", "\r\n", "\n\n# a note\n"]).join(rules)
    return _mutated(random, text) if random.random() < 0.15 else text


def _alternatives(random: Random, names: list[str], depth: int) -> str:
    def item() -> str:
        roll = random.random()
        if roll < 0.02:
            return random.choice(ODD_ITEMS)
        if roll < 0.2 and depth:
            return f"({_alternatives(random, names, depth - 1)}){_times(random)}"
        return random.choice(names if roll < 0.4 and names else ITEMS) + _times(random)

    sequences = [
        " ".join(item() for _ in range(random.randrange(4))) for _ in range(random.randint(1, 3))
    ]
    sequences[-1] = sequences[-1] or '""'  # Or the rule would run on into the next line.
    return random.choice([" | ", " |\n  ", "\n  | "]).join(sequences)


def _times(random: Random) -> str:
    if random.random() < 0.03:
        least, most = (random.choice([*SIZES, 2**31, 10**30]) for _ in range(2))
        return random.choice([f"{{{least}}}", f"{{{least},}}", f"{{{least},{most}}}", "*+?"])
    return random.choice(["", "", "", "", "?", "*", "+", "{2}", "{0,3}"])


def _huge_rules(random: Random) -> list[str]:
    """They begin at `r0`."""
    size, item = random.choice(SIZES), random.choice([*ITEMS, "r0"]) + _times(random)
    links = min(size, 3000)
    link = random.choice(["{0} {0}", '"a" {0}?', "{0} | {0} [ab]", "{0}{{9}}", "{0}* {0}*", "{0}"])
    chain = [f"r{at} ::= {link.format(f'r{at + 1}')}" for at in range(links)]
    return random.choice(
        [
            [f"r0 ::= {' '.join([item] * size)}"],
            [f"r0 ::= {' | '.join(f'{item} [{at}]' for at in range(links))}"],
            [f"r0 ::= {'(' * size}{item}{f'){_times(random)}' * size}"],
            [f'r0 ::= [ab]* "a" [ab]{{{size}}}'],
            ["r0 ::= r0 r0 r0 | r0 r0 | ."],
            [*chain, f"r{links} ::= {item}"],
        ]
    )


def _mutated(random: Random, text: str) -> str:
    at = random.randrange(len(text) + 1)
    inserted = random.choice(["", *TEXTS, *"()[]{}|*^-"])
    return text[:at] + inserted + text[at + random.choice([0, 1, 3, len(text)]) :]


def pattern(random: Random, depth: int = 2) -> str:
    def item() -> str:
        roll = random.random()
        if roll < 0.04:
            return random.choice(ODD_ATOMS)
        is_group = roll < 0.2 and depth
        return (f"({pattern(random, depth - 1)})" if is_group else random.choice(ATOMS)) + _times(
            random
        )

    branches = [
        "".join(item() for _ in range(random.randrange(4))) for _ in range(random.randint(1, 2))
    ]
    is_whole = depth == 2
    return "|".join(
        "^" * (is_whole and random.random() < 0.7)
        + each
        + "$" * (is_whole and random.random() < 0.7)
        for each in branches
    )


def schema(random: Random) -> object:
    root = _schema(random, 3)
    if not isinstance(root, dict):
        return root
    root = root | {"$defs": {name: _schema(random, 2) for name in "ab"}}  # It may be from JUNK.
    if random.random() < 0.1:
        root["$schema"] = f"http://json-schema.org/draft-0{random.choice('3467')}/schema#"
    if random.random() < 0.15:
        huge = _huge_schema(random)
        root["$defs"] |= huge.pop("$defs", {})
        root = random.choice([huge | {"$defs": root["$defs"]}, root | huge])
    return root


def _schema(random: Random, depth: int) -> object:
    if random.random() < 0.05:
        return random.choice([True, False, {}, {"not": {}}, random.choice(JUNK)])

    def inner() -> object:
        return _schema(random, depth - 1) if depth else {"type": random.choice(TYPES)}

    def several() -> list[object]:
        return [inner() for _ in range(random.randint(1, 3))]

    def keys() -> list[str]:
        return random.sample(TEXTS[:4] if random.random() < 0.8 else TEXTS, random.randrange(4))

    def number() -> object:
        return random.choice(NUMBERS)

    def count() -> object:
        return random.choice(NUMBERS + SIZES) if random.random() < 0.1 else random.randrange(4)

    def value() -> object:
        return random.choice(random.choice([TEXTS, NUMBERS, JUNK]))

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
    families = {
        "object": {
            "properties": lambda: {key: inner() for key in keys()},
            "required": keys,
            "patternProperties": lambda: {pattern(random): inner() for _ in keys()},
            **dict.fromkeys(["additionalProperties", "propertyNames"], inner),
            **dict.fromkeys(["minProperties", "maxProperties"], count),
        },
        "array": {
            "items": lambda: random.choice([inner, inner, several])(),
            "prefixItems": several,
            "uniqueItems": lambda: True,
            **dict.fromkeys(["minItems", "maxItems"], count),
        },
        "string": {
            "pattern": lambda: pattern(random),
            "format": lambda: random.choice(FORMATS),
            **dict.fromkeys(["minLength", "maxLength"], count),
        },
        "number": dict.fromkeys(bounds, number),
        "integer": dict.fromkeys(bounds, number),
        "": {
            "$ref": lambda: random.choice(REFERENCES[:3] if random.random() < 0.9 else REFERENCES),
            "enum": lambda: [value() for _ in range(random.randint(1, 4))],
            "type": lambda: random.sample(TYPES, 3),
            "const": value,
            **dict.fromkeys(["anyOf", "oneOf", "allOf"], several),
            **dict.fromkeys(["not", "if", "then"], inner),
            **dict.fromkeys(["$id", "$anchor", "nullable", "x-guidance"], value),
        },
    }
    kind = random.choice([*families, "object", "object", ""])
    made: dict[str, object] = {"type": kind} if kind and random.random() < 0.9 else {}
    for keyword, make in families[kind].items():
        if random.random() < (0.8 if keyword == "properties" else 0.3 if kind else 0.12):
            made[keyword] = random.choice(JUNK) if random.random() < 0.03 else make()
    return made


def _huge_schema(random: Random) -> dict[str, object]:
    size = random.choice(SIZES)
    names = [f"k{at}" for at in range(size)]
    leaf = {"type": random.choice(TYPES)}
    match random.randrange(8):
        case 0:
            return {"type": "string", "pattern": random.choice(COSTLY_PATTERNS) * size}
        case 1:
            required = names[: random.choice(SIZES)]
            return {
                "type": "object",
                "properties": dict.fromkeys(names, leaf),
                "required": required,
            }
        case 2:
            return {"enum": random.choice([names, [*range(size)], [{k: 1} for k in names]])}
        case 3:
            branches = [{"properties": {name: leaf}} for name in names[:13_000]]
            return {random.choice(["anyOf", "oneOf", "allOf"]): branches}
        case 4:
            return {
                "allOf": [{"anyOf": [{"required": [k]}, {"maxLength": 3}]} for k in names[:999]]
            }
        case 5:
            return {"const": random.choice(TEXTS) * size}
        case 6:
            for _ in range(min(size, 70)):
                leaf = random.choice(
                    [{"items": leaf}, {"anyOf": [leaf]}, {"properties": {"a": leaf}}]
                )
            return dict(leaf)
    keyword, links = random.choice(["allOf", "anyOf", "prefixItems"]), min(size, 13_000)
    chain = {f"k{at}": {keyword: [{"$ref": f"#/$defs/k{at + 1}"}] * 2} for at in range(links)}
    return {"$ref": "#/$defs/k0", "$defs": chain | {f"k{links}": leaf}}
