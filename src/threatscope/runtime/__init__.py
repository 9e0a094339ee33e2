"""What runs beside the network: the checks that an image is one which the model can judge."""
