"""Train a small network on random patches of MRI, then segment a whole volume and stitch it.

The volume is the ICBM 152 template of 2009, an average of 152 real brain scans, with its maps of
grey and white matter (Fonov, Evans, McKinstry, Almli and Collins; McConnell Brain Imaging Centre,
McGill University). It comes in nilearn's package.

    pip install nilearn matplotlib torch
    python examples/segment_volume.py   # about a minute on a CPU; writes segmentation.png
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import numpy as np
import torch
from nilearn import datasets

from ndbatch import NDArrayIter, open_array

CLASSES = ("neither", "grey matter", "white matter")
PATCH = (32, 32, 32)
# The network trains on the back and the front of the brain, and never sees the slab between them.
HELD_OUT = slice(100, 140)


def write_scans(folder: Path) -> None:
    """Save the whole volume, and two parts of unlike sizes as scans to train on."""
    raw = datasets.load_mni152_template().get_fdata(dtype=np.float32)
    grey, white = (
        load().get_fdata()
        for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    label = np.argmax([1 - grey - white, grey, white], 0).astype(np.uint8)
    # An average has no noise, and its brightness alone would nearly give the labels.
    raw += np.random.default_rng(0).normal(0, 0.15, raw.shape).astype(np.float32)
    parts = {"whole": slice(None), "train0": slice(HELD_OUT.start)}
    for name, part in (parts | {"train1": slice(HELD_OUT.stop, None)}).items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            for key, values in (("raw", raw), ("label", label)):
                file.create_dataset(key, data=values[:, part], chunks=PATCH, compression=1)


def with_channel(patches: np.ndarray) -> np.ndarray:
    return patches[:, None] * 2 - 1


def train(folder: Path, epochs: int) -> torch.nn.Module:
    raw, label = (
        open_array(folder / "train*.h5", key, axis=None).patches(PATCH, stride=1)
        for key in ("raw", "label")
    )
    it = NDArrayIter(
        raw.map(with_channel),
        label,
        batch_size=4,
        shuffle=True,
        epoch_size=200,
        groups="segments",  # As many patches from each scan, whatever its size.
        label_dtype="int64",
        backend="torch",
        seed=0,
    )
    torch.manual_seed(0)
    layers = [torch.nn.Conv3d(1, 8, 3, padding=1), torch.nn.ReLU()]
    layers += [torch.nn.Conv3d(8, 8, 3, padding=1), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Conv3d(8, len(CLASSES), 1))
    model.to(memory_format=torch.channels_last_3d)  # Convolutions are faster that way.
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(it))
    for x, y in it.repeat(epochs):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()
    decoded = it.stats()["chunks_decoded"]
    print(f"trained on {epochs * it.num_data:,} of {len(raw):,} patches; {decoded} chunks decoded")
    return model


def predict(model: torch.nn.Module, path: Path) -> np.ndarray:
    """Return each voxel's class. Where patches overlap, their scores are added."""
    volume = open_array(path, "raw", axis=None)
    patches, scores = volume.patches((64, 64, 64), stride=56), np.zeros((3, *volume.shape[1:]))
    it = NDArrayIter(
        patches.map(with_channel), patches.positions, 2, False, "keep", backend="torch"
    )
    with torch.no_grad():
        for x, positions in it:
            for own, (_, *corner) in zip(model(x).softmax(1), positions.tolist(), strict=True):
                scores[(..., *(slice(low, low + 64) for low in corner))] += own.numpy()
    return scores.argmax(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--picture", default="segmentation.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_scans(folder := Path(name))
        found = predict(train(folder, options.epochs), folder / "whole.h5")
        raw, label = (open_array(folder / "whole.h5", key).read() for key in ("raw", "label"))
    for code in (1, 2):
        ours, true = found[:, HELD_OUT] == code, label[:, HELD_OUT] == code
        dice = 2 * (ours & true).sum() / (ours.sum() + true.sum())
        print(f"Dice on the held-out slab, {CLASSES[code]}: {dice:.2f}")
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
    pictures = {"MRI, with noise": raw, "the template's labels": label, "predicted": found}
    for own, (title, volume) in zip(axes, pictures.items(), strict=True):
        plane = volume[:, (HELD_OUT.start + HELD_OUT.stop) // 2].T
        own.imshow(plane, "gray" if volume is raw else "cividis", origin="lower")
        own.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.picture)
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()
