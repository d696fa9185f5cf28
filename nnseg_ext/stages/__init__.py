"""The stages of the pipeline, one in each file. Prediction imports them all, so their imports stay light."""
