# Text from triples with t5-small, on two cores. Give it WebNLG, or your own triples, with --set corpus=FOLDER.
name: data-to-text
task: data-to-text
compare: [base, dba]
prepare: {min_words: 1, deduplicate: true}
model:
  pretrained: google-t5/t5-small
  lora_rank: 16
  dropout: 0
train:
  batch_tokens: 512
  learning_rate: 3e-3
  warmup_steps: 15
  max_steps: 600
  validate_every_steps: 300
  validation_pairs: 150
identifier:
  lstm:
    width: 192
    hidden_width: 192
    arc_width: 64
    dropout: 0.2
    train: {learning_rate: 4e-3, batch_tokens: 2048, epochs: 10, max_steps: null, validation_pairs: 1000}
decode:
  beam: 8
  no_repeat_words: 0
  gate_strength: 0.5
  bank_words: false
