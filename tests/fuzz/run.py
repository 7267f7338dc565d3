"""Coverage-guided fuzzing of the .litertlm container, a whole TFLite graph, or single ops. It needs atheris.

python -m tests.fuzz.run container|graph|operator -max_total_time=600
"""

import sys

import atheris

with atheris.instrument_imports(include=["litert_lm"]):
    from tests.fuzz.mutations import mutate_and_check, seeds

if __name__ == "__main__":
    sound_files = seeds(sys.argv.pop(1))
    options = [sys.argv[0], "-len_control=0", "-max_len=50", "-timeout=20", *sys.argv[1:]]
    atheris.Setup(options, lambda recipe: mutate_and_check(recipe, sound_files))
    atheris.Fuzz()
