"""Hugging Face models and their files.

| To | See |
|---|---|
| Find what `--model` names, and build it on the meta device | `loading`, `hub`, `assembly` |
| Read stored tensors lazily, under the model's own names | `lazy`, `naming`, `stored` |
| Remember what the stored files held, for the export | `source`, `companions` |
| Initialise what they didn't hold | `initial` |
| Read, write and merge peft adapters | `adapters` |
| Write a trained model as a folder | `export` |
| Train with transformers' `Trainer` | `trainer`, the only part that imports the engine |
"""
