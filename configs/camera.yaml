# A DoFP camera: malus run configs/camera.yaml
# `malus devices` lists those that are plugged in. docs/getting-started.md connects a simulated one.
source:
  type: camera
  # serial: "203500123"   # needed only if there are several
  exposure_us: 5000       # or auto
  gain_db: 0

processing:
  method: ratio
  # dark: dark.h5         # from: malus calibrate dark configs/camera.yaml -o configs/dark.h5

outputs: [s0, dolp, aop, saturated]
device: auto              # a GPU if there is one; or cpu, cuda

stream:
  endpoint: tcp://127.0.0.1:5555
