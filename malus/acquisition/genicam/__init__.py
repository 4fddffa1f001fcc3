"""GenICam cameras, through harvesters and the GenTL producer of the camera's maker."""
