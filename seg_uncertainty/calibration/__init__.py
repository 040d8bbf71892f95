"""What is fitted on held-out data: temperature, the error map, label sets, the image score."""
