"""Perplexity of a text on our kernels and on stock, and how far their predictions differ.

Run it with `.venv/bin/python benchmarks/perplexity.py MODEL TEXT`. With `--reference`, the same
model in F16 says which of the two is nearer the truth.
"""

from contextlib import closing
from pathlib import Path

import click
import numpy as np

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.model import Feed
from spectune.runtime.sampling.logits import LogitRow
from spectune.tuner.loading.hardware import usable_cores

WINDOW_TOKENS = 512
PASS_TOKENS = 64
File = click.Path(exists=True, path_type=Path)


def log_probabilities(context: LlamaContext, tokens: list[int]) -> np.ndarray:
    context.keep(0, 0)
    rows = []
    for start in range(0, len(tokens), PASS_TOKENS):
        feed = tokens[start : start + PASS_TOKENS]
        for row in context.decode([Feed(0, feed, len(feed))])[0]:
            assert isinstance(row, LogitRow)
            shifted = row.logits.astype(np.float64) - row.logits.max()
            rows.append(shifted - np.log(np.exp(shifted).sum()))
    return np.array(rows)


@click.command()
@click.argument("model", type=File)
@click.argument("text", type=File)
@click.option("--reference", type=File)
@click.option("--windows", default=8, show_default=True, help=f"Of {WINDOW_TOKENS} tokens each.")
def main(model: Path, text: Path, reference: Path | None, windows: int) -> None:
    setups = {"own": (model, best_instruction_set()), "stock": (model, None)}
    if reference:
        setups["reference"] = (reference, None)
    contexts = {
        name: LlamaContext(
            Weights(path, instructions=instructions),
            size=WINDOW_TOKENS,
            threads=usable_cores(),
            flash_attention="on",
        )
        for name, (path, instructions) in setups.items()
    }
    with closing(contexts["own"]) as own:
        tokens = own.weights.vocabulary.tokenize(text.read_text(), add_special=False)
        losses, divergences = ({name: list[float]() for name in contexts} for _ in range(2))
        for start in range(0, len(tokens) - WINDOW_TOKENS, WINDOW_TOKENS)[:windows]:
            window = tokens[start : start + WINDOW_TOKENS + 1]
            rows = {name: log_probabilities(each, window[:-1]) for name, each in contexts.items()}
            truth = rows.get("reference", rows["stock"])
            for name, each in rows.items():
                losses[name] += list(-each[np.arange(WINDOW_TOKENS), window[1:]])
                divergences[name] += list((np.exp(truth) * (truth - each)).sum(axis=1))
    for name in contexts:
        perplexity, divergence = np.exp(np.mean(losses[name])), np.mean(divergences[name])
        print(f"{name}: perplexity {perplexity:.4f}, KL divergence {divergence:.5f}")
    gaps = np.subtract(losses["own"], losses["stock"])
    error = gaps.std() / np.sqrt(len(gaps))
    print(f"own over stock: {np.expm1(gaps.mean()):+.2%} ± {error:.2%}, on {len(gaps)} tokens")


if __name__ == "__main__":
    main()
