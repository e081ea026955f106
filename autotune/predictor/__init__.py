"""Memory and step time of a config, from first principles. docs/accuracy.md describes the model."""

from autotune.predictor.predict import predict_config, predict_configs, predict_table, time_parts
from autotune.predictor.prediction import Prediction, Predictions

__all__ = ["Prediction", "Predictions", "predict_config", "predict_configs", "predict_table", "time_parts"]
