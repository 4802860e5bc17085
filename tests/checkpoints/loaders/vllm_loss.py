"""Write vLLM's mean loss on the token ids in a JSON file. This runs in vLLM's own environment.

Usage: python vllm_loss.py MODEL TOKENS.json RESULT.json
"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(folder, tokens_path, result_path):
    tokens = json.loads(Path(tokens_path).read_text())
    model = LLM(
        folder,
        dtype="bfloat16",
        max_model_len=len(tokens) + 1,
        max_num_seqs=1,
        enforce_eager=True,
        skip_tokenizer_init=True,
    )
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = model.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
    losses = [-found[token].logprob for token, found in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
    Path(result_path).write_text(json.dumps(sum(losses) / len(losses)))


if __name__ == "__main__":
    main(*sys.argv[1:])
