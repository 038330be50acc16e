"""How long it takes to find a saved conversation among few and among many.

Run it with `.venv/bin/python benchmarks/saved_conversations.py`. The conversations are an agent's:
8,000 tokens that all share, and 2,000 of their own. Their blocks are left out, since a search reads
none.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from passes import spread

from spectune.runtime.kvcache.blocks import blocks_of
from spectune.runtime.kvcache.conversation import Conversation, Origin
from spectune.tuner.conversations.folder import Folder
from spectune.tuner.conversations.identity import Identity
from spectune.tuner.conversations.store import ConversationStore

COUNTS = (10, 1000)
ROUNDS = 100
OWNER = "key"


def random_tokens(seed: int, count: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(seed).integers(50_000, size=count).tolist()
    return tokens


def text(number: int) -> list[int]:
    return random_tokens(0, 8000) + random_tokens(1 + number, 2000)


def wait_for_writes(store: ConversationStore) -> None:
    store.writer.submit(int).result()


def filled_store(root: Path, count: int) -> ConversationStore:
    store = ConversationStore(Folder(root, 2**40), Identity("model", ""))
    for number in range(count):
        tokens = text(number)
        origin = Origin(OWNER, len(tokens))
        blocks = blocks_of(OWNER, tokens)
        store.write_conversation(Conversation(origin, tokens, blocks, bytearray(), 0, [], {}))
        wait_for_writes(store)
    return store


def milliseconds_to_find(store: ConversationStore, tokens: list[int]) -> float:
    started = time.perf_counter()
    found = store.find(OWNER, tokens, 1).result()
    seconds = time.perf_counter() - started
    assert found
    assert found.tokens == tokens
    wait_for_writes(store)
    return 1000 * seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stores = {}
        resident_mib = {}
        for count in COUNTS:
            stores[count] = filled_store(Path(scratch, str(count)), count)
            resident_mib[count] = psutil.Process().memory_info().rss / 2**20
        times: dict[int, list[float]] = {count: [] for count in COUNTS}
        for number in range(ROUNDS):
            for count, store in stores.items():
                times[count].append(milliseconds_to_find(store, text(7 * number % count)))
    print("conversations | milliseconds to find one, with quartiles | MiB resident once written")
    for count in COUNTS:
        print(count, spread(np.array(times[count])), f"{resident_mib[count]:.1f}", sep=" | ")


if __name__ == "__main__":
    main()
