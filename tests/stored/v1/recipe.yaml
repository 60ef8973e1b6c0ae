prepare: {test: 2, validation: 2}
model:
  pretrained: null
  scratch: {vocabulary_size: 300, layers: 1, width: 4, heads: 1, feed_forward_width: 4}
train: {engine: local, batch_tokens: 256, max_steps: 2}
decode: {beam: 2, max_tokens: 4}
evaluate: {language_model: null}
tracking: {enabled: false}
