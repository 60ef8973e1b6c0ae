# RESEAL's data-to-text with the paper's settings (appendix C.4), on one GPU. The corpus is WebNLG 2017.
name: reseal-data-to-text
task: data-to-text
compare: [base, dba]
prepare: {min_words: 1, max_words: 300}
model: {pretrained: google-t5/t5-base}
train:
  batch_tokens: 1000  # about 20 examples
  max_pair_tokens: 384
  learning_rate: 5e-5
  epochs: 30
identifier:
  lstm:
    train: {batch_tokens: 9000, learning_rate: 1e-3, epochs: 10}  # about 300 texts
decode: {beam: 80, gate_strength: 0.5, gate_threshold: 0.5, bank_words: false, prefer_met: false, no_repeat_words: 0, max_tokens: 384}
