# Which augmentations help when there are few images? Most of the digits are held out, to leave few.
data:
  source: digits
  image_size: 16
  val_fraction: 0.4
  test_fraction: 0.4
model:
  name: cnn
  width: 16
augment:
  flip: {choice: [false, true]}
  shift: {uniform: [0, 0.2]}
  rotate_deg: {uniform: [0, 30]}
  zoom: {uniform: [0, 0.3]}
  erase: {choice: [0, 0.5]}
  mixup: {choice: [0, 0.4]}
search:
  trials: 16
