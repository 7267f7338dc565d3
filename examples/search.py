"""Ranks a few sentences by how near their meaning is to a query's."""

import argparse

import numpy as np

import litert_lm as lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", default="How do I look after a pet?")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
args = parser.parse_args()

documents = [
    "The train to Lyon leaves at nine.",
    "Puppies need a walk twice a day.",
    "Knead the dough until it is smooth.",
    "Interest rates fell again in March.",
]
with lm.EmbeddingEngine(args.model) as engine:
    texts = [engine.prompts.get("query", "") + args.query]
    texts += [engine.prompts.get("document", "") + document for document in documents]
    responses = engine.compute_embedding_batch(texts, lm.EmbeddingOptions(normalize=True))

query, *vectors = (np.array(response.embedding) for response in responses)
for similarity, document in sorted(zip(np.stack(vectors) @ query, documents, strict=True), reverse=True):
    print(f"{similarity:6.3f}  {document}")
