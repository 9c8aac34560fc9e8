import itertools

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


def patches_of(rows, shape, stride=None, at=None, pad_value=None):
    """Return the patches of these rows, their mask, their positions and each row's count."""
    if at is None:
        at, strides = [], np.broadcast_to(stride or shape, len(shape))
        for number, row in enumerate(rows):
            ends = np.maximum(np.subtract(row.shape[-len(shape) :], shape), 0)
            starts = (
                sorted({*range(0, end, n), end}) for end, n in zip(ends, strides, strict=True)
            )
            at += [(number, *corner) for corner in itertools.product(*starts)]
    margin, patches, masks = max(*shape, *np.abs(at)[:, 1:].ravel()) * 2, [], []
    pad = [(0, 0)] * (rows[0].ndim - len(shape)) + [(margin, margin)] * len(shape)
    padded = [np.pad(row, pad, constant_values=pad_value or 0) for row in rows]
    real = [np.pad(np.ones(row.shape, bool), pad) for row in rows]
    for number, *corner in at:
        box = [slice(margin + low, margin + low + n) for low, n in zip(corner, shape, strict=True)]
        patches.append(padded[number][(..., *box)])
        masks.append(real[number][(..., *box)])
    counts = tuple(np.bincount(np.array(at)[:, 0], minlength=len(rows)))
    return np.array(patches), np.array(masks), np.array(at), counts
