# Trains on two slices, each on a card of its own. torchrun finds the other ranks by itself.
name: distributed
command: torchrun train.py
code: .
requirements: [torch]
nodes: 2
gpu_memory: 2GiB
outputs: [checkpoint.pt]
