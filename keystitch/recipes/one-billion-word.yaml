# The starter, trained further for two cores, with a datastore. Give it One Billion Word with --set corpus=PATH.
extends: compare
name: one-billion-word
compare: []
prepare: {train: null}
model: {pretrained: starter, lora_rank: null, datastore_sentences: 300_000}
train: {batch_tokens: 768, learning_rate: 1e-3, max_cpu_minutes: 55, validation_pairs: 100, checkpoint_every_steps: 50}
decode: {figure_penalty: 0.3, shortfall_penalty: 0.4}
