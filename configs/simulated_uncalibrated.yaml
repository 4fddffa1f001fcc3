# A simulated polarimeter that knows only its nominal states, to try the calibration on:
#   malus calibrate ecm configs/simulated_uncalibrated.yaml -o calibration.h5
source:
  type: simulated_mueller
  calibrated: false
  temperature_c: 22     # raise it by 4 after calibrating, and `malus calibrate check` fails
  fps: 25

# processing:
#   calibration: ../calibration.h5    # relative to this file

outputs: [intensity, depolarization, linear_retardance, fast_axis]
