"""Small documents as labelling tools write them, for images of 100x80 pixels."""

import json

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from builders import boxes_of

BOX = (10, 20, 30, 60)
ROW = "0 0.2 0.5 0.2 0.5"  # BOX, on a 100x80 image
TRIANGLE = [50, 20, 90, 20, 70, 60]
# A rectangle of 40x10 at (30, 35), and the box around it once it is rotated by 90 degrees about its centre.
LYING, STANDING = (30, 35, 70, 45), (45, 20, 55, 60)


def corners(dataset):
    """Return the corners of the dataset's boxes, in the order of `boxes_of`."""
    return [box[2:] for box in boxes_of(dataset)]


def painted(dataset):
    """Return the (row, column) of each pixel of the dataset's only run-length mask."""
    (mask,) = [mask for mask in dataset.boxes["mask"].drop_nulls() if "counts" in mask]
    return np.argwhere(coco_mask.decode(json.loads(mask))).tolist()


def coco(*annotations, names=("a.jpg",), **more):
    return {
        "images": [{"id": id_, "file_name": name, "width": 100, "height": 80} for id_, name in enumerate(names, 1)],
        "categories": [{"id": 1, "name": "knife"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    } | more


def cvat(content):
    return f'<annotations><image id="0" name="a.jpg" width="100" height="80">{content}</image></annotations>'


def datumaro(*annotations):
    item = {"id": "a", "annotations": [{"label_id": 0} | annotation for annotation in annotations]}
    return {"categories": {"label": {"labels": [{"name": "knife"}]}}, "items": [item]}


def labelme(*drawn, **more):
    """Return a labelme file for shapes given as (shape type, points, other fields)."""
    listed = [{"label": "knife", "shape_type": kind, "points": points} | rest for kind, points, rest in drawn]
    return {"shapes": listed, "imagePath": "..\\old\\name.jpg", "imageWidth": 100, "imageHeight": 80} | more


def region(**value):
    """Return a Label Studio region."""
    return {"original_width": 100, "original_height": 80, "value": value}


def task(address, *result, **more):
    """Return a Label Studio task with one annotation, which has the regions in `result`."""
    return {"id": 1, "annotations": [{"result": list(result)}], "data": {"image": address}} | more


RECTANGLE = region(x=10, y=25, width=20, height=50, rectanglelabels=["knife"])


SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) - 0.5


def circle(count):
    """Return (count, 2) points on the unit circle."""
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def rotated(points, degrees, pivot=(0, 0)):
    """Return the points rotated clockwise on the screen. It uses OpenCV, whose angles go counter-clockwise."""
    return cv2.transform(points[None], cv2.getRotationMatrix2D(tuple(map(float, pivot)), -degrees, 1))[0]


RUNS = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [800, 160, 7040]}}  # Columns 10 and 11.


def brush(runs):
    """Return Label Studio's bit-packed runs, from pairs of a value and a count of pixels."""
    bits = f"{4 * sum(count for _, count in runs):032b}{7:05b}" + 4 * f"{15:04b}"
    bits += "".join(f"100{4 * count - 1:016b}{value:08b}" for value, count in runs)
    return np.packbits(list(map(int, bits))).tolist()
