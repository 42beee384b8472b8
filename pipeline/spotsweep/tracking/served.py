"""The code of the MLflow model. It runs where spotsweep is not installed, from the modules in its artifacts."""

import base64
import runpy
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class ImageClassifier(PythonModel):
    """This is the MLflow interface to the classifier. MLflow calls `load_context` before any prediction."""

    def load_context(self, context: Any) -> None:
        decoding = runpy.run_path(context.artifacts["decode"])
        classifier = runpy.run_path(context.artifacts["classifier"])
        rules = runpy.run_path(context.artifacts["rules"])
        folder = Path(context.artifacts["model"])
        self._classifier = classifier["Classifier"](folder, decoding["decode_as"], rules["load_rule"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Classify the base64 image files in the column `image` of `model_input`."""
        try:
            rows = self._classifier.predict([base64.b64decode(text) for text in model_input["image"]])
        except (TypeError, ValueError) as error:
            raise MlflowException.invalid_parameter_value(f"image must be a base64 image file: {error}") from None
        return pd.DataFrame(rows, columns=self._classifier.columns, index=model_input.index)


set_model(ImageClassifier())
