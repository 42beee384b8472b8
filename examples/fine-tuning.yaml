# A pretrained network, first with its backbone frozen and then whole. It runs as written on the digits;
# for your photos, add --set data.source=/path/to/photos --set data.image_size=224
data:
  source: digits
  image_size: 32
model:
  name: timm/resnet18.a1_in1k
  freeze: {choice: [backbone, none]}
optimizer:
  lr: {log: [3e-4, 1e-3], steps: 2}
regularize:
  label_smoothing: 0.1
train:
  epochs: 4
search:
  strategy: grid
