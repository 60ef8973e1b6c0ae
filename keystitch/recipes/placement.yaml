# RESEAL's dependency placement at a size that two cores can train. Give it a treebank with --set corpus=FOLDER.
name: placement
task: dependency-placement
compare: [base, dba, rerank]
prepare: {max_words: 200}
model:
  pretrained: google-t5/t5-small
  lora_rank: 16
  dropout: 0
train:
  batch_tokens: 512
  learning_rate: 3e-3
  warmup_steps: 15
  validate_every_steps: 250
  validation_pairs: 200
identifier:
  parser:
    train: {learning_rate: 3.5e-4, warmup_steps: 40, epochs: 3, clip_norm: 5}
  lstm:
    width: 256
    layers: 2
    hidden_width: 256
    arc_width: 64
    dropout: 0.2
    train: {learning_rate: 3e-3, batch_tokens: 1024, epochs: 5, clip_norm: 5}
decode:
  beam: 20
  max_marks: 3
  gate_strength: 3
  gate_threshold: 0.3
