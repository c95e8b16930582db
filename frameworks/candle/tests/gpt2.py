"""Compares the gpt2 example with transformers. Usage: gpt2.py RANKWIRE EXAMPLE."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
PROMPT = "The ranks of a job talk to each other by"
TEXT = Path(__file__).parents[3] / "LICENSE-APACHE"
STEPS, BATCH, LENGTH = 3, 4, 16


def run(ranks, *arguments):
    command = [sys.argv[1], "run", "-n", ranks, "--timeout", "10m", sys.argv[2], *arguments]
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def check_generation(model, tokenizer, folder):
    tokens = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**tokens, max_new_tokens=20, do_sample=False, pad_token_id=0)
    expected = model(tokens[:, :-1]).logits[0].detach().numpy()
    model.save_pretrained(folder / "saved")
    tokenizer.save_pretrained(folder / "saved")
    for ranks, source in [(1, MODEL), (2, MODEL), (4, MODEL), (5, folder / "saved")]:
        text = run(ranks, "generate", PROMPT, "--model", source, "--logits", folder / "logits.npy")
        deviation = numpy.abs(numpy.load(folder / "logits.npy") - expected).max()
        print(f"generation on {ranks} ranks: logits within {deviation:.1e}, {text!r}")
        assert text == tokenizer.decode(tokens[0]) + "\n"
        assert deviation < 2e-3


def laid_out_like_the_example(model):
    weights = model.transformer.named_parameters()
    return {name: (it.T if ".c_" in name and it.dim() == 2 else it).detach().clone() for name, it in weights}


def check_training(model, tokenizer, folder):
    tokens = tokenizer(TEXT.read_text(), verbose=False).input_ids[: STEPS * BATCH * (LENGTH + 1)]
    before, optimizer, expected = laid_out_like_the_example(model), torch.optim.SGD(model.parameters(), 0.1), []
    for batch in torch.tensor(tokens).reshape(STEPS, BATCH, -1):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        expected += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
    after = laid_out_like_the_example(model)

    def distance(weights):
        return sum((weights[name] - it).double().square().sum().item() for name, it in after.items()) ** 0.5

    for ranks, options in [(1, []), (2, []), (3, []), (4, ["--tensor", 2])]:
        saved = folder / "weights.safetensors"
        output = run(ranks, "train", TEXT, "--steps", STEPS, "--batch", BATCH, "--length", LENGTH, *(options or ["--save", saved]))
        numpy.testing.assert_allclose([float(it) for it in re.findall(r"[\d.]+", output)], expected, rtol=2e-3)
        print(f"training on {ranks} ranks {options}: the losses and norms match")
        if not options:
            share = distance(load_file(saved)) / distance(before)
            print(f"the weights are off by {share:.1e} of their change")
            assert share < 5e-3


with tempfile.TemporaryDirectory() as name:
    for check in [check_generation, check_training]:
        check(GPT2LMHeadModel.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL), Path(name))
