"""The parts that bound a request's work, without a daemon."""

import asyncio
import itertools
import json
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from spectune.runtime.errors import RequestError
from spectune.runtime.request import Request
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.server.api.http import parsing
from spectune.tuner.server.api.http.background import Background, lane_of
from spectune.tuner.server.api.http.frontend import RequestHandle
from spectune.tuner.server.api.protocols.anthropic import MessagesBody
from spectune.tuner.server.api.protocols.chat import ChatBody
from spectune.tuner.server.api.protocols.infill import InfillBody
from spectune.tuner.server.api.protocols.native import NativeBody
from spectune.tuner.server.api.protocols.responses import ResponsesBody
from spectune.tuner.server.api.protocols.text import TextBody
from spectune.tuner.server.api.routes.tokens import DetokenizeBody, TokenizeBody
from spectune.tuner.server.job import Reply
from spectune.tuner.server.job_queue import JobQueue

texts = st.text('a"\\,[{é', max_size=6)
documents = st.recursive(
    st.none() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(texts, inner, max_size=5),
)


def within(value):
    yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from within(each)


@given(documents, st.integers(1, 9))
def test_values_are_counted_however_the_json_is_cut_and_never_inside_strings(document, size):
    tally = parsing.Tally(10**6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_SLICE_BYTES", size)
        tally.count(json.dumps(document).encode())
    containers = [each for each in within(document) if isinstance(each, dict | list)]
    assert tally.containers == len(containers)
    assert tally.values == sum(max(1, len(each)) for each in containers)


@given(documents, st.integers(1, 4))
def test_json_written_in_pieces_is_the_json_written_whole(document, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_SLICE_ITEMS", size)
        assert b"".join(parsing.json_pieces(document)) == to_json(document, inf_nan_mode="null")


@pytest.mark.parametrize(
    "shape",
    [
        *(ChatBody, MessagesBody, ResponsesBody, TextBody),
        *(NativeBody, InfillBody, TokenizeBody, DetokenizeBody),
    ],
)
def test_every_list_and_mapping_of_a_body_stops_at_its_first_wrong_item(shape):
    schemas = [each for each in within(shape.__pydantic_core_schema__) if isinstance(each, dict)]
    kinds = ["list", "tuple", "set", "dict"]
    typed = [
        each
        for each in schemas
        if each.get("type") in kinds
        and each.get("items_schema", each.get("values_schema")) not in (None, {"type": "any"})
        and each.get("max_length", 99) > 32
    ]
    assert typed
    assert [each for each in typed if not each.get("fail_fast")] == []


def spin():
    for _ in checked(itertools.count()):
        pass


def test_work_past_its_time_is_refused():
    with pytest.raises(RequestError, match=r"took over 0\.05 seconds"):
        asyncio.run(Background(lambda: True).run(lane_of(0), spin, 0.05))


def test_cancelled_work_ends_and_what_waited_behind_it_never_starts():
    async def main():
        background, lane, started = Background(lambda: False), lane_of(2**24), []
        began = threading.Event()

        def work():
            started.append(began.set())
            spin()

        tasks = [asyncio.create_task(background.run(lane, work, 1000)) for _ in range(6)]
        await asyncio.to_thread(began.wait)
        for task in tasks:
            task.cancel()
        return await asyncio.wait_for(background.run(lane, lambda: len(started)), 120)

    assert asyncio.run(main()) == 1


def test_a_reply_that_is_held_for_others_leaves_though_none_follows():
    async def main():
        handle = RequestHandle(SimpleNamespace(waiting=JobQueue()), shows_progress=False)
        handle.add(Request((1,)))
        replies, texts = handle.replies(), []
        for text in "abc":
            handle.job.send(Reply(text))
            texts.append((await anext(replies))[1])
        return texts

    assert asyncio.run(main()) == [Reply(text) for text in "abc"]
