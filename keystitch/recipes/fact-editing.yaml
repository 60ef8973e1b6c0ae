# Revising drafts to agree with triples, with a small LSTM editor. Give it enriched WebNLG or WebEdit as the corpus.
name: fact-editing
task: fact-editing
method: dba  # as good as reseal here, and cheaper; see docs/relations.md
compare: [base, reseal]
prepare: {min_words: 1, max_words: 128, deduplicate: true}
model:
  pretrained: null
  architecture: editor
  dropout: 0.1
  scratch: {vocabulary_size: 3000}
  editor: {embedding_width: 96, width: 128}
train:
  batch_tokens: 1536
  learning_rate: 4e-3
  epochs: 12
  validation_pairs: 300
identifier:
  lstm:
    width: 128
    hidden_width: 128
    arc_width: 48
    dropout: 0.2
    train: {batch_tokens: 2048, epochs: 3}
decode:
  beam: 16
  length_penalty: 0
  prefer_met: false
  no_repeat_words: 0
  max_tokens: 128
  gate_strength: 0.5
