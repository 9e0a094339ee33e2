import sys

from projects import command

SCRIPT = """
import sys
import threatscope.runtime.backends.openvino_runner
assert not {"openvino.tools.ovc", "openvino_telemetry"} & sys.modules.keys()

import openvino
convert_model = openvino.convert_model
import openvino.tools.ovc
assert convert_model is openvino.tools.ovc.convert_model
assert not hasattr(openvino, "no_such_name")
print("done")
"""


def test_the_runner_loads_no_converter_and_the_converter_is_still_there(tmp_path):
    assert command(tmp_path, sys.executable, "-c", SCRIPT).stdout == "done\n"
