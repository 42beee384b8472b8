# Optimizer, augmentation and regularization together.
data:
  source: fashion-mnist
model:
  name: cnn
  width: 16
optimizer:
  name: {choice: [nesterov, adamw, muon]}
augment:
  flip: {choice: [false, true]}
  shift: {choice: [0, 0.04]}
regularize:
  dropout: {uniform: [0, 0.3]}
  label_smoothing: {choice: [0, 0.1]}
train:
  epochs: 3
search:
  trials: 6
