"""From a folder of labelled images to a promotion and a scan. Run it as a script, or cell by cell as a notebook.

python folder_to_promotion.py FOLDER NEW_PROJECT ['{"models.gema.train.steps": 500}']
"""

# %% In a notebook, set these three by hand.
import json
import sys
from pathlib import Path

import threatscope

folder = Path(sys.argv[1])
project_folder = Path(sys.argv[2])
settings = json.loads(sys.argv[3]) if len(sys.argv) > 3 else {"models.gema.train.minutes": 30}

# %% Check the images and their labels where they lie. Nothing is written.
checked = threatscope.check(folder)
print(checked)
if not checked.passed:
    sys.exit("The labels have errors. Mend them, and run this again.")

# %% Make a project with one dataset, `xray`, and one model, `gema`. Your images replace its generated sample.
project = threatscope.Project.create(project_folder, only=["xray"], images=50)
print(project.add("xray", folder, best_start=False))  # By default, `add` may put a better model beside `gema`.
project.configure(settings)

# %% Split, train, package, evaluate and register. The new version is the challenger.
project.reproduce()
print(project.evaluate("gema@challenger"))

# %% Ask the gate. Only a pass puts the version into service, and any verdict goes into the record.
promotion = project.promote("gema", reason="The first model on our own images")
print(promotion)
print(project.history("gema"))

# %% Scan. The model's bare name means its champion, and there is none unless the gate passed.
if promotion.promoted:
    detector = project.detector("gema")
else:
    print(f"Nothing is in service: the verdict is {promotion.verdict}. The scan below only tries the challenger out.")
    detector = project.detector("gema@challenger")

result = detector.scan(folder / checked.images["name"][0])[0]
print(f"{detector.version} says {result.decision} of {result.source}.", result.error or "", *result.reasons)
for detection in result.detections:
    print(detection.name, round(detection.score, 2), detection.box_xyxy)
