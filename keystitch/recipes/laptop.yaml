# The starter model, tuned to your sentences in about half an hour on a laptop.
extends: starter
name: laptop
prepare:
  test: 0.01
  validation: 0.01
  train: 20_000
model:
  pretrained: starter
train:
  learning_rate: 5e-4
  warmup_steps: 10
  max_steps: 500
  max_cpu_minutes: null
  validate_every_steps: 100
