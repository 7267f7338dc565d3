"""A quick, seeded share of what the fuzzer does."""

import itertools
import random

import pytest

from litert_lm.loading.tflite import arithmetic, movement
from tests.fuzz.mutations import EDIT, check, mutate_and_check, one_op_decoder, seeds
from tests.support import tflite as tf
from tests.support.scoring import THOROUGH
from tests.support.tflite_cases import CASES


@pytest.mark.parametrize(("target", "count"), [("container", 50), ("graph", 50), ("operator", 1000)])
def test_a_damaged_file_runs_or_is_refused(target, count):
    generator, sound_files = random.Random(0), seeds(target, ("llama_int2c", "lfm2_int4b32_gpu"))
    recipes = [generator.randbytes(2 + EDIT.size * generator.randint(1, 2)) for _ in range(count)]
    assert {mutate_and_check(recipe, sound_files) for recipe in recipes} == {True, False}


def test_an_op_with_another_ops_operands_runs_or_is_refused():
    pairs = list(itertools.product(arithmetic.OPERATORS | movement.OPERATORS, CASES))
    pairs = pairs if THOROUGH else random.Random(0).sample(pairs, 600)
    decoders = (one_op_decoder(name, *case[1:]) for name, case in pairs)
    assert {check(tf.litertlm([tf.tokenizer_section("{}"), *decoder], 16)) for decoder in decoders} == {True, False}
