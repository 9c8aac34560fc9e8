"""Train from an HDF5 file with Lightning, and resume after being killed.

    python examples/lightning_hdf5.py FOLDER

Kill it at any moment, and run it again with the same folder. It goes on from its last step, and
ends with the weights of an unbroken run.
"""

import sys
from pathlib import Path

import h5py
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits

from ndbatch import NDArrayIter, open_array
from ndbatch.torch import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch, number):
        print(f"epoch {self.current_epoch}, batch {number}: {batch.index[:3].tolist()}", flush=True)
        x, y = batch
        return torch.nn.functional.cross_entropy(self.layer(x), y)

    def test_step(self, batch, _):
        x, y = batch
        right = (self.layer(x).argmax(1) == y).float().mean()
        self.log("accuracy", right, batch_size=float(len(y)), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def write_digits(path):
    with h5py.File(unfinished := path.with_suffix(".new"), "w") as file:
        x, file["y"] = load_digits(return_X_y=True)
        file.create_dataset("x", data=x.astype("float32"), chunks=(64, 64), compression="gzip")
    unfinished.rename(path)


def main():
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    if not (path := folder / "digits.h5").exists():
        write_digits(path)
    x, y = open_array(path, "x"), open_array(path, "y")
    train = DataLoader(NDArrayIter(x[:1500], y[:1500], 128, shuffle=True))
    test = DataLoader(NDArrayIter(x[1500:], y[1500:], 128))

    lightning.seed_everything(0)  # It fixes the shuffle too.
    saving = ModelCheckpoint(folder, "latest", every_n_train_steps=1, enable_version_counter=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saving], **quiet)
    model, latest = Classifier(), folder / "latest.ckpt"
    trainer.fit(model, train, ckpt_path=latest if latest.exists() else None)
    print(f"accuracy {trainer.test(model, test, verbose=False)[0]['accuracy']:.3f}")


if __name__ == "__main__":
    main()
