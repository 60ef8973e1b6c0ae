# The paper's comparison at a size that two cores can train: t5-small, with equal processor time for each model.
# Give it One Billion Word with --set corpus=PATH.
name: compare
method: single-pass
compare: [staged, infill, k2s, dba]
prepare:
  deduplicate: true
  min_words: 10
  max_words: 100
  test: 1000
  validation: 500
  train: 14000
  length_hint_share: 0.5
model:
  pretrained: google-t5/t5-small
  lora_rank: 16
  dropout: 0
train:
  batch_tokens: 512
  learning_rate: 3e-3
  warmup_steps: 15
  max_cpu_minutes: 20
  validate_every_steps: 250
  validation_pairs: 200
decode:
  no_repeat_words: 3
  words_per_keyword: 7
  shortfall_penalty: 0.3
  keyword_credit: 1
classifier:
  train: {max_cpu_minutes: 5, validate_every_steps: 1000}
by_method:
  staged:
    # A batch holds segments of like length, so one batch alone would pull the model towards that length.
    train: {accumulation: 3}
  mcmc:
    # A chain grows by one word at a time, and each costs it some nats.
    decode: {shortfall_penalty: 1.5}
