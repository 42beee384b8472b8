"""fastai's `fine_tune`, for as many epochs as fit in the time. It prints the test score and the epochs.

The images are in the class folders of images/train and images/test, or have their tags in images/labels.csv.

python benchmarks/fastai_peer.py TIMM_MODEL SIDE SECONDS
"""

import sys
import time
import timeit
from pathlib import Path

BEGAN = time.monotonic()

import pandas as pd  # noqa: E402
import torch  # noqa: E402
from fastai.vision import all as fastai  # noqa: E402
from sklearn.metrics import average_precision_score, f1_score  # noqa: E402

name, side, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
fastai.set_seed(0)
options = {"valid_pct": 0.1, "seed": 0, "bs": 32, "num_workers": 0}
options |= {"item_tfms": fastai.Resize(side), "batch_tfms": fastai.aug_transforms()}
has_tags = Path("images/labels.csv").exists()
if has_tags:
    table = pd.read_csv("images/labels.csv", keep_default_na=False)
    train, test = table[table.split == "train"], table[table.split == "test"]
    loaders = fastai.ImageDataLoaders.from_df(train, "images", label_delim="|", **options)
else:
    loaders = fastai.ImageDataLoaders.from_folder("images/train", **options)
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

files = test if has_tags else fastai.get_image_files("images/test")
left = seconds - setup_seconds - len(files) * image_seconds / 3
epochs = max(1, round(left / (len(loaders.train_ds) * image_seconds)))  # The frozen epoch before them is not counted.
with learner.no_bar(), learner.no_logging():
    learner.fine_tune(epochs)
    probabilities, _ = learner.get_preds(dl=loaders.test_dl(files))
if has_tags:
    truth = [[tag in tags.split("|") for tag in loaders.vocab] for tags in test.tags]
    f1 = max(f1_score(truth, probabilities > threshold, average="macro") for threshold in (0.2, 0.3, 0.4, 0.5))
    print(f"F1 {f1:.3f}, mAP {average_precision_score(truth, probabilities):.3f}, {epochs} epochs")
else:
    labels = [loaders.vocab[index] for index in probabilities.argmax(1)]
    print(sum(label != file.parent.name for label, file in zip(labels, files, strict=True)) / len(files), epochs)
