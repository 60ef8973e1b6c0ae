# RESEAL's dependency placement with the paper's settings (appendix C.1), on one GPU. The corpus is UD English-EWT.
name: reseal-placement
task: dependency-placement
compare: [base, dba, rerank]
prepare: {max_words: 200}
model: {pretrained: facebook/bart-large}
train:
  batch_tokens: 800  # about 32 sentences
  learning_rate: 2e-5
  warmup_steps: 320  # a tenth
  weight_decay: 0.1
  label_smoothing: 0.1
  epochs: 10
identifier:
  guide: false
  parser:
    encoder: google-bert/bert-base-cased
    width: 512
    dropout: 0.33
    rate_factor: 20
    train: {learning_rate: 5e-5, weight_decay: 0, epochs: 30}
decode: {beam: 20, gate_strength: 7, gate_threshold: 0.5, bank_words: false, prefer_met: false, no_repeat_words: 0}
evaluate: {judge: "stanza:en"}
