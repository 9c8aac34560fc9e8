"""What `ndbatch.torch.DataLoader` does for each kind of trainer. Nothing here imports one."""

from ndbatch.trainers.dealt import DealtEpochs
from ndbatch.trainers.epochs import Epochs
from ndbatch.trainers.lightning import recover_state
from ndbatch.trainers.share import Share

__all__ = ["DealtEpochs", "Epochs", "Share", "recover_state"]
