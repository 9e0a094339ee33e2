"""Runs one benchmark: python -m benchmarks NAME [--json]. The exit status is 1 if its target is missed."""

import argparse
import json
import logging
import sys
from importlib import import_module
from pathlib import Path

NAMES = (
    "sample wiener check copies pull scale metrics train accuracy ablation unlabelled loader scan swift referrals serve"
    " overload commands orchestration gate heat_maps busy runtime lane"
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
names = parser.add_subparsers(dest="name", required=True)
commands = {name: names.add_parser(name, argument_default=argparse.SUPPRESS) for name in NAMES.split()}
for command in commands.values():
    command.add_argument("--json", action="store_true", default=False, help="print one line of JSON")
commands["scan"].add_argument("--all", dest="everything", action="store_true", help="every model, not only YOLOv8n")
commands["scan"].add_argument("--seeds", nargs="+", type=int, help="of training; 0 by default")
commands["swift"].add_argument("--sets", nargs="+", choices=("xray", "full-size", "body", "photos"))
commands["swift"].add_argument("--minutes", type=float, help="of the reference's training; 20 by default")
commands["overload"].add_argument("--bundle", type=Path, help="its folder; by default the benchmarks' YOLOv8n")
commands["overload"].add_argument("--seconds", type=float, help="the least that each load lasts; 5 by default")
commands["lane"].add_argument("--seconds", type=float, help="of load; 300 by default")
commands["commands"].add_argument("--sizes", nargs="+", choices=("small", "large"))
commands["ablation"].add_argument("--minutes", type=float, help="of each row; 1 by default")
commands["busy"].add_argument("--loads", nargs="+", choices=("quiet", "busy"))
commands["gate"].add_argument("--trials", type=int, help="of each size; 200 by default")
commands["heat_maps"].add_argument("--sample", type=Path, help="a sample project, after `dvc repro`")
commands["heat_maps"].add_argument(
    "--real", type=Path, help="a project with yolov8 on xray; by default the benchmarks'"
)
commands["heat_maps"].add_argument("--split", choices=("val", "test"), help="test by default")
commands["heat_maps"].add_argument("--images", type=int, help="of the real scans; all by default")
commands["accuracy"].add_argument("--sets", nargs="+", choices=("xray", "body", "photos"))
commands["accuracy"].add_argument("--minutes", type=float, help="of each run; by default its target's own")
commands["train"].add_argument("--minutes", type=float, help="stock Ultralytics' budget; 20 by default")
commands["train"].add_argument("--sets", nargs="+", choices=("xray", "body", "photos"))
commands["train"].add_argument("--seeds", nargs="+", type=int)
commands["unlabelled"].add_argument("--minutes", type=float, help="of each side; 20 by default")
commands["unlabelled"].add_argument("--seeds", nargs="+", type=int)

options = vars(parser.parse_args())
name = options.pop("name")
one_line = options.pop("json")
for package in ("benchmarks", "threatscope"):
    logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger(package).addHandler(logging.StreamHandler())
result = import_module(f"benchmarks.{name}").run(**options)
print(json.dumps(result, indent=None if one_line else 2))
sys.exit(0 if result["met"] else 1)
