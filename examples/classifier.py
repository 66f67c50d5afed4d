"""Any model and loss in a hand-written loop: a small BERT learns whether the first token is odd.

torchrun --nproc-per-node 2 examples/classifier.py
"""

import torch
import torch.nn.functional as F
import transformers

import gradloom

torch.manual_seed(0)
config = transformers.BertConfig(
    vocab_size=10, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.BertForSequenceClassification(config)
engine = gradloom.parallelize(model, gradloom.Layout(zero=2))
optimizer = engine.optimizer(torch.optim.AdamW, lr=2e-3)
torch.manual_seed(1 + engine.data_rank)


def loss_and_accuracy(model, ids):
    logits, labels = model(ids).logits, ids[:, 0] % 2
    right = (logits.argmax(1) == labels).sum()
    return F.cross_entropy(logits, labels, reduction="sum"), len(ids), {"accuracy": (right, len(ids))}


for _ in range(30):
    # Micro-batches may differ in size: the summed loss is divided once, by the count over all ranks.
    for size, last in ((12, False), (4, True)):
        loss, count, _ = loss_and_accuracy(model, torch.randint(10, (size, 6), device=engine.device))
        engine.backward(loss, count=count, last=last)
    optimizer.step()
    optimizer.zero_grad()

model.eval()
result = engine.evaluate(loss_and_accuracy, [torch.randint(10, (100, 6))])
if engine.rank == 0:
    print(f"accuracy {result.metrics['accuracy']:.2f} on {result.count:.0f} samples")
engine.close()
