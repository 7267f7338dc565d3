"""Lets a model call a Python function, and prints each step."""

import argparse
from typing import Literal

import litert_lm as lm


def temperature(city: Literal["Oslo", "Paris", "Cairo"]) -> str:
    """Gives the temperature in a city now.

    Args:
        city: The city's name.
    """
    degrees = {"Oslo": 4, "Paris": 12, "Cairo": 27}[city]
    return f"It is {degrees} degrees Celsius in {city}."


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a path or a hub id")
args = parser.parse_args()

with lm.Engine(args.model) as engine, engine.create_conversation(tools=[temperature], max_output_tokens=100) as chat:
    # A model as small as the default must be made to call; a larger one decides for itself.
    chat.send_message("How warm is it in Cairo?", tool_choice="required")
    for message in chat.history:
        print(f"{message['role']}:", str(message) or message.tool_calls or list(message.contents))
