"""Small models, a training step, and views of a rank's state."""

import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import gradloom
from gradloom.optim.optimizer import updater_of


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.up, self.down = nn.Linear(6, 11), nn.Linear(11, 6)
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)).tanh(), 0.1, self.training))


class Net(nn.Module):
    """Has a tie, a 0-d parameter, a frozen weight, an unused one and a buffer."""

    def __init__(self, seed=0, norm=False, blocks=2):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(13, 6)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(blocks))
        self.head = nn.Linear(6, 13, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand(()))
        self.unused = nn.Parameter(torch.rand(2, 3, 2))
        self.blocks[0].up.weight.requires_grad_(False)
        self.register_buffer("shift", torch.rand(6))

    def forward(self, ids):
        x = self.embed(ids) + self.shift.to(self.scale.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.scale


def net_loss(model, ids):
    return F.cross_entropy(model(ids).float(), ids.roll(1))


def llama(seed=0, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(**sizes | heads | changes))


def llama_loss(model, ids):
    return model(input_ids=ids.view(2, -1), labels=ids.view(2, -1), use_cache=False).loss


def batch(step, data_rank):
    return torch.randint(13, (8,), generator=torch.Generator().manual_seed(100 * step + data_rank))


def train(engine, optimizers, steps, loss_fn=net_loss, scheduler=None):
    losses = []
    for step in steps:
        torch.manual_seed(100 * step + engine.data_rank)
        losses.append(engine.forward_backward(loss_fn, [batch(step, engine.data_rank).to(engine.device)]).loss.item())
        for optimizer in optimizers.values() if isinstance(optimizers, dict) else [optimizers]:
            optimizer.step()
        engine.model.zero_grad()
        if scheduler:
            scheduler.step()
    return losses


def setup(model=None, cls=torch.optim.AdamW, dtype=None, **layout):
    device = None if torch.distributed.is_initialized() else "cpu"
    options = {"dtype": dtype, "device": device, "bucket_mib": 3e-4, "timeout": 60}
    engine = gradloom.parallelize(model or Net(), gradloom.Layout(**layout), **options)
    return engine, engine.optimizer(cls, lr=1e-2)


def local_state(engine, optimizer):
    """Copies of all that this rank holds."""
    found = {entry.spec.name: entry.master.clone() for entry in engine.entries}
    found |= {name: buffer.clone() for name, buffer in engine.model.named_buffers()}
    for master, states in optimizer.state.items():
        for key, value in states.items():
            found[f"{updater_of(optimizer).masters.entries[master].spec.name}/{key}"] = torch.as_tensor(value).clone()
    return found


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tensors_in(folder):
    """All that a folder's safetensors files hold, read by the library itself."""
    from safetensors.torch import load_file

    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same_model(ours, theirs):
    """Two folders have the same files, tensors and configs."""
    assert files(ours).keys() == files(theirs).keys()
    assert tensors_in(theirs)
    assert_same(tensors_in(ours), tensors_in(theirs))
    for name in files(theirs):
        if name.endswith(".json"):
            assert json.loads((ours / name).read_bytes()) == json.loads((theirs / name).read_bytes()), name


def engine_for(source, layout=None, **options):
    """An engine as the trainer makes it, from a folder or a ModelSource."""
    from gradloom.hf.assembly import assemble
    from gradloom.hf.loading import find_model

    model, stored = assemble(find_model(str(source)) if isinstance(source, Path) else source, **options)
    device = None if torch.distributed.is_initialized() else "cpu"
    return gradloom.parallelize(model, gradloom.Layout(**layout or {}), weights=stored.tensors, device=device)


def read_with_torch(checkpoint):
    """The whole checkpoint, as PyTorch's own converter sees it."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory() as folder:
        dcp_to_torch_save(checkpoint, Path(folder) / "whole.pt")
        return torch.load(Path(folder) / "whole.pt")


def hugging_face(kind, device, **kwargs):
    import transformers

    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 1}
    more = {
        "llama": {"intermediate_size": 64, "tie_word_embeddings": True},
        "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
        "gemma2": {"intermediate_size": 64, "head_dim": 16},
        "mixtral": {"intermediate_size": 64, "num_key_value_heads": 2},
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, **more[kind])
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, **kwargs)
