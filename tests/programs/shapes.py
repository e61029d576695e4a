"""Pictures of squares and discs, labelled with classes, boxes and masks as PaddleX reads them."""

import cv2
import numpy as np

LABELS = ("square", "disc")
_COLOURS = ((40, 60, 220), (220, 180, 40))


def _outline(kind, x, y, size):
    if kind == 0:
        return np.array([(x, y), (x + size, y), (x + size, y + size), (x, y + size)])
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    unit = np.stack([np.cos(angles), np.sin(angles)], 1)
    return np.round((unit + 1) * size / 2 + (x, y)).astype(int)


def write(folder, count=8, side=64):
    """Each picture has one or two shapes of one kind."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = np.random.RandomState(0)
    lists = {"classes": [], "masks": [], "boxes": []}
    for i in range(count):
        kind, objects = i % 2, ""
        image = numbers.randint(0, 80, (side, side, 3)).astype("uint8")
        mask = np.zeros((side, side), "uint8")
        for _ in range(1 + i // 2 % 2):
            size = int(numbers.randint(side // 4, side // 2))
            x, y = numbers.randint(1, side - size - 1, 2).tolist()
            outline = _outline(kind, x, y, size).astype("int32")
            cv2.fillPoly(mask, [outline], kind + 1)
            objects += (
                f"<object><name>{LABELS[kind]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
                f"<xmax>{x + size}</xmax><ymax>{y + size}</ymax></bndbox></object>"
            )
        image[mask > 0] = image[mask > 0] // 3 + _COLOURS[kind]
        cv2.imwrite(str(folder / f"{i}.png"), image)
        cv2.imwrite(str(folder / f"{i}.mask.png"), mask)
        (folder / f"{i}.xml").write_text(
            f"<annotation><size><width>{side}</width><height>{side}</height></size>"
            f"{objects}</annotation>"
        )
        for name, label in (("classes", kind), ("masks", f"{i}.mask.png"), ("boxes", f"{i}.xml")):
            lists[name].append(f"{i}.png {label}")
    lists.update(labels=LABELS, mask_labels=("background", *LABELS))
    for name, lines in lists.items():
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
