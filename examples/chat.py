"""Chats with a model in the terminal. Ctrl-C ends a reply, and Ctrl-D ends the chat."""

import argparse
import sys

import litert_lm as lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a path or a hub id")
parser.add_argument("--system", help="the system message")
args = parser.parse_args()

with lm.Engine(args.model) as engine, engine.create_conversation(system_message=args.system) as chat:
    print("> ", end="", flush=True)
    for line in sys.stdin:
        try:
            for chunk in chat.send_message_async(line.strip()):
                print(chunk, end="", flush=True)
        except KeyboardInterrupt:
            pass  # the conversation keeps the reply so far
        except lm.ContextLengthError as error:
            print(error, end="")
        print("\n> ", end="", flush=True)
    print()
