"""Hugging Face models and their files.

| To | See |
|---|---|
| Find what `--model` names, and build it on the meta device | `loading`, `locations`, `hub`, `assembly` |
| Read stored tensors lazily, under the model's own names | `lazy`, `naming`, `rearranged`, `stored` |
| Remember what the stored files held, for the export | `source`, `companions` |
| Read quantised weights, and keep the frozen ones packed | `formats`, `quantised`, `held`, `quantization` |
| Leave frozen weights in their source, and read them again | `frozen` |
| Initialise what they didn't hold | `initial` |
| Read, write and merge peft adapters | `adapters` |
| Write a trained model as a folder | `export` |
| Train with transformers' `Trainer` | `trainer`, the only part that imports the engine |
"""
