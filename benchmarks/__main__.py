"""python -m benchmarks NAME [--json]. Exits with 1 if the target is missed."""

import argparse
import json
import sys
from importlib import import_module

NAMES = ("sample", "wiener", "check", "copies", "pull", "scale", "metrics", "scan", "serve", "orchestration")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=NAMES)
parser.add_argument("--json", action="store_true", help="print one line of JSON")
parser.add_argument("--all", action="store_true", help="for scan: every model, not only YOLOv8n on X-ray scans")
arguments = parser.parse_args()
result = import_module(f"benchmarks.{arguments.name}").run(*[True] * (arguments.all and arguments.name == "scan"))
print(json.dumps(result, indent=None if arguments.json else 2))
sys.exit(0 if result["met"] else 1)
