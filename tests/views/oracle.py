import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows_of(episodes, length, stride=1, pad=(0, 0), pad_value=None):
    """Return the windows of these episodes, their mask, and each episode's count of them."""
    how = {"mode": "edge"} if pad_value is None else {"constant_values": pad_value}
    windows, masks, counts = [], [], []
    for episode in map(np.asarray, episodes):
        if not len(episode) or len(episode) + sum(pad) < length:
            counts.append(0)
            continue
        padded = np.pad(episode, [pad] + [(0, 0)] * (episode.ndim - 1), **how)
        windows.append(np.moveaxis(sliding_window_view(padded, length, 0), -1, 1)[::stride])
        masks.append(
            sliding_window_view(np.pad(np.ones(len(episode), bool), pad), length)[::stride]
        )
        counts.append(len(masks[-1]))
    return np.concatenate(windows), np.concatenate(masks), tuple(counts)
