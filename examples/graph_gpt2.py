"""Fine-tune GPT-2 a layer at a time with the graph API, keeping the rest of the model in remote buffers.

Under `torchrun`, the ranks form groups of --tensor-parallel, which share each layer. The groups share each batch and
Adam's state. A pretrained model needs transformers, and `--model tiny` has random weights and needs nothing.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from graph_gpt2_model import Config, shapes_of
from graph_gpt2_programs import layer_at_a_time, logits_of, resident
from opwright.graph.utils import to_numpy

import opwright.graph as popxl

TINY = Config(vocabulary=45, positions=16, width=16, heads=2, layers=2)
TEXT = Path(__file__).parents[1] / "README.md"
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def random_parameters(config):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes_of(config).items()}


def pretrained(name, text):
    """Its sizes, its parameters, the text as words, and transformers' own model."""
    try:
        import transformers
    except ImportError:
        sys.exit("error: a pretrained model needs `pip install transformers`. Or use --model tiny.")
    model = transformers.GPT2LMHeadModel.from_pretrained(name).eval()
    sizes = model.config
    config = Config(sizes.vocab_size, sizes.n_positions, sizes.n_embd, sizes.n_head, sizes.n_layer)
    parameters = {name: to_numpy(value, copy=False) for name, value in model.transformer.named_parameters()}
    words = transformers.AutoTokenizer.from_pretrained(name)(text.read_text(encoding="utf-8"), verbose=False).input_ids
    return config, parameters, np.array(words), model


def batch_at(step, words, options):
    """It depends on the step alone, so a resumed run sees the same batches."""
    starts = np.random.default_rng(step).integers(len(words) - options.length, size=options.batch)
    return words[starts[:, None] + np.arange(options.length + 1)]


def compare(config, parameters, words, model, device):
    with torch.no_grad():
        expected = model(torch.from_numpy(words)).logits.numpy()
    error = np.abs(logits_of(config, parameters, words, device) - expected).max()
    print(f"logits differ from transformers' by at most {error:.1e}, and reach {np.abs(expected).max():.0f}")


def train(options):
    if options.model == "tiny":
        config, parameters, words, model = TINY, random_parameters(TINY), np.arange(1000) * 7 % TINY.vocabulary, None
    else:
        config, parameters, words, model = pretrained(options.model, options.text)
    options.length = min(options.length, config.positions, len(words) - 1)
    if options.length < 1 or config.heads % options.tensor_parallel:
        sys.exit(f"error: the text needs two words or more, and --tensor-parallel must divide {config.heads} heads.")
    if model and RANK == 0:
        compare(config, parameters, batch_at(0, words, options)[:1, :-1], model, options.device)

    groups = RANKS // options.tensor_parallel
    settings = config, parameters, (options.batch // groups, options.length), options.lr, options.device
    if options.resident:
        session = resident(*settings, options.tensor_parallel)
    else:
        session = layer_at_a_time(*settings, options.tensor_parallel, options.micro_batches, options.memmap_dir)
    del model, parameters, settings
    if options.resume:
        session.load_checkpoint(options.checkpoint, "error")
    if RANK == 0:
        print(f"{(session.memory_info.variables + session.memory_info.activations) / 2**20:.1f} MiB on the device")
    for step in range(session.session_state["steps"], options.steps):
        own, start = np.split(batch_at(step, words, options), groups)[RANK // options.tensor_parallel], time.time()
        (loss,) = session.run({session.inputs.words: own[:, :-1], session.inputs.labels: own[:, 1:]}).values()
        if RANK == 0:
            print(f"step {step + 1}: loss {loss:.6f} in {time.time() - start:.2f} s", flush=True)
    if options.checkpoint:
        session.save_checkpoint(options.checkpoint)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder, or tiny")
    parser.add_argument("--text", type=Path, default=TEXT, metavar="FILE", help="what a pretrained model learns")
    parser.add_argument("--steps", type=int, default=8, help="the step to stop after")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=128, help="words in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4, help="Adam's learning rate")
    parser.add_argument("--device", default="cpu", help="cpu, ocl or cuda")
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="N", help="ranks that share each layer")
    parser.add_argument("--micro-batches", type=int, default=1, metavar="N", help="parts that a block takes a batch in")
    parser.add_argument("--memmap-dir", type=Path, metavar="DIR", help="keep remote variables in files here")
    parser.add_argument("--resident", action="store_true", help="keep everything on the device, to compare")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="where to save at the end")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    options = parser.parse_args(argv)
    if min(options.batch, options.tensor_parallel, options.micro_batches) < 1 or RANKS % options.tensor_parallel:
        parser.error(f"counts must be at least 1, and --tensor-parallel must divide the number of ranks, {RANKS}")
    if options.batch % (parts := RANKS // options.tensor_parallel * options.micro_batches):
        parser.error(f"--batch must be a multiple of {parts}")
    if options.resume and not options.checkpoint:
        parser.error("--resume needs --checkpoint")
    try:
        train(options)
    except (popxl.GraphError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
