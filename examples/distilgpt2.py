"""Generate text with distilgpt2, on two workers that are each too small to hold it.

The workers read their own layers from the published safetensors file. It needs
`pip install huggingface_hub tokenizers`, and downloads about 350 MB once.
"""

import argparse
import itertools
import math

import numpy as np

import afield as af

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, POSITIONS, END_OF_TEXT = 6, 12, 1024, 50256
# The weights take 312 MiB. The first worker has the embeddings, half of that, and so fewer layers.
MEMORY_LIMIT = "256MiB"
LAYERS_ON_FIRST = 2
PARTS = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


class GPT2:
    """Array API code: `xp` is afield or NumPy, and `read(name, device)` gives a weight."""

    def __init__(self, xp, read, first, second):
        def pair(name, device):
            return [read(f"transformer.{name}.{kind}", device) for kind in ("weight", "bias")]

        self.xp = xp
        self.words = read("transformer.wte.weight", first)
        self.positions = read("transformer.wpe.weight", first)
        self.final_norm = pair("ln_f", first)
        self.layers = [
            {
                part: pair(f"h.{n}.{part}", first if n < LAYERS_ON_FIRST else second)
                for part in PARTS
            }
            for n in range(LAYERS)
        ]

    def generate(self, tokens):
        """The likeliest next token, again and again, until the model's context is full."""
        xp, home = self.xp, self.words.device
        caches, seen = [[] for _ in self.layers], 0
        while seen + len(tokens) < POSITIONS:
            x = xp.take(self.words, xp.asarray(tokens, device=home), axis=0)
            x = x + self.positions[seen : seen + len(tokens)]
            for layer, cache in zip(self.layers, caches, strict=True):
                x = x.to_device(layer["ln_1"][0].device)
                x = x + self.attend(self.norm(x, *layer["ln_1"]), layer, cache)
                hidden = self.gelu(affine(self.norm(x, *layer["ln_2"]), *layer["mlp.c_fc"]))
                x = x + affine(hidden, *layer["mlp.c_proj"])
            last = self.norm(x[-1].to_device(home), *self.final_norm)
            seen, tokens = seen + len(tokens), [int(xp.argmax(self.words @ last))]
            yield tokens[0]

    def attend(self, x, layer, cache):
        """`cache` holds the keys and values of the earlier tokens, on the layer's own device."""
        xp, count = self.xp, len(x)
        mixed = affine(x, *layer["attn.c_attn"]).reshape(count, 3, HEADS, -1)
        queries, *new = xp.permute_dims(mixed, (1, 2, 0, 3))
        if cache:
            new = [xp.concat(both, axis=1) for both in zip(cache, new, strict=True)]
        keys, values = cache[:] = new
        scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
        if count > 1:
            future = xp.full(scores.shape[1:], -xp.inf, dtype=x.dtype, device=x.device)
            scores = scores + xp.triu(future, k=1 + keys.shape[1] - count)
        shares = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
        heads = shares / xp.sum(shares, axis=-1, keepdims=True) @ values
        return affine(xp.permute_dims(heads, (1, 0, 2)).reshape(count, -1), *layer["attn.c_proj"])

    def norm(self, x, scale, shift):
        xp = self.xp
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        variance = xp.mean(centred * centred, axis=-1, keepdims=True)
        return centred / xp.sqrt(variance + 1e-5) * scale + shift

    def gelu(self, x):
        return 0.5 * x * (1 + self.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def affine(x, weight, bias):
    return x @ weight + bias


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, name)


def on_workers(first, second):
    path = download("model.safetensors")
    return GPT2(af, lambda name, device: af.read(path, name=name, device=device), first, second)


def on_numpy():
    from safetensors.numpy import load_file

    weights = load_file(download("model.safetensors"))
    return GPT2(np, lambda name, _: weights[name], "cpu", "cpu")


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to share work is")
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids or [END_OF_TEXT]
    if not 0 < options.tokens <= POSITIONS - len(prompt):
        parser.error(
            f"the prompt's {len(prompt)} tokens and 1 or more new ones must fit {POSITIONS}"
        )

    with af.connect(workers=2, memory_limit=MEMORY_LIMIT) as ctx:
        tokens = itertools.islice(on_workers(*ctx.devices[:2]).generate(prompt), options.tokens)
        print(tokenizer.decode([*prompt, *itertools.takewhile(END_OF_TEXT.__ne__, tokens)]))


if __name__ == "__main__":
    main()
