# RESEAL's summarisation with the paper's settings (appendix C.2), on one GPU. The corpus is Gigaword.
# Set identifier.trained to a model of paper-placement. For DUC 2004, set evaluate.rouge_bytes=75.
name: reseal-summarization
task: summarization
compare: [base, dba]
prepare: {min_words: 1}
model: {pretrained: facebook/bart-large}
train:
  batch_tokens: 4000  # about 100 sentences
  learning_rate: 2e-5
  warmup_steps: 19_000  # a tenth
  weight_decay: 0.1
  label_smoothing: 0.1
  epochs: 5
  validate_every_steps: 5000
predictor:
  encoder: google-bert/bert-base-uncased
  rate_factor: 1
  train: {batch_tokens: 8000, epochs: 10}  # about 200 sentences
decode: {beam: 20, keep_threshold: 0.6, bank_words: false, prefer_met: false, max_tokens: 48}
