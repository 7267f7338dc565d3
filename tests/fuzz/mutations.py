"""Damages .litertlm files. Each must load and run, or be refused with one of the library's errors.

An input chooses a sound file and lists edits to it. Edits land only on bytes that loading reads, not on weights.
"""

import contextlib
import functools
import math
import struct
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.loading.litertlm import read_litertlm
from litert_lm.loading.litertlm.container import Container, Kind
from litert_lm.loading.litertlm.description import describe
from litert_lm.loading.litertlm.metadata import tokenizer_json
from litert_lm.loading.model import GraphOptions
from litert_lm.loading.tflite import flatbuffer
from tests.support import mobile_gemma
from tests.support import tflite as tf
from tests.support.models import ARCHIVE
from tests.support.tflite_cases import CASES, Given

SOURCES = ("llama_int2c", "gemma3_int4b32_gpu_ring", "qwen3_5_int8", "lfm2_int4b32_gpu", "llama_wo_int4")
EDIT = struct.Struct("<IBB")  # which place, how, and with what
_MAX_RUN_ELEMENTS = 2**22


def load(data, options=GraphOptions(max_num_tokens=40)):  # noqa: B008
    return read_litertlm(memoryview(data), Path("fuzzed.litertlm")).load_graph(options)


def check(data, lift=True):
    """Whether the file loaded."""
    with contextlib.suppress(ModelFormatError, UnsupportedModelError):
        container = Container(memoryview(data))
        describe(container)
        tokenizer_json(container.find(Kind.TOKENIZER_JSON) or tf.tokenizer_section("{}"))
    try:
        graph = load(data, GraphOptions(max_num_tokens=40, lift=lift))
    except (ModelFormatError, UnsupportedModelError):
        return False
    if sum(value.size for value in graph.values) < _MAX_RUN_ELEMENTS:
        with np.errstate(all="ignore"):
            executor = CpuExecutor(graph, ExecutorOptions(2, release_file_pages=False))
        for position in range(2):
            executor.forward([Span(0, position, [3])], logits=True)
    return True


def _address(view):
    return np.frombuffer(view, np.uint8).ctypes.data


def places_read(data):
    """The scalars, offsets and short vectors that loading reads."""
    places, read, vector, base = set(), flatbuffer._read, flatbuffer.Table._vector, _address(data)

    def noting_read(layout, view, at):
        places.update(_address(view) - base + at + np.arange(layout.size))
        return read(layout, view, at)

    def noting_vector(table, field, item_size):
        start, count = vector(table, field, item_size)
        if count * item_size <= 48:
            places.update(_address(table._data) - base + start + np.arange(count * item_size))
        return start, count

    with (
        mock.patch.object(flatbuffer, "_read", noting_read),
        mock.patch.object(flatbuffer.Table, "_vector", noting_vector),
    ):
        load(data)
    return np.array(sorted(places))


def one_op_decoder(name, operands, options, expected):
    g = tf.Subgraph()
    g.input("mask", tf.Tensor((1, 2)))
    g.outputs["cache"] = g.input("cache", tf.Tensor((2,)))
    operands = [g.reshape(tf.constant(x.array), *x.array.shape) if isinstance(x, Given) else x for x in operands]
    results = [tf.constant(array).like() for array in (expected if isinstance(expected, list) else [expected])]
    result = g.op(name, operands, results, options)[0]
    g.outputs["logits"] = g.reshape(g.op("CAST", [result], tf.Tensor(result.shape)), math.prod(result.shape))
    return [tf.graph_section(tf.tflite({"decode": g}))]


@functools.cache
def seeds(target, sources=SOURCES):
    """Sound files, each with the places to edit."""
    tokenizer, found = tf.tokenizer_section("{}"), []
    if target == "operator":
        listings = [one_op_decoder(*case) for case in CASES]
    else:
        with tarfile.open(ARCHIVE) as archive:
            members = (member for member in archive if member.name.removesuffix(".litertlm") in sources)
            listings = [Container(memoryview(archive.extractfile(member).read())).sections for member in members]
        listings.append(mobile_gemma.sections(tokenizer))
    for sections in listings:
        data = tf.litertlm(tf.replaced([tokenizer, *sections], tokenizer), 16)
        places, first_graph = places_read(data), data.index(b"TFL3") - 4
        container = np.r_[:32, places[places < first_graph], 2048:first_graph]
        found.append((data, container if target == "container" else places[places >= first_graph]))
    return found


def mutate_and_check(recipe, sound_files):
    if len(recipe) < 2:
        return None
    sound, places = sound_files[recipe[0] % len(sound_files)]
    data, edits = bytearray(sound), recipe[2:][: 8 * EDIT.size]
    for which, how, byte in EDIT.iter_unpack(edits[: len(edits) - len(edits) % EDIT.size]):
        at = int(places[which % len(places)])
        if how % 4 == 0:
            data[at] = byte
        elif how % 4 == 1:
            data[at] = (data[at] + byte % 9 - 4) % 256
        else:  # a whole small or extreme number
            number = byte % 12 - 2 if how % 4 == 2 else [2**31 - 1, -(2**31), 2**16, 2**24, byte][byte % 5]
            struct.pack_into("<i", data, min(at - at % 4, len(data) - 4), number)
    return check(bytes(data), lift=recipe[1] % 4 > 0)
