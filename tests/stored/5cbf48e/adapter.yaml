task: instructions
corpus: corpus.jsonl
prepare: {test: 2, validation: 2}
model: {pretrained: example/base, lora_rank: 1}
train: {engine: local, batch_tokens: 256, max_steps: 2}
decode: {beam: 2, max_tokens: 12}
evaluate: {language_model: null}
tracking: {enabled: false}
