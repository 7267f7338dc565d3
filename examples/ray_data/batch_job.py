"""A batch job on Ray Data, with one engine in each worker. Needs: pip install "ray[data]"."""

import argparse

import ray

import litert_lm as lm


class Answer:
    def __init__(self, settings: lm.EngineSettings) -> None:
        self.engine = lm.Engine(settings)

    def __call__(self, batch: dict) -> dict:
        answers = self.engine.generate(batch["prompt"].tolist(), max_output_tokens=24)
        return {"prompt": batch["prompt"], "answer": [str(answer) for answer in answers]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    settings = lm.EngineSettings.create_default(lm.ModelAssets(args.model))
    settings.main_executor_settings.max_num_tokens = 256
    countries = ["France", "Japan", "Egypt", "Peru", "Kenya", "Norway", "India", "Canada"]
    prompts = ray.data.from_items([{"prompt": f"What is the capital of {country}?"} for country in countries])
    answers = prompts.map_batches(
        Answer,
        fn_constructor_args=(settings,),
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
    )
    for row in answers.take_all():
        print(row["prompt"], row["answer"])
