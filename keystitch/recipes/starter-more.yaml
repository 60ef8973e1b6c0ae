# The second round of the starter's training. docs/starter-model.md names its corpus and gives the command.
extends: starter
name: starter-more
seed: 1
model: {pretrained: starter}
train: {batch_tokens: 768, learning_rate: 1e-3, max_steps: 3500, max_cpu_minutes: null}
