"""Draw the manual's pictures, from what real iterators and views give.

`python docs/pictures/draw.py [FOLDER]` writes them there, or beside this file.
"""

import sys
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ndbatch import NDArrayIter, view

COLOURS = ["#a6cee3", "#fdbf6f", "#b2df8a"]
PLAIN, FALSE = COLOURS[0], "#e8e8e8"


def canvas(width, height):
    """Return axes on which a cell is 1 by 1, with y running down."""
    axes = Figure(figsize=(width * 0.3, height * 0.3)).add_axes((0, 0, 1, 1))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.axis("off")
    return axes


def words(axes, x, y, text, **style):
    axes.text(x, y + 0.5, text, **{"va": "center", "size": 9, **style})


def cells(axes, x, y, values, colours):
    for place, (value, colour) in enumerate(zip(values, colours, strict=True)):
        axes.add_patch(Rectangle((x + place, y), 1, 1, facecolor=colour, edgecolor="white"))
        words(axes, x + place + 0.5, y, value, ha="center")


def masked(axes, x, y, values, mask, colour=PLAIN):
    cells(axes, x, y, values, [colour if real else FALSE for real in mask])


def tails():
    axes, y = canvas(29, 13), 0.5
    notes = {
        "pad": ["Grey is filler, and its mask is false."],
        "discard": ["8 and 9 are dropped."],
        "keep": ["The last batch is short."],
        "roll_over": ["8 and 9 wait …", "… and open the next epoch."],
    }
    for tail, lines in notes.items():
        words(axes, 0.3, y, f'"{tail}"', family="monospace")
        it = NDArrayIter(np.arange(10), batch_size=4, last_batch_handle=tail)
        for line in lines:
            for number, batch in enumerate(it):
                masked(axes, 4.5 + 4.5 * number, y, batch.data[0], batch.mask)
                for place, real in enumerate(batch.mask):
                    x = 5 + 4.5 * number + place
                    words(axes, x, y + 0.9, "FT"[int(real)], ha="center", size=7, color="dimgray")
            words(axes, 18.5, y, line)
            words(axes, 4.3, y + 0.9, "mask", ha="right", size=7, color="dimgray")
            y += 2.5
    return axes.figure


def samples():
    axes = canvas(31, 13)
    words(axes, 0.5, 0.3, "windows(3, episodes=[4, 3], pad=(1, 0))", family="monospace", size=8)
    owners = np.repeat([0, 1], [4, 3])
    cells(axes, 1.5, 2, range(7), [COLOURS[owner] for owner in owners])
    words(axes, 9, 2, "two episodes")
    windows = view(np.arange(7)).windows(3, episodes=[4, 3], pad=(1, 0))
    for number, (steps, mask) in enumerate(zip(windows.read(), windows.mask.read(), strict=True)):
        masked(axes, steps[-1] - 0.5, 3.8 + 1.3 * number, steps, mask, COLOURS[owners[steps[-1]]])
    words(axes, 0.5, 11.3, "No window crosses episodes. Grey is padding.")

    words(axes, 17, 0.3, "patches((4, 4))", family="monospace", size=8)
    image = np.zeros((8, 11))
    for row in range(len(image)):
        cells(axes, 17, 2 + row, [""] * image.shape[1], [PLAIN] * image.shape[1])
    for _, top, left in view(image[None]).patches((4, 4)).positions.read():
        axes.add_patch(Rectangle((17.1 + left, 2.1 + top), 3.8, 3.8, fill=False, linewidth=1.2))
        words(axes, 19 + left, 3.5 + top, f"({top}, {left})", ha="center")
    words(axes, 17, 11.3, "The last is flush with the end. Each shows its corner.")
    return axes.figure


def piles():
    axes = canvas(29, 11.5)
    order = NDArrayIter(np.arange(18), shuffle=True, seed=0).idx
    pile_of = order.argsort() // 6
    titles = ["the compressed file", "the scratch file", "the epoch"]
    for y, title in zip((1.3, 5.5, 9.7), titles, strict=True):
        words(axes, 0.3, y, title)
    for number in range(3):
        x, own = 7 + 7 * number, slice(6 * number, 6 * number + 6)
        cells(axes, x, 1.3, range(18)[own], [COLOURS[pile] for pile in pile_of[own]])
        words(axes, x + 3, 0.3, f"chunk {number}", ha="center", size=8)
        cells(axes, x, 5.5, np.sort(order[own]), [COLOURS[number]] * 6)
        words(axes, x + 3, 4.5, f"pile {number}", ha="center", size=8)
        cells(axes, x, 9.7, order[own], [COLOURS[number]] * 6)
    words(axes, 7, 3, "↓  One scan decodes each chunk once, and deals its rows.")
    words(axes, 7, 7.6, "↓  Each pile is read in turn, in the order of the shuffle.")
    return axes.figure


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ndbatch"}):
        for draw in (tails, samples, piles):
            metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            draw().savefig(folder / f"{draw.__name__}.svg", metadata=metadata)
