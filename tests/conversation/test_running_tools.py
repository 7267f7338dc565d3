"""Tools beside threads, event loops and cancels. A deadlock here shows as a TimeoutError."""

import asyncio
import collections
import contextvars
import decimal
import email
import functools
import pathlib
import sys
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import pytest

import litert_lm as lm
from tests.conversation.test_tools import call, results

CANCELLED = "Error: the call was cancelled"


def without_hanging(test):
    @functools.wraps(test)
    def guarded(*arguments, **keywords):
        outcome = Future()

        def run():
            try:
                outcome.set_result(test(*arguments, **keywords))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        outcome.result(60)

    return guarded


async def read(stream):
    return "".join([str(chunk) async for chunk in stream])


SENDERS = {
    "blocking": lambda chat: str(chat.send_message("q")),
    "async": lambda chat: asyncio.run(read(chat.send_message_async("q"))),
}


@pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)
@without_hanging
def test_an_async_tool_may_do_what_a_plain_one_may(puppet, send):
    user = contextvars.ContextVar("user")

    async def who():
        return user.get()

    async def ask():
        return chat.send_message("inner")

    async def leave():
        chat.cancel_process()
        return len(chat.history)

    user.set("alice")
    puppet.says(call("who") + call("ask") + call("leave"))
    chat = puppet.chat(tools=[who, ask, leave])
    send(chat)
    name, refusal, length = results(chat)
    assert name == "alice" and "Use a clone" in refusal and length in (2, CANCELLED)


@without_hanging
def test_under_async_for_a_tool_runs_on_the_readers_loop(puppet):
    async def is_there():
        return asyncio.get_running_loop() is loops[0]

    async def main():
        loops.append(asyncio.get_running_loop())
        return await read(chat.send_message_async("q"))

    puppet.says(call("is_there"), "ok")
    chat, loops = puppet.chat(tools=[is_there]), []
    assert (asyncio.run(main()), results(chat)) == ("ok", [True])


@pytest.mark.parametrize("cancels_first", [True, False])
@without_hanging
def test_the_loop_may_send_again_while_a_tool_waits_on_it(puppet, cancels_first, monkeypatch):
    monkeypatch.setattr("litert_lm.conversation.stream._SECONDS_TO_LEAVE_A_TOOL", 30)  # whatever the machine's load

    async def wait():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def main():
        reader = asyncio.create_task(read(chat.send_message_async("q")))
        await began.wait()
        if cancels_first:
            reader.cancel()
            await asyncio.wait([reader])
            assert results(chat.clone()) == [CANCELLED]
        reply = chat.send_message("r")
        await ended.wait()
        return str(reply)

    puppet.says(call("wait"), "ok")
    chat, began, ended = puppet.chat(tools=[wait]), asyncio.Event(), asyncio.Event()
    assert (asyncio.run(main()), results(chat)) == ("ok", [CANCELLED])


@without_hanging
def test_a_slow_tool_holds_up_neither_a_cancel_nor_the_history(puppet):
    def slow():
        began.set()
        return may_end.wait()

    puppet.says(call("slow"))
    chat, began, may_end = puppet.chat(tools=[slow]), threading.Event(), threading.Event()
    stream = chat.send_message_async("q")
    (reader := threading.Thread(target=list, args=[stream], daemon=True)).start()
    began.wait()
    stream.close()
    assert [message["role"] for message in chat.history] == ["user", "assistant"]
    assert stream.finish_reason == "cancelled"
    may_end.set()
    reader.join()
    assert results(chat) == [True] and stream.finish_reason == "cancelled"


@without_hanging
def test_a_reader_takes_none_of_the_loops_threads(puppet):
    async def offload():
        return await asyncio.to_thread(int)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await read(puppet.chat(tools=[offload]).send_message_async("q"))

    puppet.says(call("offload"), "ok")
    assert asyncio.run(main()) == "ok"


@without_hanging
def test_an_ended_stream_does_not_wait_for_a_later_replys_tool(puppet):
    async def wait():
        began.set()
        return await may_end.wait()

    async def main():
        await read(ended := chat.send_message_async("q"))
        reader = asyncio.create_task(read(chat.send_message_async("r")))
        await began.wait()
        assert list(ended) == []
        ended.close()
        may_end.set()
        return await reader

    puppet.says("a", call("wait"), "ok")
    chat, began, may_end = puppet.chat(tools=[wait]), asyncio.Event(), asyncio.Event()
    assert (asyncio.run(main()), results(chat)) == ("ok", [True])


@without_hanging
def test_a_tool_on_a_loop_that_has_stopped_is_given_up(puppet):
    async def stop_the_loop():
        loop.stop()
        await asyncio.Event().wait()

    puppet.says(call("stop_the_loop"), "ok")
    chat, loop = puppet.chat(tools=[stop_the_loop]), asyncio.new_event_loop()
    reader = loop.create_task(read(chat.send_message_async("q")))
    loop.run_forever()
    while not results(chat):
        threading.Event().wait(0.05)
    assert (loop.run_until_complete(reader), results(chat)) == ("ok", [CANCELLED])
    loop.close()


@without_hanging
def test_a_cancelled_async_tool_cleans_up_before_the_reply_ends(puppet):
    async def wait():
        try:
            chat.cancel_process()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    async def leave():
        sys.exit(3)

    puppet.says(call("wait"), call("leave"))
    chat, cleaned = puppet.chat(tools=[wait, leave]), []
    assert chat.send_message("q").finish_reason == "cancelled" and cleaned
    with pytest.raises(SystemExit):
        chat.send_message("r")


@pytest.mark.parametrize(("cancelled_in", "expected"), [("approval", CANCELLED), ("tool", "PAID")])
def test_a_cancel_under_an_async_handler_records_what_happened(puppet, cancelled_in, expected):
    class Handler(lm.ToolEventHandler):
        async def approve_tool_call(self, tool_call):
            if cancelled_in == "approval":
                chat.cancel_process()
                await asyncio.Event().wait()
            return True

        async def process_tool_response(self, tool_response):
            await asyncio.sleep(0.05)
            return tool_response.upper()

    def pay():
        chat.cancel_process()
        return "paid"

    puppet.says(call("pay"))
    chat = puppet.chat(tools=[pay], tool_event_handler=Handler())
    assert (chat.send_message("q").finish_reason, results(chat)) == ("cancelled", [expected])


def test_no_tool_begins_after_a_cancel(puppet):
    def stop():
        runs.append(chat.cancel_process())

    puppet.says(call("stop") + call("stop"))
    chat, runs = puppet.chat(tools=[stop]), []
    assert chat.send_message("q").finish_reason == "cancelled"
    assert len(runs) == 1 and results(chat) == [None, CANCELLED]


@pytest.mark.parametrize("closes_engine", [True, False])
def test_no_tool_begins_after_a_close(puppet, closes_engine):
    def stop():
        runs.append((puppet.engine if closes_engine else chat).close())

    puppet.says(call("stop") + call("stop"))
    chat, runs = puppet.chat(tools=[stop]), []
    with pytest.raises(RuntimeError, match="closed"):
        chat.send_message("q")
    assert len(runs) == 1 and results(chat) == [None, CANCELLED]


class Point(NamedTuple):
    x: int
    y: int = 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a/b", pathlib.Path("a/b")),
        (1.1, decimal.Decimal("1.1")),
        ("0" * 32, uuid.UUID(int=0)),
        ("é", "é".encode()),
        ({"x": "3"}, Point(3)),
    ],
)
def test_an_argument_has_its_annotated_type(puppet, given, expected):
    def take(value):
        taken.append(value)

    take.__annotations__, taken = {"value": type(expected)}, []
    puppet.says(call("take", value=given), "ok")
    puppet.chat(tools=[take]).send_message("q")
    assert taken == [expected] and type(taken[0]) is type(expected)


def failing_generator():
    yield 1
    raise OSError("no disk")


async def counting():
    yield 1
    yield 2


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (failing_generator, "Error: no disk"),
        (counting, [1, 2]),
        (lambda: [{"a": 1}.values(), collections.deque("b"), range(2)], [[1], ["b"], [0, 1]]),
        (lambda: [email.message_from_string("To: a\n\nb"), bytearray(b"c")], ["To: a\n\nb", "c"]),
        (lambda: {"file": "caf\udce9"}, {"file": "caf?"}),
    ],
)
def test_any_result_reaches_the_model(puppet, make, expected):
    def give():
        return make()

    puppet.says(call("give"), "ok")
    chat = puppet.chat(tools=[give])
    assert (str(chat.send_message("q")), results(chat)) == ("ok", [expected])
