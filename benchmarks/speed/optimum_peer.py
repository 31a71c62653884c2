"""Run by another environment's Python, as Optimum needs transformers 4. Reads texts, and prints seconds, as JSON."""

import json
import sys
import time
from typing import Any

import torch
from onnxruntime import SessionOptions
from optimum.intel import OVModelForFeatureExtraction
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer


def fastest_loop(model: Any, tokenizer: Any, texts: list[str]) -> float:
    times = []
    for sample, size in [(texts[:2], 2), *[(texts, 2), (texts, 8)] * int(sys.argv[2])]:
        began = time.perf_counter()
        rows = sorted(tokenizer(sample).input_ids, key=len)
        for start in range(0, len(rows), size):
            batch = tokenizer.pad({"input_ids": rows[start : start + size]}, return_tensors="pt")
            model(**batch, token_type_ids=torch.zeros_like(batch["input_ids"]))
        times.append(time.perf_counter() - began)
    return min(times[1:])


def main() -> None:
    backbone, texts = sys.argv[1], json.load(sys.stdin)
    # OpenVINO would otherwise choose bfloat16 where the processor has it.
    exact = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}}
    session = SessionOptions()
    session.intra_op_num_threads = torch.get_num_threads()
    models = {
        "Optimum, ONNX Runtime": ORTModelForFeatureExtraction.from_pretrained(
            backbone, export=True, session_options=session
        ),
        "Optimum, OpenVINO": OVModelForFeatureExtraction.from_pretrained(backbone, export=True, **exact),
    }
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    print(json.dumps({name: fastest_loop(model, tokenizer, texts) for name, model in models.items()}))


if __name__ == "__main__":
    main()
