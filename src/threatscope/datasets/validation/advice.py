"""What to do about each rule's findings. The dataset report shows it under the rule's name."""

_SET_ASIDE = "To go on without these images, name the rule in validate.set_aside.rules."
_NOTHING = "Nothing needs doing."

ADVICE = {
    # Images and labels that cannot be used.
    "ambiguous-image": "Name each image by its path in the labels, or give the images different names.",
    "bad-box": f"Correct the corners, so that the top left one comes first. {_SET_ASIDE}",
    "bad-label": f"Correct each label at the file and line given. {_SET_ASIDE}",
    "box-outside": f"Check that the labels were made for images of this size, and draw these boxes again. {_SET_ASIDE}",
    "corrupt-image": f"Copy or export these files again. {_SET_ASIDE}",
    "empty-box": "Draw these boxes again. An image that has no other threat is set aside until then.",
    "nameless-object": "Give each object its class. Its image is set aside until then.",
    "no-box": "Draw a box around each marked threat, or remove the mark if it is none.",
    "no-group": f"Give each image its group, in the labels or in a side table. {_SET_ASIDE}",
    "no-labels": "Add labelled images, or mend those that were set aside.",
    "unknown-class": "Correct the label, or add the class at the end of the list of classes.",
    "wrong-size": "Use the images that were labelled, or scale the labels to these.",
    # Labels that may be missing.
    "labelled-elsewhere": "Add these images again, together with the labels that the other delivery has for them.",
    "lossy-export": "If anyone drew rotated boxes, polygons or masks, export again as COCO or as CVAT for images.",
    "missing-image": "Add the missing images, or correct their names in the labels.",
    "unlabelled": "Add their labels. They are not used until then. Each line of the list says what else may be done.",
    "unlabelled-split": "Find the labels of this split, and add them. Its images cannot be taken as clean.",
    "unread-file": "If the file holds labels, export them in a format that is read. If not, move it out of the data.",
    # Labels that may be wrong.
    "classes-disagree": "Find out which list of classes the labels were made with: the order decides each box's class.",
    "clipped-box": "A pixel or two is rounding. If it is more, check that the labels were made for this very image.",
    "copies-disagree": (
        "Decide which labels are right, and correct the others. Start at the top: a threat that is labelled clean "
        "teaches the model to miss it."
    ),
    "crowd": "Give each object a box of its own. A crowd is neither trained on nor scored.",
    "extra-columns": "Check what the last values of these rows mean. If one is an angle, export the 4 corners instead.",
    "several-annotations": "Mark the right annotation of each task as ground truth, and export again.",
    "threat-removed": "Look at each image. If the threat is there, correct the newer labels and add them again.",
    "whole-image-box": "If the box only says what the image shows, draw it around the object instead.",
    # Classes.
    "class-missing": "Add images of the class, from several groups. A split without it cannot teach or measure it.",
    "empty-class": "Add images of the class. Until then, do not count on the model to find it.",
    "maybe-context": "If the class is no threat, as a person is, pass --context or add it to ingest.context.",
    "similar-classes": "If the names mean one class, merge them with --rename or ingest.rename.",
    "unnamed-classes": "Add the data.yaml or classes.txt that the labels were made with.",
    # A model's labels.
    "model-labelled": "Have a person correct these labels and add them again. If one has, pass --labels confirmed.",
    "training-only": (
        "Nothing needs doing: validation and test data stay as they were. To correct a label there, correct it in the "
        "delivery that it came in."
    ),
    # Splits.
    "dicos-ids": "Name each image's bag as its unit or its group, with a side table or a pattern on the file name.",
    "empty-split": "Add images of more groups. Images that a model chose or labelled go to training only.",
    "joins-splits": "Check each image's group. If it is right, the image must stay out of use.",
    "leak": "The image nearer to training is set aside. Train again any model that was trained on it.",
    "one-scene": "Name each image's recording or session as its group, with --group or ingest.group. Add other scenes.",
    "split-kept": "Leave it so: models may have trained on it. To have it as test data, collect a new image instead.",
    # The dataset as a whole.
    "class-ratio": "Resampling changed the share of threats, which is a fault of threatscope. Turn the step off.",
    "no-clean-images": "Add images without a threat, from the same scanners, and label them as clean.",
    "not-balanced": "Add training images of the kind that is missing, or turn balance.enabled off.",
    "over-window": "If the bright parts of these images matter, set ingest.window to a range that holds them.",
    # What was mended.
    "class-spelling": "If the spellings mean different classes, give them different names in the labels.",
    "dicos-report": "Nothing needs doing, unless the report holds your labels. Then export them in another format.",
    "empty-object": _NOTHING,
    "mask-not-crowd": "If a mask does cover several objects, give each a mask of its own.",
    "repeated-box": _NOTHING,
    "superseded": _NOTHING,
    "turned-labels": "Check in the pictures that the boxes lie on their objects.",
}


def advice_for(rule: str) -> str:
    """Return what to do about a rule's findings. A rule that is not listed is one of the user's expectations."""
    return ADVICE.get(rule, "This expectation is set in params.yaml. Correct the data, or change the expectation.")
