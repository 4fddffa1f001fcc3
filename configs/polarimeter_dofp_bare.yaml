# The first three rows of M in 4 frames: a bare DoFP camera, and a turning wave plate in the light.
# Outputs that need the last row, such as retardance and depolarization, are refused.
source:
  type: polarimeter
  camera: {exposure_us: 5000}
  sensor: dofp                  # four analyser states in each frame, at half the resolution
  wavelength_nm: 633
  devices:
    mount:
      type: elliptec
      port: COM3                # /dev/ttyUSB0 on Linux
      channels:
        plate: {address: 0, zero: 0}   # zero: the mount's reading with the fast axis horizontal
      settle_ms: 50             # after the mount says that it has arrived
  generator:
    states: {plate: [-51.7, -15.1, 15.1, 51.7]}
    optics:                     # as the light meets them; they give A and W until you calibrate
      - {type: polarizer, angle: 0}
      - {type: retarder, angle: plate, retardance: 90}
outputs: [intensity, diattenuation, diattenuation_axis]
