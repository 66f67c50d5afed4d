# The settings of docs/tutorials/pretrain.md. Each key is a flag of `gradloom train`.
model: examples/pretrain/llama-1b.json # a config alone gives random weights
tokenizer: HuggingFaceTB/SmolLM2-135M
data: [docs@all] # this manual, as a placeholder for your corpus
eval_fraction: 0.01
eval_samples: 256
seq_len: 2048
global_batch_size: 16 # small enough for the placeholder, so raise it for your corpus
steps: 20000
lr: 3e-4
schedule: wsd
cache_dir: runs/cache
out: runs/pretrain
