"""Against PyTorch, transformers and published weights. `make test-published` runs it."""

import itertools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

import afield as af

pytestmark = pytest.mark.timeout(900)
SCRIPT = Path(__file__).parents[2] / "examples/distilgpt2.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(example.MODEL)


@pytest.fixture(scope="module")
def reference():
    """The prompt's tokens with so many greedy ones, from transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL)

    def generate(prompt, count):
        return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0]

    return lambda prompt, count: generate(prompt, count).tolist()


def test_the_greedy_tokens_are_those_of_transformers(tokenizer, reference):
    with af.connect(workers=2, memory_limit=example.MEMORY_LIMIT) as ctx:
        model = example.on_workers(*ctx.devices)
        for text in [
            "Hello",
            "In 1969, the first people on the Moon",
            "def add(a, b):\n    return",
        ]:
            prompt = tokenizer.encode(text)
            expected = reference(prompt, 40)[len(prompt) :]
            assert list(itertools.islice(model.generate(prompt), len(expected))) == expected
        assert ctx.stats().bytes_sent < 2**22


def test_one_such_worker_cannot_hold_the_model():
    with (
        af.connect(memory_limit=example.MEMORY_LIMIT) as ctx,
        pytest.raises(af.ResourceExhaustedError),
    ):
        example.on_workers(ctx.devices[0], ctx.devices[0])


def test_the_example_prints_the_text(daemons, tokenizer, reference):
    run = daemons.start([sys.executable, SCRIPT, "The capital of France", "--tokens", 12])
    assert run.wait() == 0
    assert tokenizer.decode(reference(tokenizer.encode("The capital of France"), 12)) in run.log


def test_a_published_checkpoint_loads_through_the_client(ctx):
    path = example.download("model.safetensors")
    ours, theirs = af.load(path), safetensors.torch.load_file(path)
    assert sorted(ours) == sorted(theirs)
    assert all(torch.equal(torch.from_numpy(ours[name].numpy()), theirs[name]) for name in theirs)


def test_pytorch_and_afield_open_each_others_files(ctx, tmp_path):
    path, values = tmp_path / "a.safetensors", torch.linspace(-300, 300, 12).reshape(3, 4)
    kinds = torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex64
    written = {str(kind): values.to(kind) for kind in kinds}
    safetensors.torch.save_file(written, path)
    widened = written | {"torch.bfloat16": written["torch.bfloat16"].float()}
    assert af.read(path, name="torch.bfloat16").tolist() == widened["torch.bfloat16"].tolist()
    af.save(path, af.load(path))
    torch.testing.assert_close(safetensors.torch.load_file(path), widened, rtol=0, atol=0)
