"""fastai's `fine_tune` on images/train, for as many epochs as fit in the time. It prints the test error and the epochs.

python benchmarks/fastai_peer.py TIMM_MODEL SIDE SECONDS
"""

import sys
import time
import timeit

BEGAN = time.monotonic()

import torch  # noqa: E402
from fastai.vision import all as fastai  # noqa: E402

name, side, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
fastai.set_seed(0)
loaders = fastai.ImageDataLoaders.from_folder(
    "images/train",
    valid_pct=0.1,
    seed=0,
    bs=32,
    num_workers=0,
    item_tfms=fastai.Resize(side),
    batch_tfms=fastai.aug_transforms(),
)
learner = fastai.vision_learner(loaders, name, **({"img_size": side} if name.startswith("vit") else {}))
learner.model.to(memory_format=torch.channels_last)
forward = learner.model.forward
# Its own mixed precision is for GPUs alone, so this gives it the bfloat16 that spotsweep has.
learner.model.forward = lambda images: torch.autocast("cpu", torch.bfloat16)(forward)(images).float()

# The time of a step decides the number of epochs. Measuring it is not counted against fastai.
setup_seconds = time.monotonic() - BEGAN
learner.unfreeze()
images, _ = loaders.one_batch()
state = {key: value.clone() for key, value in learner.model.state_dict().items()}
step_seconds = min(timeit.repeat(lambda: learner.model.train()(images).sum().backward(), number=1, repeat=4))
image_seconds = step_seconds / len(images)
learner.model.load_state_dict(state)
learner.model.zero_grad()

files = fastai.get_image_files("images/test")
left = seconds - setup_seconds - len(files) * image_seconds / 3
epochs = max(1, round(left / (len(loaders.train_ds) * image_seconds)))  # The frozen epoch before them is not counted.
with learner.no_bar(), learner.no_logging():
    learner.fine_tune(epochs)
    probabilities, _ = learner.get_preds(dl=loaders.test_dl(files))
wrong = sum(
    loaders.vocab[index] != file.parent.name for index, file in zip(probabilities.argmax(1), files, strict=True)
)
print(wrong / len(files), epochs)
