"""A quick, seeded share of what the fuzzer does."""

import random

import pytest

from tests.fuzz.mutations import EDIT, mutate_and_check, seeds


@pytest.mark.parametrize(("target", "count"), [("container", 80), ("graph", 80), ("operator", 1500)])
def test_a_damaged_file_runs_or_is_refused(target, count):
    generator, sound_files = random.Random(0), seeds(target, ("llama_int2c", "lfm2_int4b32_gpu"))
    recipes = [generator.randbytes(2 + EDIT.size * generator.randint(1, 2)) for _ in range(count)]
    assert {mutate_and_check(recipe, sound_files) for recipe in recipes} == {True, False}
