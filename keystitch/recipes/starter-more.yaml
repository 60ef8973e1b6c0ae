# The second round of the model that ships in the wheel; set model.pretrained to the first round's model.
extends: starter
seed: 1
model: {pretrained: starter}
train:
  batch_tokens: 768
  learning_rate: 8e-4
  max_cpu_minutes: 35
