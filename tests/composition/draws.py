"""A seed's model, data and two runs: one that saves a checkpoint, and one under another layout that loads it."""

import random
from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
from torch import nn

import gradloom
from gradloom import Layout, Overlap
from gradloom.kernels.dequantize import table
from gradloom.pipeline.schedules import NAMES
from tests.images import models as vision
from tests.recurrent import families as hybrids
from tests.tiny import loss_by_document, mtp_loss, shake, tiny

FAMILIES = ["llama", "qwen2", "qwen3", "gemma2", "gpt2", "gpt_neox", "phi3", "olmo2"]
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe"]
WINDOWED = ["gemma2", "phi3", "qwen2", "mixtral"]
MAX_RANKS = 8
MOVES = ["edit", "hook", "watch", "drop", "scale", "clamp", "torch clips", "keep zeros"]


class MLP(nn.Module):
    def __init__(self, width, inner, bias):
        super().__init__()
        self.up, self.down = nn.Linear(width, inner, bias), nn.Linear(inner, width, bias)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Block(nn.Module):
    def __init__(self, width, inner, bias):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), MLP(width, inner, bias)
        self.gain, self.unused = nn.Parameter(torch.full((width,), 0.7)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return x + self.gain * self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, vocabulary, width, inners, bias):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, inner, bias) for inner in inners)
        self.head = nn.Linear(width, vocabulary, bias)
        self.sharpness = nn.Parameter(torch.tensor(1.5))
        nn.init.normal_(self.embed.weight, std=0.5)

    def forward(self, ids, order):
        x = self.embed(ids)
        for i in order:
            x = self.blocks[i](x)
        return self.head(x) * self.sharpness


NET_PLAN = {
    "mlp.up": "colwise",
    "mlp.down": "rowwise",
    "embed": "embedding_rowwise",
    "head": "colwise_gather_output",
    "gain": "sequence_parallel",
    "unused": "sequence_parallel",
}


class Whitening(gradloom.MatrixOptimizer):
    """As Muon, it needs whole matrices, but it doesn't magnify rounding."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def direction(self, grad, state, group):
        return state.setdefault("mean", torch.zeros_like(grad)).lerp_(grad, 0.5)

    def transform(self, matrices, group):
        return matrices - matrices @ matrices.mT @ matrices / (1 + matrices.square().sum((1, 2), keepdim=True))

    def scale(self, rows, columns, group):
        return (rows / columns) ** 0.5


def net_loss(model, batch):
    logits = model(batch["input_ids"], batch["order"])
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum"), batch["labels"].ge(
        0
    ).sum()


@dataclass(frozen=True, kw_only=True)
class Run:
    size: int
    layout: Layout
    options: dict
    capture: bool
    steps: list
    """For each step and data rank, its micro-batches."""

    @property
    def refused(self):
        """The start of the error, for a combination that docs/limits.md lists as unsupported."""
        options, cut = self.options, max(self.layout.tp, self.layout.cp, self.layout.weight_shards) > 1
        if options["merge_gemms"] and not options["fuse_wgrad"]:
            return "merge_gemms needs fuse_wgrad=True"
        if options["merge_gemms"] and self.layout.weight_shards > 1:
            return "merge_gemms does not work with weight_shards"
        if options["compile"] and options["recompute"] == "selective" and cut:
            return "recompute=.selective. with compile=True does not work with"
        return None


class Draw:
    _DECODERS = 0.4

    def __init__(self, seed):
        self.seed, self._rng = seed, (rng := random.Random(seed))
        self.family = rng.choice(FAMILIES) if rng.random() < self._DECODERS else None
        self._moe = random.Random(f"mixture {seed}")
        if self.family and self._moe.random() < 0.35:
            self.family = self._moe.choice(MIXTURES)
        self.vocabulary, self.depth = rng.randint(9, 41), rng.randint(2, 3 if self.family else 5)
        self._stages = random.Random(f"pipeline {seed}")
        self.staged = seed % 5 not in (1, 3) and self._stages.random() < 0.4
        self.depth += 2 * self.staged
        self.mtp = rng.choice([0, 0, 0, 1, 2]) if self.family not in (None, "gemma2") else 0
        self.frozen = rng.choice([0, 0, 0.2, 0.7])
        self.optimizer = rng.choice(
            [
                (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
                # A large eps, or Adam would turn the rounding of a gradient near zero into a full-size step.
                (torch.optim.AdamW, {"lr": 0.01, "eps": 0.1, "weight_decay": 0.1}),
            ]
        )
        self.max_norm = rng.choice([0.1, 100.0])
        self._extras = random.Random(f"extras {seed}")
        self.matrices = self._extras.random() < 0.2
        # In fp64, so that no value rounds the other way. The decoders' norms and losses compute in fp32, and a plain
        # loop scales its loss before the gradients round.
        self.fp8 = self.family is None and not self.plain_loop and self._extras.random() < 0.4
        self._more = random.Random(f"more {seed}")
        self.window = self._more.randint(2, 6) if self.family in WINDOWED and self._more.random() < 0.7 else None
        self.lora = bool(self.family) and not self.mtp and self._more.random() < 0.15
        self._skips = random.Random(f"skips {seed}")
        self.redundant = bool(self.family) and self._skips.random() < 0.6
        """Whether its sequences are long enough, and have enough padding and common prefixes, for skipping to pay."""
        self._fits = random.Random(f"fits {seed}")
        self.runs = [self._run(last=False), self._run(last=True)]

    def __repr__(self):
        runs = "".join(f"\n  {run.size} ranks, {run.layout}, {run.options}, capture={run.capture}" for run in self.runs)
        model = f"{self.family or 'Net'}, mtp={self.mtp}, frozen={self.frozen}, matrices={self.matrices}"
        model += f", window={self.window}, lora={self.lora}, redundant={self.redundant}"
        return f"seed {self.seed}: {model}{runs}"

    def moves(self, phase, step):
        """What the user does in this step, and to which of the trainable parameters."""
        rng = random.Random(f"moves {self.seed} {phase} {step}")
        return {move: rng.random() for move in MOVES if self.seed % 3 == 0 and rng.random() < 0.3}

    @property
    def plain_loop(self):
        """Whether the user makes the optimizer, and calls `loss.backward()`, which needs a loss with a graph."""
        return self.seed % 5 in (1, 3) and bool(self.family or not self.frozen)

    @property
    def losses(self):
        """Ours, and the oracle's."""
        if self.family is None:
            return net_loss, net_loss
        return gradloom.causal_lm_loss, mtp_loss if self.mtp else loss_by_document

    def model(self, values=0):
        """`values` seeds the weights."""
        rng = random.Random(f"model {self.seed}")
        torch.manual_seed(values)
        tied = rng.random() < 0.5
        model = self._decoder(rng, tied, values) if self.family else self._net(rng, tied)
        # OLMo 2 normalises each block's small outputs. A change in its weights' last bit can move a gradient by 6e-5.
        # In one step each of seeds 32 and 950, plain fp32 is itself over 2e-5 from fp64.
        model = model.double() if self.family == "olmo2" or self.seed in (32, 950) else model
        if self.lora:
            targets = r".*\.(o_proj|q_proj|qkv_proj|c_attn|query_key_value|dense)"
            config = peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=self.family == "gpt2")
            config.init_lora_weights = False
            return peft.get_peft_model(model, config)
        params = list(model.parameters())
        for param in params[1:]:
            param.requires_grad_(rng.random() >= self.frozen)
        params[0].requires_grad_(rng.random() >= self.frozen or not any(p.requires_grad for p in params[1:]))
        return model.double() if self.fp8 else model

    def optimizers(self, model, make):
        """`make` takes a class, its parameters and its settings."""
        matrices, rest = gradloom.matrix_groups(model) if self.matrices else ([], list(model.parameters()))
        found = {"rest": make(self.optimizer[0], rest, **self.optimizer[1])} if rest else {}
        return found | ({"matrices": make(Whitening, matrices, lr=0.05, weight_decay=0.1)} if matrices else {})

    def _decoder(self, rng, tied, values):
        sizes = {
            "vocab_size": self.vocabulary,
            "intermediate_size": rng.randint(5, 27),
            "num_hidden_layers": self.depth,
            "num_key_value_heads": rng.choice([1, 2, 4]),
        }
        if self.family in MIXTURES:  # The oracle is the model's own loop over its experts.
            sizes |= {"num_local_experts" if self.family == "mixtral" else "num_experts": rng.randint(2, 7)}
            sizes |= {"experts_implementation": "eager"}
        if self.window:
            sizes |= {"sliding_window": self.window, "use_sliding_window": True, "max_window_layers": 1}
        model = tiny(self.family, values, tie_word_embeddings=tied, initializer_range=0.1, **sizes)
        if self.mtp:
            shake(gradloom.add_mtp(model, self.mtp))
        return model

    def _net(self, rng, tied):
        inners = [rng.choice([4, 7, 13]) for _ in range(self.depth)]
        model = shake(Net(self.vocabulary, rng.randint(4, 11), inners, rng.random() < 0.5))
        if tied:
            model.head.weight = model.embed.weight
        a, b = rng.sample(list(model.blocks), 2)
        if rng.random() < 0.3:
            a.norm.weight = b.norm.weight
        if rng.random() < 0.5 and a.mlp.up.weight.shape == b.mlp.up.weight.shape:
            a.mlp.up.weight = b.mlp.up.weight
        return model

    def _layout(self):
        rng = self._rng
        while True:
            tp, shards = rng.choice([1, 1, 1, 2, 2, 4 if self.family else 3]), rng.choice([1, 1, 1, 2, 3])
            replicas, data = rng.choice([1, 1, 1, 2, 3]), rng.choice([1, 1, 2, 2, 3, 4, 5, 7, 8])
            cp = rng.choice([1, 1, 2, 3, 4]) if self.family else 1
            pp = self._stages.choice([1, 2, 2, 2, 3, 4]) if self.staged else 1
            # Large jobs are rarer, as they take the most time.
            if (size := tp * cp * shards * replicas * data * pp) <= (MAX_RANKS if rng.random() < 0.25 else 4):
                zero, split = rng.randint(0, 1 if shards > 1 else 3), tp > 1 and rng.random() < 0.6
                cuts = {"tp": tp, "sequence_parallel": split, "cp": cp, "pp": pp}
                if self.family in MIXTURES:
                    cuts["ep"] = self._moe.choice([ep for ep in range(1, size + 1) if size % (ep * pp) == 0])
                return size, Layout(zero=zero, replicas=replicas, weight_shards=shards, **cuts)

    def _run(self, last):
        rng, (size, layout) = self._rng, self._layout()
        options = {
            "fuse_wgrad": rng.random() < 0.8,
            "merge_gemms": self.family in ("llama", "qwen2", "qwen3") and rng.random() < 0.25,
            "recompute": rng.choice([False, False, True, "selective"]),
            "compile": size <= 4 and rng.random() < 0.04 / size,
            "cuda_graph": "auto" if size <= 4 and rng.random() < 0.05 else False,
            "bucket_mib": rng.choice([0, 1e-3, 1e-2, 10]),
            "prefetch_mib": rng.choice([0, 0, 5e-3, 10]),
            "keep_gathered": rng.random() < 0.2,
            "negotiate": rng.choice([None, None, False]),
            "reduce_dtype": torch.bfloat16 if last and rng.random() < 0.15 else None,
        }
        if layout.weight_shards == 1 and rng.random() < 0.15:
            options["units"] = rng.choice([nn.Linear, "*.mlp", []])
        if layout.pp > 1:
            options["pp_schedule"] = self._stages.choice(NAMES if self.depth >= 2 * layout.pp else NAMES[:1])
            if self._more.random() < 0.3:
                chunks = layout.pp * (1 + (options["pp_schedule"] != "1f1b"))
                options["pp_cuts"] = sorted(self._more.sample(range(1, self.depth), chunks - 1))
        options["deterministic"] = self._more.random() < 0.1
        options["tune"] = self._more.random() < 0.05
        options |= {name: self._skips.random() < 0.85 for name in ("unpad", "share_prefixes")}
        if layout.tp > 1:
            options["tp_plan"] = None if self.family else NET_PLAN
            switches = {name: rng.random() < 0.6 for name in ("split_ag", "split_rs", "bulk_dgrad", "bulk_wgrad")}
            options["tp_overlap"] = rng.choice([None, Overlap(**switches)])
        options["offload_optimizer"] = self._extras.choice([False, False, False, True, 0.5])
        if options["recompute"] is True and self._extras.random() < 0.4:
            options["recompute"] = "offload"
        if self.fp8:
            options |= {"fp8": True, "fp8_include": "*.mlp", "fuse_wgrad": True}
        if options["recompute"] and self._fits.random() < 0.3:
            options["recompute_blocks"] = self._fits.randint(0, self.depth)
        can_tile = options["recompute"] in (True, "offload") and layout.tp == layout.weight_shards == 1
        if self.family and can_tile and self._fits.random() < 0.6:
            options["tile_tokens"] = self._fits.choice([3, 8, 100])
        if (self.frozen or self.lora) and not self.fp8 and self._fits.random() < 0.4:
            options["offload_weights"] = True
        steady = options["cuda_graph"] or options["compile"]
        alike = steady or options["negotiate"] is False
        shape = self._shape(True) if alike else None
        count = 1 if options["reduce_dtype"] else 4 if options["cuda_graph"] else 2
        steps = [
            [[self._batch(*each) for each in shape or self._shape(rank == 0)] for rank in range(layout.data_size(size))]
            for _ in range(count)
        ]
        return Run(size=size, layout=layout, options=options, capture=rng.random() < 0.1, steps=steps)

    def _shape(self, needed):
        """One rank's micro-batches: their rows, length, form and order of blocks."""
        rng = self._rng
        return [
            (
                rng.randint(1, 3),
                rng.randint(5, 9),
                rng.choice(["plain", "padded", "packed"]),
                tuple(rng.choices(range(self.depth), k=rng.randint(1, 5))),
            )
            for _ in range(rng.randint(int(needed), 3))
        ]

    def _batch(self, rows, length, form, order):
        rng = self._rng
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        if self.redundant:
            rows, length = rows + 1, 4 * length
        ids = torch.randint(self.vocabulary, (rows, length), generator=generator)
        for row in range(1, rows if self.redundant else 0):
            shared = self._skips.choice([0, length, *self._skips.sample(range(length), 4)])
            ids[row, :shared] = ids[self._skips.randrange(row), :shared]
        labels = ids.masked_fill(torch.rand(rows, length, generator=generator) < rng.choice([0, 0, 0.3]), -100)
        at, cut = torch.arange(length), torch.randint(4, length + 1, (rows, 1), generator=generator)
        if self.family is None:  # A pipeline's blocks may be skipped, but not repeated or reordered.
            order = tuple(sorted(set(order))) if self.staged else order
            return {"input_ids": ids, "labels": labels.roll(1, 1), "order": order}
        if form == "padded":
            return {
                "input_ids": ids,
                "labels": labels.masked_fill(at >= cut, -100),
                "attention_mask": at.lt(cut).long(),
            }
        if form == "packed":
            return {"input_ids": ids, "labels": labels, "position_ids": torch.where(at < cut, at, at - cut)}
        return {"input_ids": ids, "labels": labels}


class ImageDraw(Draw):
    """The same draws for a vision-language model. Any micro-batch may have no image."""

    _DECODERS = 1.0

    def __init__(self, seed):
        self._images = random.Random(f"images {seed}")
        self._dense = self._images.choice(["qwen3_vl", "qwen3_vl", "gemma3", "llava", "idefics3"])
        super().__init__(seed)
        self.mtp = 0
        for run in self.runs:
            run.options.update(negotiate=None, merge_gemms=False)

    @property
    def _kind(self):
        return "qwen3_vl_moe" if self.family in MIXTURES else self._dense

    def __repr__(self):
        return f"{self._kind} in place of {super().__repr__()}"

    @property
    def losses(self):
        def ours(model, batch):
            return gradloom.causal_lm_loss(model, {key: value for key, value in batch.items() if key != "rows"})

        def alone(model, batch):
            sums = [vision.loss_alone(model, sample) for sample in vision.batch_of(self._kind, batch["rows"])[1]]
            return tuple(map(sum, zip(*sums, strict=True)))

        return ours, alone

    def _decoder(self, rng, tied, values):
        sizes = {"num_hidden_layers": self.depth}
        if self._kind == "gemma3":
            sizes["layer_types"] = (["sliding_attention", "full_attention"] * 3)[: self.depth]
        model = vision.build(self._kind, seed=values, **sizes)
        return model.double() if self._kind == "gemma3" else model  # It normalises small outputs, as OLMo 2 does.

    def _batch(self, rows, length, form, order):
        rng = self._images
        counts = rng.choice([[0], [0, 1, 1, 3]])
        documents = rng.randint(1, 2) if form == "packed" else 1
        chats = tuple(tuple((rng.randrange(99), rng.choice(counts)) for _ in range(documents)) for _ in range(rows))
        return vision.batch_of(self._kind, chats, packed=form == "packed", padding=length)[0] | {"rows": chats}


class HybridDraw(Draw):
    """The same draws for a model in which some blocks have a recurrence or a convolution in place of attention."""

    _DECODERS = 1.0

    def __init__(self, seed):
        super().__init__(seed)
        self.mtp = 0
        kinds = ["qwen3_next", "granite4", "lfm2_moe"] if self.family in MIXTURES else ["qwen3_5", "lfm2"]
        self._kind = random.Random(f"hybrid {seed}").choice(kinds)
        for run in self.runs:
            run.options.update(merge_gemms=False)

    def __repr__(self):
        return f"{self._kind} in place of {super().__repr__()}"

    def _decoder(self, rng, tied, values):
        kinds = (hybrids.FAMILIES[self._kind][1]["layer_types"] * 2)[: self.depth]
        sizes = {"vocab_size": self.vocabulary, "num_hidden_layers": self.depth, "layer_types": kinds}
        return hybrids.build(self._kind, seed=values, tie_word_embeddings=tied, **sizes)


class QuantisedDraw(Draw):
    """The same draws for QLoRA. The frozen matrices have values that NF4 holds exactly, so the oracle is unchanged."""

    _DECODERS = 1.0

    def __init__(self, seed):
        super().__init__(seed)
        self.mtp = 0
        self.lora = True
        for run in self.runs:
            run.options.update(quantize="nf4", offload_weights=self._fits.random() < 0.4)

    def _decoder(self, rng, tied, values):
        model = super()._decoder(rng, tied, values)
        levels = table("nf4", torch.device("cpu"))
        for name, param in model.base_model.named_parameters():
            if param.ndim > 1 and any(part.isdigit() for part in name.split(".")):
                codes = torch.randint(16, param.shape)
                # Along either dimension, every third value has the greatest magnitude, so each block's scale is 1/4.
                is_extreme = (torch.arange(param.shape[-2])[:, None] + torch.arange(param.shape[-1])) % 3 == 0
                param.data = levels[torch.where(is_extreme, 15 * (codes % 2), codes)] / 4
        return model


class PreferenceDraw(Draw):
    """The same draws for DPO's loss. A micro-batch is one pair: its first sequence is preferred to the others."""

    _DECODERS = 1.0

    def __init__(self, seed):
        super().__init__(seed)
        self.mtp = 0

    @property
    def losses(self):
        def of_sums(logprobs):
            # The rejected side weighs less, since two equal answers would leave only rounding as the gradient.
            return -F.logsigmoid(0.02 * (logprobs[0] - 0.25 * logprobs[1:].sum())), 1

        def ours(model, batch):
            return of_sums(gradloom.token_logprobs(model, batch).sum(1))

        def alone(model, batch):
            rows = ({key: value[row, None] for key, value in batch.items()} for row in range(len(batch["labels"])))
            return of_sums(-torch.stack([loss_by_document(model, row)[0] for row in rows]))

        return ours, alone


ALL = 1000
KINDS = {"images": ImageDraw, "hybrid": HybridDraw, "quantised": QuantisedDraw, "dpo": PreferenceDraw}
SEEDS = {kind: range(ALL + 100 * index, ALL + 100 * (index + 1)) for index, kind in enumerate(KINDS)}


def draw_of(seed):
    return next((KINDS[kind] for kind, seeds in SEEDS.items() if seed in seeds), Draw)(seed)
