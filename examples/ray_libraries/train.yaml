# Where workers may be on other machines than the head, add --storage s3://bucket/prefix.
name: train
command: python train.py
code: .
requirements: ["ray[default,train]", torch]
ray: {workers: 0-2, gpu_memory: 3GiB}
outputs: [results]
