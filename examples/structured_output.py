"""Extracts a record from a sentence, as JSON that is sure to match a schema."""

import argparse
import json

import litert_lm as lm

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "field": {"enum": ["mathematics", "music", "medicine"]},
    },
    "required": ["name", "born", "field"],
    "additionalProperties": False,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a path or a hub id")
args = parser.parse_args()

with lm.Engine(args.model) as engine, engine.create_conversation() as chat:
    reply = chat.send_message(
        "Give the name, year of birth and field as JSON: The mathematician Ada Lovelace was born in 1815.",
        response_format=lm.ResponseFormat.json(PERSON),
    )
    print(json.loads(str(reply)))
