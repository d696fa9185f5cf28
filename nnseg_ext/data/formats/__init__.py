"""DICOM, and the label formats that name their structures."""
