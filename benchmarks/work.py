"""What each row of the benchmark asks of every contender: Adam at a constant rate, over a grid of rates."""

from dataclasses import dataclass

PRETRAINED = "resnet18.a1_in1k"
ROTATE_DEG, SHIFT, BRIGHTNESS = 10, 0.075, 0.2


@dataclass(frozen=True)
class Work:
    model: str  # cnn, mlp or init's own sweep on Fashion-MNIST; frozen or resnet on the photos, with flips alone.
    trials: int
    epochs: int
    contenders: str
    photos: int = 500

    @property
    def on_photos(self):
        return self.model in ("frozen", "resnet")

    @property
    def batch_size(self):
        return 32 if self.on_photos else 128

    @property
    def rates(self):
        low = 1e-4 if self.model == "resnet" else 5e-4
        return [low * 8 ** (index / (self.trials - 1)) for index in range(self.trials)]


ROWS = {
    "cnn": Work("cnn", 8, 3, "SFHU"),
    "mlp": Work("mlp", 8, 10, "SFHU"),
    "frozen": Work("frozen", 12, 3, "SU"),
    "resnet": Work("resnet", 2, 2, "SF"),
    "gpu-cnn": Work("cnn", 32, 5, "SF"),
    "gpu-muon": Work("init", 8, 4, "S"),
    "gpu-resnet": Work("resnet", 8, 6, "S", photos=4500),
}
