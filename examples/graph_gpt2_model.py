"""GPT-2 as modules of the graph API, split between tensor-parallel replicas as in Megatron-LM.

Each replica has some of the heads, some of the MLP's columns and some of the vocabulary. `shares` is the grouping in
which replicas that hold the same share are together, so its transpose groups those that add their shares up.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

import opwright.graph as addons
from opwright.graph import ops
from opwright.graph.array_munging import pad_axis, shard

MASKED = -1e30


@dataclass(frozen=True)
class Config:
    vocabulary: int
    positions: int
    width: int
    heads: int
    layers: int


class SplitPair(addons.Module):
    """Two linear layers around `middle`. The first is split by columns and the second by rows: one sum joins them."""

    def __init__(self, inner, width, middle, shares):
        super().__init__()
        self.first = addons.Linear(inner // shares.num_groups, replica_grouping=shares)
        self.second = addons.Linear(width, bias=False, replica_grouping=shares)
        self.middle, self.team = middle, shares.transpose()

    def build(self, x):
        y = self.second(self.middle(self.first(ops.replicated_all_reduce_identical_inputs(x, group=self.team))))
        y = ops.replicated_all_reduce_identical_grad_inputs(y, group=self.team)
        return y + self.add_variable_input("bias", partial(np.zeros, y.shape[-1]), y.dtype)


def attention(qkv, head_size):
    batch, length, _ = qkv.shape
    q, k, v = (t.reshape((batch, length, -1, head_size)).transpose((0, 2, 1, 3)) for t in ops.split(qkv, 3, -1))
    future = np.triu(np.full((length, length), MASKED), 1)
    weights = ops.softmax(q @ k.transpose((0, 1, 3, 2)) * head_size**-0.5 + future, -1)
    return (weights @ v).transpose((0, 2, 1, 3)).reshape((batch, length, -1))


class Block(addons.Module):
    def __init__(self, config, shares):
        super().__init__()
        heads = partial(attention, head_size=config.width // config.heads)
        self.ln_1, self.attn = addons.LayerNorm(), SplitPair(3 * config.width, config.width, heads, shares)
        self.ln_2, self.mlp = addons.LayerNorm(), SplitPair(4 * config.width, config.width, ops.gelu, shares)

    def build(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Embeddings(addons.Module):
    """`first_word` is where this replica's share of the vocabulary starts."""

    def __init__(self, config, shares):
        super().__init__()
        self.wte = addons.Embedding(addons.float32, config.vocabulary, config.width, replica_grouping=shares)
        self.wpe = addons.Embedding(addons.float32, config.positions, config.width)
        self.team = shares.transpose()

    def build(self, words, first_word):
        x = ops.replicated_all_reduce_identical_grad_inputs(self.wte(words - first_word), group=self.team)
        return x + self.wpe(addons.constant(np.arange(words.shape[1])))


class Head(addons.Module):
    """This replica's share of the logits, or given labels, the loss. `table` is the word embedding, which is tied."""

    def __init__(self, config, shares):
        super().__init__()
        self.ln_f = addons.LayerNorm()
        self.vocabulary, self.team = config.vocabulary, shares.transpose()

    def build(self, x, table, first_word, labels=None):
        x = ops.replicated_all_reduce_identical_inputs(self.ln_f(x), group=self.team)
        is_word = first_word + np.arange(len(table)) < self.vocabulary  # and not padding
        logits = ops.where(is_word, x.reshape((-1, x.shape[-1])) @ table.T, MASKED)
        if labels is None:
            return logits
        return ops.cross_entropy_sharded_loss(logits, labels.flatten() - first_word, replica_grouping=self.team)


def shapes_of(config):
    """The parameters of `transformers.GPT2Model`."""
    width = config.width
    shapes = {"wte.weight": (config.vocabulary, width), "wpe.weight": (config.positions, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    layers = {"ln_1": (width,), "ln_2": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    layers |= {"mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    for n in range(config.layers):
        for name, shape in layers.items():
            shapes |= {f"h.{n}.{name}.weight": shape, f"h.{n}.{name}.bias": shape[-1:]}
    return shapes


def split_parameters(parameters, config, count):
    """From transformers' names and layout to ours, for `count` shares."""

    def split(array, axis, pieces=1):  # a fused projection has three pieces, and a share takes a part of each
        parts = np.concatenate([shard(piece, count, axis) for piece in np.split(array, pieces, axis)], -1)
        return parts if count > 1 else parts[0]

    rows = count * addons.Embedding.get_vocab_shard_size(config.vocabulary, count)
    ours = {"embeddings.wte.weight": split(pad_axis(parameters["wte.weight"], rows, 0), 0)}
    ours["embeddings.wpe.weight"] = parameters["wpe.weight"]
    ours |= {f"head.ln_f.{kind}": parameters[f"ln_f.{kind}"] for kind in ("weight", "bias")}
    for n in range(config.layers):
        for kind in ("weight", "bias"):
            ours |= {f"blocks.{n}.{norm}.{kind}": parameters[f"h.{n}.{norm}.{kind}"] for norm in ("ln_1", "ln_2")}
            ours[f"blocks.{n}.attn.first.{kind}"] = split(parameters[f"h.{n}.attn.c_attn.{kind}"], -1, 3)
            ours[f"blocks.{n}.mlp.first.{kind}"] = split(parameters[f"h.{n}.mlp.c_fc.{kind}"], -1)
        for pair in ("attn", "mlp"):
            ours[f"blocks.{n}.{pair}.second.weight"] = split(parameters[f"h.{n}.{pair}.c_proj.weight"], 0)
            ours[f"blocks.{n}.{pair}.bias"] = parameters[f"h.{n}.{pair}.c_proj.bias"]
    return ours
