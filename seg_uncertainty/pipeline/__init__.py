"""Running a source of predictions over a folder of files, into a result folder or a calibration."""
