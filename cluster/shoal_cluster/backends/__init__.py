"""What runs a model inside an instance. Nothing here knows of Ray, queues or protocols."""
