# Fine-tunes distilgpt2 on rayfleet's own guides. Point `corpus` at any folder of text.
name: fine-tune
command: >-
  python3 train.py --corpus corpus --output_dir checkpoints --model_dir model
  --max_steps 200 --save_steps 50 --save_total_limit 2
code: .
requirements: [torch, transformers, accelerate]
gpu_memory: 6GiB

inputs:
  corpus: ../../docs/guides
outputs: [checkpoints, model]
sync: 1m
resumes: true
