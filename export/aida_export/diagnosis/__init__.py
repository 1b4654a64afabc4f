"""Export and calibration of the kinds that answer Predict."""
