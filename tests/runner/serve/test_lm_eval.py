"""lm-eval's own client against `zoo serve`, and its transformers back end, on small tasks."""

import json

import pytest
from support.serving import KEY, in_a_process

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Rome", "Paris"], "answer": 1},
    {"question": "Which animal barks?", "choices": ["A dog", "A cat", "A café"], "answer": 0},
    {"question": "What is 17 times 23?", "choices": ["381", "391", "401"], "answer": 1},
    {"question": "Which is heavier?", "choices": ["A feather", "A lorry"], "answer": 1},
]
ASK = "Question: {{question}}\nAnswer:"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": ASK,
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": ASK + " {{choices | join(', or ')}}.",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": ASK,
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def flat(value):
    return [x for item in value for x in flat(item)] if isinstance(value, list | tuple) else [value]


@pytest.mark.slow
@pytest.mark.hub
def test_lm_eval_gets_the_scores_of_its_transformers_back_end(tmp_path, monkeypatch, platform):
    lm_eval = pytest.importorskip("lm_eval", reason="pip install 'lm-eval[api]' accelerate")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (data := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    for name, task in TASKS.items():  # JSON is YAML too
        dataset = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **dataset, **task}))

    def evaluate(back_end, **arguments):
        from lm_eval.tasks import TaskManager

        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        found = lm_eval.simple_evaluate(
            back_end, arguments, [*TASKS], task_manager=tasks, bootstrap_iters=0, device="cpu"
        )
        scores = {
            (name, metric["metric"]): found["results"][name][f"{metric['metric']},none"]
            for name, task in TASKS.items()
            for metric in task["metric_list"]
        }
        return scores, flat([one["resps"] for name in TASKS for one in found["samples"][name]])

    expected_scores, expected_answers = evaluate("hf", pretrained=SMOLLM2, dtype="float32")
    with in_a_process("smollm2-135m", "--dtype", "float32", "--platform", platform) as (_, client):
        url = f"{client.url}/v1/completions"
        scores, answers = evaluate(
            "local-completions", model="smollm2-135m", tokenizer=SMOLLM2, base_url=url
        )
    assert scores == pytest.approx(expected_scores, rel=1e-4)
    assert answers == pytest.approx(expected_answers, abs=1e-3)
