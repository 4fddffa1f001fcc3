# A dual rotating retarder in 30 pairs of angles: the second plate turns five times as far.
source:
  type: polarimeter
  camera: {exposure_us: 5000}
  wavelength_nm: 633
  paired: true                  # generator state k goes with analyser state k only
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
    states:
      first: [0, 6, 12, 18, 24, 30, 36, 42, 48, 54, 60, 66, 72, 78, 84,
              90, 96, 102, 108, 114, 120, 126, 132, 138, 144, 150, 156, 162, 168, 174]
    optics:                     # as the light meets them; they give A and W until you calibrate
      - {type: polarizer, angle: 0}
      - {type: retarder, angle: first, retardance: 90}   # the angle is that channel's value
  analyser:
    states:
      second: [0, 30, 60, 90, 120, 150, 180, 210, 240, 270, 300, 330, 0, 30, 60,
               90, 120, 150, 180, 210, 240, 270, 300, 330, 0, 30, 60, 90, 120, 150]
    optics:
      - {type: retarder, angle: second, retardance: 90}
      - {type: polarizer, angle: 0}
outputs: [intensity, depolarization, linear_retardance, fast_axis]
