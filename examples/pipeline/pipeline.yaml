# Each step reads what earlier ones wrote, and starts once those have succeeded. A failure stops the rest.
- name: prepare
  command: python3 steps.py prepare
  code: .
  outputs: "*.json"
  labels: &labels {example: pipeline}

- name: train
  command: python3 steps.py train
  code: .
  inputs: {points: "action:prepare"}
  outputs: model.json
  gpu_memory: 6GiB
  retries: 1
  labels: *labels

- name: evaluate
  command: python3 steps.py evaluate
  code: .
  inputs: {points: "action:prepare", fit: "action:train"}
  outputs: report.txt
  gpu_memory: 2GiB
  labels: *labels
