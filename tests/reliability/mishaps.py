"""Things that happen to a process: python -m tests.reliability.mishaps MODEL BACKEND. It prints "survived"."""

import _thread
import os
import sys
import threading
import warnings

import litert_lm as lm

model, backend = sys.argv[1], getattr(lm.Backend, sys.argv[2].upper())()
lm.set_min_log_severity(lm.LogSeverity.ERROR)  # a software adapter would give a warning
ENDLESS = lm.SessionConfig(stop_token_ids=[])


def raises(kind, action):
    try:
        action()
    except kind:
        return True
    return False


def check(engine):
    assert engine.generate("Hello", max_output_tokens=6) == expected


def live_stream(engine):
    stream = engine.generate_async("Go on", ENDLESS)
    next(stream)
    return stream


def drop_streams(engine):
    for _ in range(3):
        live_stream(engine)


def leave_and_cancel_replies(engine):
    with engine.create_conversation(max_output_tokens=4) as chat:
        next(chat.send_message_async("a"))
        next(stream := chat.send_message_async("b"))
        (canceller := threading.Thread(target=chat.cancel_process)).start()
        canceller.join()
        assert stream.finish_reason == "cancelled"
        assert chat.send_message("c").finish_reason != "cancelled" and len(chat.history) == 6
    assert raises(lm.ClosedError, lambda: chat.send_message("d"))


def press_ctrl_c(engine):
    def work():
        threading.Timer(delay, _thread.interrupt_main).start()
        while True:
            engine.generate(["Go on", "And on"], ENDLESS)

    for delay in (0.003, 0.011, 0.029, 0.05):  # noqa: B007
        assert raises(KeyboardInterrupt, work)
        check(engine)


def send_odd_text(engine):
    assert raises(lm.InvalidArgumentError, lambda: engine.generate("a\ud800"))
    counts = [engine.generate(text, max_output_tokens=1).prompt_token_count for text in ("ab", "a\0b")]
    assert counts[0] < counts[1]


def overfill(engine):
    assert raises(lm.ContextLengthError, lambda: engine.generate("word " * 200))
    reply = engine.generate("Go on", ENDLESS)
    assert reply.finish_reason == "context" and reply.prompt_token_count + len(reply.token_ids) == 64


def fork(engine):
    stream = live_stream(engine)
    with warnings.catch_warnings(action="ignore"):  # newer Pythons warn about forking with threads
        child = os.fork()
    if not child:
        refused = raises(lm.ClosedError, lambda: list(stream)) and raises(lm.ClosedError, engine.create_session)
        engine.close()
        os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0
    list(stream)


engine = lm.Engine(model, backend, 64)
expected = engine.generate("Hello", max_output_tokens=6)
for mishap in [drop_streams, leave_and_cancel_replies, press_ctrl_c, send_odd_text, overfill] + [fork] * hasattr(
    os, "fork"
):
    mishap(engine)
    check(engine)

stream = live_stream(engine)
next(reply := engine.create_conversation().send_message_async("a"))
closer = threading.Thread(target=engine.close)
closer.start()
closer.join()
assert raises(lm.ClosedError, lambda: list(stream)) and raises(lm.ClosedError, lambda: list(reply))

# The process ends with an open engine and unfinished streams.
engine = lm.Engine(model, backend, 64)
check(engine)
stream = live_stream(engine)
next(reply := engine.create_conversation().send_message_async("a"))
print("survived")
