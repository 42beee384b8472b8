# What `make demo` runs: scikit-learn's 8x8 digits, which need no download.
name: demo
data:
  source: digits
model:
  name: cnn
  width: 16
optimizer:
  name: {choice: [momentum, adamw, muon]}
augment:
  rotate_deg: {uniform: [0, 15]}
regularize:
  dropout: {choice: [0, 0.2]}
train:
  epochs: 10
search:
  trials: 8
