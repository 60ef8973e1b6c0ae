# RESEAL's fact-based editing with the paper's settings (appendix C.3), on one GPU. The corpus is WebEdit.
name: reseal-fact-editing
task: fact-editing
compare: [base, dba]
prepare: {min_words: 1, max_words: 128}
model:
  pretrained: null
  architecture: editor
  dropout: 0.5
  editor: {embedding_width: 300, width: 300, teacher_forcing: 0.5}
train:
  batch_tokens: 14_000  # about 200 examples
  learning_rate: 1e-3
  epochs: 30
identifier:
  lstm:
    train: {batch_tokens: 9000, max_pair_tokens: 128, epochs: 10}  # about 300 texts
decode: {beam: 40, gate_strength: 0.5, gate_threshold: 0.5, bank_words: false, prefer_met: false, no_repeat_words: 0, max_tokens: 128}
