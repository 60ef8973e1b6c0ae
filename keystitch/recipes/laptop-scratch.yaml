# A small Transformer from scratch with the paper's method, in minutes on a laptop. It shows the path, not good text.
name: laptop-scratch
method: staged
prepare:
  deduplicate: true
  min_words: 10
  test: 200
  validation: 200
  train: 50_000
model:
  pretrained: null
  dropout: 0
  scratch: {vocabulary_size: 4000, layers: 2, width: 128, heads: 4, feed_forward_width: 512}
train:
  batch_tokens: 512
  accumulation: 4  # a batch holds segments of like length, so a step needs several
  learning_rate: 2e-3
  warmup_steps: 100
  max_steps: 1000
  validate_every_steps: 200
decode:
  no_repeat_words: 3
