"""The file that MLflow stores with each version, for `mlflow.pyfunc.load_model`. All it does is call `Detector`.

threatscope never imports it. Its copies run under later versions of threatscope, so it uses the public API only.
"""

import base64
from typing import Any

import mlflow
from mlflow.types.type_hints import TypeFromExample

from threatscope import Detector


class Model(mlflow.pyfunc.PythonModel):
    """A detector in the form that MLflow loads and serves."""

    def load_context(self, context: Any) -> None:
        """Load the bundle that is stored with this version."""
        self.detector = Detector.load(context.artifacts["bundle"])

    # MLflow enforces most hints. This one means "whatever the caller gives".
    def predict(self, context: Any, model_input: TypeFromExample, params: Any = None) -> Any:
        """Return a scan's result, as JSON, for each image.

        The input is a file's bytes, a list of them, or a table with an `image` column. Over HTTP they are base64.
        """
        images = model_input["image"] if hasattr(model_input, "keys") else model_input
        images = [images] if isinstance(images, bytes | str) else images
        # Text is never taken as a path: a caller must not read the server's files.
        return [result.as_json() for result in self.detector.scan([_file_bytes(image) for image in images])]


def _file_bytes(image: Any) -> Any:
    """Decode base64. Text that is not base64 becomes an empty file, which a scan reports as unreadable."""
    try:
        return base64.b64decode(image) if isinstance(image, str) else image
    except ValueError:
        return b""


mlflow.models.set_model(Model())
