"""The networks that every contender trains."""

from torch import nn


def cnn(channels, size, classes):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    dense = nn.Flatten(), nn.Linear(32 * (size // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, classes)
    return nn.Sequential(*block(channels, 16), *block(16, 32), *dense)


def mlp(channels, size, classes):
    hidden = nn.Linear(channels * size**2, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, classes))
