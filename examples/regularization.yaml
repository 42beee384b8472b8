# Each regularizer at three strengths, one at a time, scored over two seeds. The winner is served as a bag.
data:
  source: digits
  val_fraction: 0.3
  test_fraction: 0.3
model:
  name: mlp
regularize:
  choice:
    - {}
    - {l1: {log: [1e-6, 1e-4], steps: 3}}
    - {l2: {log: [1e-5, 1e-3], steps: 3}}
    - {dropout: {uniform: [0.1, 0.5], steps: 3}}
    - {input_noise: {uniform: [0.1, 0.5], steps: 3}}
    - {label_smoothing: {uniform: [0.05, 0.25], steps: 3}}
search:
  strategy: grid
  repeats: 2
evaluate:
  bagging: 5
