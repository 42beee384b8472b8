# A fair comparison: each optimizer gets its own range and the same number of trials. See table.csv.
data:
  source: digits
model:
  name: mlp
optimizer:
  choice:
    - {name: sgd, lr: {log: [0.02, 1]}}
    - {name: momentum, lr: {log: [0.003, 0.2]}}
    - {name: nesterov, lr: {log: [0.003, 0.2]}}
    - {name: adagrad, lr: {log: [0.003, 0.1]}}
    - {name: rmsprop, lr: {log: [1e-4, 1e-2]}}
    - {name: adam, lr: {log: [3e-4, 3e-2]}}
train:
  epochs: 10
search:
  compare: optimizer.name
  trials: 24
