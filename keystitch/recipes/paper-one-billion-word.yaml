# The IPS paper on One Billion Word: Transformer base from scratch, on six GPUs.
# Give it the corpus with --set corpus=PATH. It needs the `yake` extra.
name: ips-one-billion-word
method: staged
prepare:
  min_words: 1
  max_words: 250
  train: 10_000_000
  validation: 60_000
  test: 10_000
  keywords: {extractor: yake, rate: 0.15, min_count: 1, max_count: 4}
model:
  pretrained: null
  dropout: 0.3
  scratch: {vocabulary_size: 32_000, layers: 6, width: 512, heads: 8, feed_forward_width: 2048}
train:
  workers: 6  # with fewer GPUs, keep workers x accumulation at 6
  batch_tokens: 8192
  learning_rate: 3e-4
  schedule: inverse-sqrt
  warmup_steps: 4000
  betas: [0.9, 0.98]
  label_smoothing: 0.1
  clip_norm: 0.1
  epochs: 20
  patience: 8
  validate_every_steps: null
  validation_pairs: 300_000
  checkpoint_every_steps: 2000
decode:
  beam: 5
  length_penalty: 2
  max_tokens: 200
  no_repeat_words: 0
evaluate:
  language_model: openai-community/gpt2-large
