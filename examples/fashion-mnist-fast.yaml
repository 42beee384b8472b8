# One well-tuned trial, for the best accuracy in five minutes on two cores.
data:
  source: fashion-mnist
  val_fraction: 0.03
model:
  name: cnn
  width: 32
optimizer:
  name: muon
  weight_decay: 0.02
augment:
  flip: true
  shift: 0.04
  erase: 0.25
regularize:
  label_smoothing: 0.1
train:
  epochs: 31
  batch_size: 256
  patience: null
