# A dual rotating retarder: two quarter-wave plates in Thorlabs Elliptec mounts on one bus.
# Each of 4 generator angles is taken with each of 4 analyser angles.
source:
  type: polarimeter
  camera: {exposure_us: 5000}
  wavelength_nm: 633
  devices:
    mounts:
      type: elliptec
      port: COM3                # /dev/ttyUSB0 on Linux
      channels:
        # zero: the mount's reading with the fast axis horizontal.
        # reversed: a rising reading turns the plate clockwise, as the image is displayed.
        first: {address: 0, zero: 0, reversed: false}
        second: {address: 1, zero: 0, reversed: false}
      settle_ms: 50             # after a mount says that it has arrived
  generator:
    states: {first: [-51.7, -15.1, 15.1, 51.7]}
    optics:                     # as the light meets them; they give A and W until you calibrate
      - {type: polarizer, angle: 0}
      - {type: retarder, angle: first, retardance: 90}   # the angle is that channel's value
  analyser:
    states: {second: [-51.7, -15.1, 15.1, 51.7]}
    optics:
      - {type: retarder, angle: second, retardance: 90}
      - {type: polarizer, angle: 0}
outputs: [intensity, depolarization, linear_retardance, fast_axis]
